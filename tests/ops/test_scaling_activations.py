import math

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._ops.scaling import scaling


@pytest.fixture
def run(tmp_path):
    def call(saved, shape=(2, 8), **more):
        torch.save(saved, tmp_path / "model.pth")
        return scaling(tmp_path / "model.pth", activations=True, input_shapes=[shape], **more)

    torch.manual_seed(0)
    return call


def multiplying(*factors, bias=0.0):
    layers = [nn.Linear(8, 8).requires_grad_(False) for _ in factors]
    for layer, factor in zip(layers, factors, strict=True):
        layer.weight.copy_(torch.eye(8) * factor)
        layer.bias.fill_(bias)
    return nn.Sequential(*layers)


def found(result):
    return [(finding.tensor, finding.kind) for finding in result.findings if finding.kind.startswith("activation")]


def test_each_layers_scale_is_torchs(run):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 3, 6, 6), np.float32))
    for layer, activation in zip(model, run(model, (1, 3, 6, 6)).activations, strict=True):
        before, values = values.square().mean().sqrt().item(), layer(values)
        after = values.square().mean().sqrt().item()
        assert (activation.shape, activation.statistics.rms) == (values.shape, pytest.approx(after, rel=1e-5))
        assert activation.gain == (pytest.approx(after / before, rel=1e-5) if hasattr(layer, "weight") else None)


@pytest.mark.parametrize("factor", [500, 0.001])
def test_a_layer_that_changes_the_scale_is_named(run, factor):
    assert found(run(multiplying(1, factor, 1), (2, 5, 8))) == [("1", "activation_scale")]


def test_growth_through_depth_gets_only_a_note_about_float16(run):
    result = run(multiplying(*[20] * 6))
    assert found(result) == []
    assert any("3 would be the first to overflow" in note for note in result.notes)


def test_a_bias_after_a_vanishing_input_is_no_gain(run):
    assert found(run(nn.Sequential(*multiplying(*[0.05] * 6), *multiplying(1, bias=0.1)))) == []


def test_only_the_first_broken_layer_is_named(run):
    assert found(run(multiplying(*[100] * 22))) == [("19", "activation_inf")]
    assert found(run(multiplying(1, math.nan, 1))) == [("1", "activation_nan")]


def test_a_mask_of_minus_infinity_in_an_onnx_file_is_no_overflow(tmp_path):
    nodes = [helper.make_node("Add", ["x", "mask"], ["masked"], "add"), helper.make_node("Softmax", ["masked"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(np.float32([0, -np.inf]), "mask")])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), tmp_path / "m.onnx")
    result = scaling(tmp_path / "m.onnx", activations=True)
    assert [(layer.name, layer.statistics.inf) for layer in result.activations] == [("add", 1), ("y", 0)]
    assert result.findings == []


def test_a_state_dict_runs_in_the_users_class(run):
    result = run(multiplying(500)[0].state_dict(), model="torch.nn:Linear", args=[8, 8])
    assert [kind for _, kind in found(result)] == ["activation_scale"]


def test_options_of_the_run_need_the_run(tmp_path):
    with pytest.raises(UsageError, match="--activations"):
        scaling(tmp_path / "model.pth", input_shapes=[(1, 8)])
