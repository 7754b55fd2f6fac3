import numpy as np
import onnx
import pytest
from onnx import helper

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._runtime import session
from nnconvert._runtime.session import Session, gpu_problem

without_gpu = pytest.mark.skipif(gpu_problem() is None, reason="needs a machine without a GPU")
SIZE = 256


@pytest.fixture
def square(tmp_path):
    """x @ x"""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", SIZE]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "square", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_it_declares_its_inputs_and_its_provider(square):
    opened = Session(square)
    assert (opened.device, opened.provider) == ("cpu", "CPUExecutionProvider")
    assert [(x.name, x.type, x.shape) for x in opened.inputs] == [("x", "tensor(float)", ["n", SIZE])]


@without_gpu
def test_cuda_without_a_gpu_says_so(square):
    with pytest.raises(UsageError, match="--device cuda needs a working GPU"):
        Session(square, "cuda")


@without_gpu
def test_a_driver_without_a_working_gpu_is_seen_through_in_silence(square, monkeypatch, capfd):
    monkeypatch.setattr(session, "gpu_problem", lambda: None)
    assert Session(square, "auto").device == "cpu"
    with pytest.raises((UsageError, UnsupportedError), match="CUDA"):
        Session(square, "cuda")
    assert capfd.readouterr() == ("", "")


def test_failures_are_ours_and_name_no_source_file(square, tmp_path, capfd):
    with pytest.raises(UnsupportedError, match=r"cannot run the model.*MatMul") as failure:
        Session(square).run([np.ones((3, SIZE), np.float32)])
    assert ".h:" not in str(failure.value)
    assert "ONNXRuntimeError" not in str(failure.value)
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    with pytest.raises(UnsupportedError, match="cannot load the model"):
        Session(tmp_path / "bad.onnx")
    assert capfd.readouterr() == ("", "")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_gpu_is_used_in_full_float32(square, device, capfd):
    x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    opened = Session(square, device)
    assert opened.provider == "CUDAExecutionProvider"
    np.testing.assert_allclose(opened.run([x])[0], x.astype(np.float64) @ x, atol=2e-4)  # TF32 is off by 2e-2
    assert capfd.readouterr().out == ""
