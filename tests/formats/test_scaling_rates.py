import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import from_array
from nnconvert._ops.scaling import scaling
from tests.support.cases import Case, cases


@pytest.fixture
def check(tmp_path):
    def run(saved):
        torch.save(saved, tmp_path / "model.pth")
        return scaling(tmp_path / "model.pth")

    return run


def scales(result):
    return {layer.name: (layer.scale_w, layer.scale_b) for layer in result.layers}


def mlp():
    return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 4))


def stepped(model, groups, kind=torch.optim.Adam):
    optimizer = kind(groups)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


def two_rates(model):
    return stepped(model, [{"params": model[2].parameters(), "lr": 0.4}, {"params": model[0].parameters(), "lr": 0.1}])


@pytest.mark.parametrize("case", cases(having="is_layerwise_scaled"))
def test_what_the_frameworks_recorded(case):
    result, facts = scaling(case.file), case.facts
    assert result.layerwise_scaled == facts["is_layerwise_scaled"]
    assert result.recorded == (not case.name.startswith("bigdl/") or "java" in case.name)
    for name, scale in (facts.get("scaled", {}) | facts.get("learning_rates", {})).items():
        assert scales(result)[name] == (scale["w"], scale["b"])
    for group, wanted in zip(result.groups, facts.get("param_groups", ()), strict="param_groups" in facts):
        assert (group.lr, group.weight_decay) == (wanted["lr"], wanted["weight_decay"])
        assert group.names in (None, wanted["params"])


def test_a_state_dict_records_nothing(check):
    result = check(mlp().state_dict())
    assert (result.recorded, result.layerwise_scaled) == (False, False)
    assert scales(result) == {"0": (None, None), "2": (None, None)}


def test_momentum_shapes_prove_names(check):
    model = mlp()
    result = check({"model": model.state_dict(), "optimizers": [two_rates(model).state_dict()]})
    assert [group.names for group in result.groups] == [["2.weight", "2.bias"], ["0.weight", "0.bias"]]
    assert scales(result) == {"0": (0.25, 0.25), "2": (1, 1)}


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD])
def test_frozen_parameters_and_further_state_leave_no_doubt(check, kind):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = stepped(model, model[2].parameters(), kind)
    assert check({"model": model, "optimizer": optimizer.state_dict()}).groups[0].names == ["2.weight", "2.bias"]


@pytest.mark.parametrize(("twin", "is_named"), [("teacher", False), ("model_ema", True)])
def test_an_optimizer_may_belong_to_a_twin(check, twin, is_named):
    model = mlp()
    result = check({"model": model.state_dict(), twin: mlp().state_dict(), "optimizer": two_rates(model).state_dict()})
    assert (result.groups[0].names is not None) == is_named


@pytest.mark.parametrize("seed", range(20))
def test_a_group_is_never_given_wrong_names(check, seed):
    generator = random.Random(seed)
    model = nn.Sequential(*(nn.Linear(generator.randint(1, 3), generator.randint(1, 9)) for _ in range(4)))
    names = [name for name, _ in model.named_parameters()]
    generator.shuffle(names)
    split = [names[:2], names[2:5], names[5:]]
    optimizer = stepped(model, [{"params": [model.get_parameter(name) for name in group]} for group in split])
    result = check({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert not result.layerwise_scaled
    for group, wanted in zip(result.groups, split, strict=True):
        assert sorted(group.names or wanted) == sorted(wanted)


def test_a_pickled_optimizer_counts_once_and_names_its_tensors(check):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    optimizer = two_rates(model)
    result = check({"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)})
    assert len(result.groups) == 2
    assert scales(result) == {"0": (0.25, 0.25), "1": (None, None), "2": (1, 1)}


def test_rates_of_separate_optimizers_are_not_compared(check):
    model = mlp()
    optimizers = {f"optimizer_{n}": torch.optim.SGD(model[n].parameters(), n + 1).state_dict() for n in (0, 2)}
    result = check({"model": model.state_dict(), **optimizers})
    assert (result.recorded, result.layerwise_scaled) == (True, False)
    assert [(group.optimizer, group.lr) for group in result.groups] == [("optimizer_0", 1), ("optimizer_2", 3)]


@pytest.mark.parametrize("kind", [torch.tensor, np.float32, np.float64])
def test_a_rate_may_be_a_tensor_or_a_numpy_number(check, kind):
    groups = [{"params": [0], "lr": kind(0.5)}, {"params": [1], "lr": kind(0.25)}]
    result = check({"model": mlp().state_dict(), "optimizer": {"state": {}, "param_groups": groups}})
    assert [group.lr for group in result.groups] == [0.5, 0.25]


def test_a_schedule_that_ended_at_zero_still_shows_its_scales(check):
    model = mlp()
    optimizer = two_rates(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)
    assert scales(check({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))["0"] == (0.25, 0.25)


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_a_distributed_checkpoint_names_its_parameters(tmp_path):
    model = mlp()
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, two_rates(model)), strict=True)), checkpoint_id=tmp_path
    )
    assert scales(scaling(tmp_path)) == {"0": (0.25, 0.25), "2": (1, 1)}


def test_frozen_parameters(check):
    model = mlp()
    assert not check(model).recorded
    model[0].weight.requires_grad_(False)
    result = check(model)
    assert (result.recorded, result.layerwise_scaled) == (True, False)
    assert scales(result)["0"] == (0, None)


@pytest.fixture
def torch7():
    """A Torch7 checkpoint, its optim state to alter, and how many values each parameter has."""
    checkpoint = open_checkpoint(Case("torch7/checkpoint-nested-frozen-layer").file)
    return checkpoint, checkpoint.contents.root["optimState"], [tensor.numel for tensor in checkpoint.tensors.values()]


def test_torch7_weight_decays_count_only_without_a_common_one(torch7):
    checkpoint, state, sizes = torch7
    state["learningRates"] = from_array(np.ones(sum(sizes), np.float32))
    state["weightDecays"] = from_array(np.repeat(np.float32([0.1, 0, 0.1, 0]), sizes))
    state["weightDecay"] = 0
    result = scaling(checkpoint)
    assert (result.recorded, result.layerwise_scaled) == (True, False)
    assert {group.weight_decay: group.names for group in result.groups} == {
        0.1: ["0.weight", "2.weight"],
        0: ["0.bias", "2.bias"],
    }
    state["weightDecay"] = 0.5
    assert [group.weight_decay for group in scaling(checkpoint).groups] == [0.5]


def test_torch7_rates_of_another_model_are_not_attached(torch7):
    checkpoint, state, sizes = torch7
    state["learningRates"] = from_array(np.full(sum(sizes) + 1, 2.0))
    result = scaling(checkpoint)
    assert result.layerwise_scaled
    assert set(scales(result).values()) == {(None, None)}
    assert "no single multiplier" in result.notes[0]
