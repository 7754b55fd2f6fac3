"""Valid ONNX files of unusual kinds in `shapes`, `run` and `inspect`. onnxruntime gives what is expected."""

import ml_dtypes
import numpy as np
import pytest

import nnconvert
from nnconvert._formats import safetensors
from tests.support.onnx_files import normal, run_onnx, save_onnx

pytestmark = pytest.mark.usefixtures("cli")  # for its empty folder

OLD_FLATTEN = """sizes = Shape(x) zero = Constant<value = int64 {0}>() batch = Gather(sizes, zero)
    first = Unsqueeze<axes = [0]>(batch) rest = Constant<value = int64[1] {-1}>()
    target = Concat<axis = 0>(first, rest) y = Reshape(x, target)"""


@pytest.mark.parametrize(
    ("opset", "shape", "nodes"),
    [
        (11, "n, 3, 4", OLD_FLATTEN),
        (9, "2, 3, 4", "kept, mask = Dropout(x) y = Flatten(kept)"),
        (20, "3, 0, 5", "t = Trilu(x) y = Flatten(t)"),
        (20, "2, 3, 4", "one = Constant<value_int = 1>() c = CastLike(one, x) s = Add(x, c) y = Flatten(s)"),
    ],
)
def test_shapes_gives_what_onnxruntime_gives(opset, shape, nodes):
    path = save_onnx(f"(float[{shape}] x) => (float[a, b] y) {{ {nodes} }}", opset)
    found = nnconvert.shapes(path)
    assert found.outputs == [run_onnx(path, normal(*found.inputs[0]))[0].shape]


def test_an_input_of_unknown_rank_is_no_scalar():
    path, x = save_onnx("(float[] x) => (float[] y) { y = Relu(x) }"), normal(2, 4)
    np.testing.assert_array_equal(nnconvert.run(path, x, keep=True).arrays()[0], np.maximum(x, 0))
    assert nnconvert.shapes(path, input_shapes=[(2, 4)]).notes == []
    with pytest.raises(nnconvert.UsageError, match="no shape for x"):
        nnconvert.shapes(path)


@pytest.mark.parametrize("shape", [(1, 3, 4), (2, 3, 4)])
def test_outputs_without_a_batch_axis_keep_their_shapes(shape):
    nodes = "t = Transpose(x) y = Flatten<axis = 2>(t) z = ReduceSum<keepdims = 0>(x)"
    path = save_onnx(f"(float{list(shape)} x) => (float[12, {shape[0]}] y, float z) {{ {nodes} }}")
    x = normal(*shape)
    for found, wanted in zip(nnconvert.run(path, x, keep=True).arrays(), run_onnx(path, x), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_run_takes_and_gives_types_that_numpy_lacks():
    path = save_onnx("(bfloat16[n, 4] x) => (float8e4m3fn[n, 4] y) { f = Cast<to = 1>(x) y = Cast<to = 17>(f) }")
    x = np.arange(8, dtype="float32").reshape(2, 4)
    (found,) = nnconvert.run(path, x, keep=True).arrays()
    np.testing.assert_array_equal(found, x.astype(ml_dtypes.float8_e4m3fn), strict=True)


def test_weights_inside_a_function_count():
    body = "w = Constant<value = float[2, 2] {1, 2, 3, 4}>() b = MatMul(a, w)"
    function = f'<domain: "local", opset_import: ["": 20]> Dense (a) => (b) {{ {body} }}'
    path = save_onnx(f"(float[1, 2] x) => (float[1, 2] y) {{ y = local.Dense(x) }} {function}")
    assert nnconvert.inspect(path).parameters == 4


def test_names_that_are_not_utf8(cli):
    path = save_onnx("(float[1, 4] x) => (float[1, 4] y) { QQQQ = Neg(x) y = Relu(QQQQ) }")
    path.write_bytes(path.read_bytes().replace(b"QQQQ", b"Q\xffQQ"))
    assert "Q\ufffdQQ" in cli("shapes", path).out


def test_an_exception_of_ours_does_not_call_the_file_damaged(cli, monkeypatch):
    path = save_onnx("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", path="m.safetensors")
    monkeypatch.setattr(safetensors, "matches", lambda source: {}["a bug"])
    done = cli("inspect", path)
    assert done.code == 2
    assert "KeyError" in done.err
    assert "damaged" not in done.err
