"""A changed tensor reaches every output, and the file's old values reach none."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file
from torch import nn

import nnconvert
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.dtype import FLOAT16
from nnconvert._model.tensor import find_ties
from nnconvert._weights.cast import cast_weights
from nnconvert._weights.overflows import Overflows
from nnconvert._weights.rename import rename_weights

X = np.arange(6, dtype="float32").reshape(2, 3)
NEW = np.arange(9, dtype="float32").reshape(3, 3) - 4


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(model, **narrowing):
    torch.save(model, "model.pth")
    return nnconvert.open("model.pth", **narrowing)


def changed(checkpoint, name, values=NEW):
    return checkpoint.with_tensors(checkpoint.tensors | {name: from_array(values)})


def exported_output(checkpoint, x=X):
    nnconvert.export(checkpoint, "out.onnx", input_shapes=[x.shape], force=True)
    session = onnxruntime.InferenceSession("out.onnx")
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def onnx_checkpoint(as_constant):
    weight = numpy_helper.from_array(np.eye(3, dtype="float32"), "w")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3]) for name in "xy")
    nodes = [helper.make_node("Constant", [], ["w"], value=weight)] if as_constant else []
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["y"]))
    graph = helper.make_graph(nodes, "g", [x], [y], [] if as_constant else [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "in.onnx")
    return nnconvert.open("in.onnx")


def test_a_changed_tensor_is_in_the_onnx_export_and_in_the_weight_export():
    model = nn.Sequential(nn.Linear(3, 3))
    before = opened(model)
    after, bias = changed(before, "0.weight"), model[0].bias.detach().numpy()
    np.testing.assert_allclose(exported_output(after), X @ NEW.T + bias, atol=1e-5)
    nnconvert.export(after, "out.safetensors")
    np.testing.assert_array_equal(load_file("out.safetensors")["0.weight"], NEW)
    np.testing.assert_allclose(exported_output(before), model(torch.from_numpy(X)).detach(), atol=1e-5)
    assert (before.is_changed, after.is_changed) == (False, True)
    assert not after.with_tensors(before.tensors).is_changed


def test_a_recurrent_layer_forgets_its_second_list_of_weights():
    model, x = nn.RNN(3, 3), X[None]
    after = changed(opened(model), "weight_ih_l0", NEW / 20)
    model.weight_ih_l0.data.copy_(torch.from_numpy(NEW / 20))
    np.testing.assert_allclose(exported_output(after, x), model(torch.from_numpy(x))[0].detach(), atol=1e-5)
    assert after.module.attributes["_flat_weights"][0] is after.tensors["weight_ih_l0"]


@pytest.mark.parametrize("narrowing", [{"module": "1"}, {"match": "1.*"}])
def test_a_narrowed_checkpoint_changes_the_right_layer(narrowing):
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Sequential(nn.Linear(3, 3, bias=False)))
    before = opened(model, **narrowing)
    x = X if "module" in narrowing else X @ model[0].weight.detach().numpy().T
    np.testing.assert_allclose(exported_output(changed(before, *before.tensors)), x @ NEW.T, atol=1e-4)


def test_an_onnx_export_says_that_it_cannot_leave_tensors_out():
    matched = opened(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), match="0.*")
    assert "match was not applied" in " ".join(nnconvert.export(matched, "m.onnx", verify=False).notes)


@pytest.mark.parametrize("as_constant", [False, True])
def test_an_onnx_source_is_exported_and_run_with_the_new_values(as_constant):
    after = changed(onnx_checkpoint(as_constant), "w")
    np.testing.assert_array_equal(exported_output(after), X @ NEW)
    np.testing.assert_array_equal(nnconvert.run(after, X, keep=True, device="cpu").arrays()[0], X @ NEW)


def test_an_onnx_graph_refuses_tensors_that_its_nodes_do_not_take():
    before = onnx_checkpoint(as_constant=False)
    for after in (changed(before, "w", NEW.astype("float16")), rename_weights(before, (), {"w": "v"}, [])):
        with pytest.raises(nnconvert.UnsupportedError, match="names, shapes and dtypes"):
            exported_output(after)


def test_a_cast_keeps_ties_and_shared_modules():
    shared, tied = nn.Linear(3, 3), nn.Linear(3, 3)
    tied.weight = shared.weight
    before = opened(nn.Sequential(shared, tied, shared))
    after = cast_weights(before, FLOAT16, Overflows())
    layers = after.module.children
    assert layers["0"] is layers["2"]
    assert layers["1"].parameters["weight"] is layers["0"].parameters["weight"] is after.tensors["0.weight"]
    assert find_ties(after.tensors) == {"1.weight": "0.weight", "2.weight": "0.weight", "2.bias": "0.bias"}
    np.testing.assert_array_equal(to_array(after.tensors["1.bias"]), tied.bias.detach().half())


def test_a_shared_module_parts_where_only_one_place_is_changed():
    shared = nn.Linear(3, 3, bias=False)
    after = changed(opened(nn.Sequential(shared, shared)), "1.weight")
    np.testing.assert_allclose(exported_output(after), X @ shared.weight.detach().numpy().T @ NEW.T, atol=1e-4)


def test_renamed_or_dropped_tensors_leave_no_layers_to_export():
    before = opened(nn.Sequential(nn.Linear(3, 3)))
    without_bias = before.with_tensors({"0.weight": before.tensors["0.weight"]})
    for after in (without_bias, rename_weights(before, (), {"^0": "fc"}, [])):
        with pytest.raises(nnconvert.UnsupportedError, match="weights only"):
            exported_output(after)


def test_copy_does_not_patch_the_file_of_a_changed_target():
    before = opened(nn.Sequential(nn.Linear(3, 3)))
    with pytest.raises(nnconvert.UnsupportedError, match="no longer"):
        nnconvert.copy(before, changed(before, "0.weight"), "out.pth")
