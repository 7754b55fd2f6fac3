import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from nnconvert._errors import UnsupportedError
from nnconvert._formats.write import onnx as writer
from nnconvert._model.arrays import from_array
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.graph import Graph, Node, Port
from nnconvert._runtime.session import Session

WEIGHT = np.arange(3 * 2000, dtype=np.float32).reshape(3, 2000) / 1000
X = np.float32([[1, -2, 0.5]])


def graph(opset=20):
    nodes = [
        Node("MatMul", ("input0", "fc.weight"), ("product",), {}, "fc"),
        Node("MatMul", ("input0", "other.weight"), ("other",), {}, "other"),
        Node("Sum", ("product", "other", "fc.bias"), ("output0",), {}, "fc"),
    ]
    constants = {"fc.weight": WEIGHT, "fc.bias": np.float32([7]), "other.weight": -2 * WEIGHT}
    inputs, outputs = (
        [Port("input0", FLOAT32, (1, 3), ("batch", 3))],
        [Port("output0", FLOAT32, (1, 2000), (None, 2000))],
    )
    return Graph(opset, inputs, outputs, nodes, {name: from_array(x) for name, x in constants.items()}, [])


@pytest.mark.parametrize("opset", writer.IR_VERSIONS)
def test_each_opset_gets_its_oldest_ir_version_and_runs(tmp_path, opset):
    writer.write_onnx(tmp_path / "m.onnx", graph(opset))
    model = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [entry.version for entry in model.opset_import] == [opset]
    assert model.ir_version == helper.find_min_ir_version_for(model.opset_import)
    np.testing.assert_allclose(Session(tmp_path / "m.onnx").run([X])[0], 7 - X @ WEIGHT, atol=1e-5)


def test_an_unknown_opset_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="opset 10"):
        writer.write_onnx(tmp_path / "m.onnx", graph(10))


@pytest.mark.parametrize("value", [-3, 1 << 62, 0.25, "edge", [1, -2], [0.5, 2.0], ["Tanh", "Relu"], float("-inf")])
def test_attributes_equal_the_librarys(tmp_path, value):
    built = graph()
    built.nodes[0].attributes["option"] = value
    writer.write_onnx(tmp_path / "m.onnx", built)
    assert onnx.load(tmp_path / "m.onnx").graph.node[0].attribute[0] == helper.make_attribute("option", value)


def test_a_tensor_attribute_keeps_its_values(tmp_path):
    built = graph()
    built.nodes[0].attributes["value"] = from_array(WEIGHT[:, :2])
    writer.write_onnx(tmp_path / "m.onnx", built)
    stored = onnx.load(tmp_path / "m.onnx").graph.node[0].attribute[0].t
    np.testing.assert_array_equal(numpy_helper.to_array(stored), WEIGHT[:, :2])


def test_past_the_limit_large_weights_go_beside_the_model_on_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "INLINE_LIMIT", 30_000)
    writer.write_onnx(tmp_path / "m.onnx", graph())
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    stored = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer
    assert {tensor.name: [entry.value for entry in tensor.external_data] for tensor in stored} == {
        "fc.weight": ["m.onnx.data", "0", "24000"],
        "other.weight": ["m.onnx.data", "24576", "24000"],
        "fc.bias": [],
    }
    np.testing.assert_allclose(Session(tmp_path / "m.onnx").run([X])[0], 7 - X @ WEIGHT, atol=1e-5)


def test_nodes_that_no_output_needs_are_written_only_when_exposed(tmp_path):
    path, built = tmp_path / "m.onnx", graph()
    built.nodes.insert(1, Node("Mul", ("product", "two"), ("doubled",), {}, "fc"))
    built.constants["two"] = from_array(np.float32([2]))
    writer.write_onnx(path, built)
    written = onnx.load(path).graph
    assert "Mul" not in [node.op_type for node in written.node]
    assert "two" not in [tensor.name for tensor in written.initializer]
    path.write_bytes(path.read_bytes() + writer.unwritten_nodes(built) + writer.expose(["doubled"]))
    np.testing.assert_allclose(Session(path).run([X])[1], 2 * X @ WEIGHT, rtol=1e-5, atol=1e-5)


def test_appended_bytes_expose_an_inner_value(tmp_path):
    path = tmp_path / "m.onnx"
    writer.write_onnx(path, graph())
    path.write_bytes(path.read_bytes() + writer.expose(["product"]))
    np.testing.assert_allclose(Session(path).run([X], ["product"])[0], X @ WEIGHT, atol=1e-5)


def test_an_outline_maps_the_large_weights_from_the_written_file(tmp_path):
    writer.write_onnx(tmp_path / "m..onnx", graph())
    assert (tmp_path / "outline.onnx").write_bytes(writer.outline(tmp_path / "m..onnx")) < WEIGHT.nbytes
    np.testing.assert_allclose(Session(tmp_path / "outline.onnx").run([X])[0], 7 - X @ WEIGHT, atol=1e-5)
