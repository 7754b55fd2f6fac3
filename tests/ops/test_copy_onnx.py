"""Copies into ONNX models, judged by onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from nnconvert._errors import NnconvertError
from nnconvert._ops.copy import copy
from nnconvert._ops.export import export
from tests.support.copying import saved

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder


def onnx_mlp(storage):
    """Two square layers: a Gemm, and a MatMul whose weight has lost its name, as exporters write them."""
    dtype = np.float16 if storage == "typed integers" else np.float32
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shapes = {"0.weight": (4, 4), "0.bias": (4,), "onnx::MatMul_7": (4, 4), "1.bias": (4,)}
    arrays = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
    weights = [
        helper.make_tensor(name, kind, a.shape, a) if storage.startswith("typed") else numpy_helper.from_array(a, name)
        for name, a in arrays.items()
    ]
    nodes = [
        helper.make_node("Reshape", ["x", "shape"], ["rows"]),
        helper.make_node("Gemm", ["rows", "0.weight", "0.bias"], ["hidden"], transB=1),
        helper.make_node("MatMul", ["hidden", "onnx::MatMul_7"], ["product"]),
        helper.make_node("Add", ["1.bias", "product"], ["y"]),
    ]
    ports = [[helper.make_tensor_value_info(name, kind, [2, 4])] for name in "xy"]
    graph = helper.make_graph(
        nodes, "mlp", *ports, [*weights, helper.make_tensor("shape", TensorProto.INT64, [2], [-1, 4])]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    external = {"all_tensors_to_one_file": storage == "one data file", "size_threshold": 0}
    onnx.save(model, "dst.onnx", save_as_external_data="data file" in storage, **external)
    return dtype


@pytest.mark.parametrize("storage", ["raw", "typed floats", "typed integers", "one data file", "a data file each"])
def test_an_onnx_model_computes_what_the_source_does(storage, tmp_path):
    source, sample = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    dtype = onnx_mlp(storage)
    before = list(tmp_path.iterdir())
    copy(saved(source, "src.pth"), "dst.onnx", "out.onnx")
    for path in before:
        path.unlink()
    session = onnxruntime.InferenceSession("out.onnx", providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"x": sample.numpy().astype(dtype)})
    np.testing.assert_allclose(result, source(sample).detach(), atol=5e-3)


def test_weights_that_were_taken_from_an_onnx_model_go_back_as_they_are(tmp_path):
    onnx_mlp("raw")
    copy(saved(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "src.pth"), "dst.onnx", "filled.onnx")
    export("filled.onnx", "weights.safetensors")
    copy("weights.safetensors", "dst.onnx", "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "filled.onnx").read_bytes()


def test_an_exported_graph_keeps_its_settings_and_takes_its_slopes():
    source, target = (nn.Sequential(nn.Conv2d(2, 3, 1), nn.PReLU(3), nn.Upsample(scale_factor=2.0)) for _ in range(2))
    nn.init.normal_(source[1].weight)
    export(saved(target, "dst.pth"), "dst.onnx", verify=False)
    copy(saved(source, "src.pth"), "dst.onnx", "out.onnx")
    session, sample = (
        onnxruntime.InferenceSession("out.onnx", providers=["CPUExecutionProvider"]),
        torch.randn(1, 2, 3, 3),
    )
    np.testing.assert_allclose(session.run(None, {"input0": sample.numpy()})[0], source(sample).detach(), atol=1e-5)


def test_an_onnx_model_whose_norms_were_folded_away_is_refused():
    onnx_mlp("raw")
    source = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    with pytest.raises(NnconvertError, match="fold norms"):
        copy(saved(source, "src.pth"), "dst.onnx", "out.onnx")
