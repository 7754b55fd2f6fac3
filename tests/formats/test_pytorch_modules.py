"""Whole pickled modules."""

import pytest
import torch
from torch import nn

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.record import Record
from tests.support.mutations import assert_survives_mutations
from tests.support.torch_files import assert_same_state, assert_same_tensor, saved, unzipped


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = self.b = nn.Linear(2, 2, bias=False)
        self.norm = nn.BatchNorm1d(2)
        self.register_module("absent", None)
        self.register_buffer("kept", torch.ones(1))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)
        self.gain = nn.Parameter(torch.ones(1), requires_grad=False)
        self.table = torch.arange(3)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_module_gives_its_state_dict_and_keeps_the_rest_as_attributes(is_zip, tmp_path):
    model = Custom()
    torch.save({"epoch": 1, "model": model}, tmp_path / "m", _use_new_zipfile_serialization=is_zip)
    checkpoint = open_checkpoint(tmp_path / "m")
    assert list(checkpoint.tensors) == list(model.state_dict())
    assert_same_state(checkpoint.tensors, model.state_dict())
    found = checkpoint.stored_module
    assert (found.class_name, found.framework) == (f"{__name__}.Custom", "pytorch")
    assert found.children["a"] is found.children["b"]
    assert found.parameters["gain"].requires_grad is False
    assert found.attributes["absent"] is found.children["a"].attributes["bias"] is None
    assert_same_tensor(found.attributes["scratch"], model.scratch)
    assert_same_tensor(found.attributes["table"], model.table)
    assert "torch.nn.modules.linear.Linear" in checkpoint.contents.references


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.Linear(2, 3), {"in_features": 2, "out_features": 3}),
        (
            nn.Conv2d(2, 4, 3, padding=(0, 1), bias=False),
            {"in_channels": 2, "out_channels": 4, "kernel_size": [3, 3], "padding": [0, 1], "bias": False},
        ),
        (nn.MaxPool2d(3, 1, ceil_mode=True), {"kernel_size": 3, "stride": 1, "ceil_mode": True}),
        (nn.BatchNorm2d(4, eps=1e-3), {"num_features": 4, "eps": 1e-3}),
        (nn.InstanceNorm2d(4, affine=True), {"num_features": 4, "affine": True}),
        (nn.LSTM(2, 3, bidirectional=True), {"input_size": 2, "hidden_size": 3, "bidirectional": True}),
        (nn.ReLU(inplace=True), {}),
    ],
)
def test_options_leave_out_defaults(layer, options, tmp_path):
    assert saved(layer, tmp_path / "m").root.options == options


def test_a_child_that_is_pickled_before_its_parent_keeps_its_place(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].owners = [model]
    child, parent = saved([model[0], model], tmp_path / "m").root
    assert parent.children == {"0": child}
    assert list(child.parameters) == ["weight", "bias"]


def test_a_traced_fx_module(tmp_path):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    torch.save(traced, tmp_path / "m")
    checkpoint = open_checkpoint(tmp_path / "m")
    assert_same_state(checkpoint.tensors, traced.state_dict())
    assert (checkpoint.module.type, checkpoint.module.source) == ("GraphModule", traced.code)


class OwnState(nn.Linear):
    def __getstate__(self):
        return {"matrix": self.weight, "inner": [nn.PReLU()]}


def test_a_child_that_pickles_itself_its_own_way_loses_no_tensor(tmp_path):
    model = nn.Sequential(OwnState(2, 2))
    torch.save(model, tmp_path / "m")
    wanted = {"0.matrix": model[0].weight, "0.inner.0.weight": nn.PReLU().weight}
    assert_same_state(open_checkpoint(tmp_path / "m").tensors, wanted)


def test_a_module_inside_itself_is_cut(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].parent = model
    found = saved(model, tmp_path / "m").root
    assert [name for name, _ in found.named_modules()] == ["", "0"]
    assert isinstance(found.children["0"].attributes["parent"], Record)


@pytest.mark.parametrize(("levels", "width"), [(120, 1), (60, 2)])
def test_modules_that_nest_or_multiply_without_end_are_refused(levels, width, tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "PATHS", _limits.PATHS._replace(most=10_000))  # the real one takes seconds
    chain = [nn.Linear(1, 1)]
    for _ in range(levels):
        chain.append(nn.Sequential(*[chain[-1]] * width))
    torch.save(chain, tmp_path / "m")
    with pytest.raises(UnreadableError, match="limit"):
        open_checkpoint(tmp_path / "m", key=str(levels))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [torch.save, lambda model, path: torch.jit.script(model).save(path)])
def test_quantized_layers_show_their_packed_weights(save, tmp_path):
    conv, linear = torch.ao.nn.quantized.Conv2d(2, 3, 1), torch.ao.nn.quantized.Linear(3, 2)
    for layer in (conv, linear):
        weight = torch.quantize_per_tensor(torch.randn(layer.weight().shape), 0.1, 0, torch.qint8)
        layer.set_weight_bias(weight, torch.randn(len(weight)))
    save(nn.Sequential(conv, linear), tmp_path / "m")
    wanted = {"0.weight": conv.weight(), "0.bias": conv.bias()}
    wanted |= {"1._packed_params.weight": linear.weight(), "1._packed_params.bias": linear.bias()}
    assert_same_state(open_checkpoint(tmp_path / "m").tensors, wanted)


def test_damage_gives_a_result_or_our_error(tmp_path):
    torch.save(Custom(), tmp_path / "m.pt")
    assert_survives_mutations(unzipped(tmp_path / "m.pt", tmp_path / "folder"), tmp_path, rounds=150)
