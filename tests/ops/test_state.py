import argparse
import os
from pathlib import PureWindowsPath

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.optim import lr_scheduler

import nnconvert
from tests.support.cases import Case

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Training:
    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)).to(device)
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        phases = [lr_scheduler.LinearLR(self.optimizer), lr_scheduler.MultiStepLR(self.optimizer, [1, 3])]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, phases, [4])
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, steps):
        for step in steps:
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(self.model[0].weight)
            self.optimizer.zero_grad()
            (self.model(x) - x).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()


@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_reaches_the_weights_of_an_unbroken_one(tmp_path, device):
    unbroken, first, resumed = Training(0, device), Training(0, device), Training(1, device)
    unbroken.train(range(8))
    first.train(range(3))
    path = nnconvert.save_checkpoint(
        {"step": 3} | {k: p.state_dict() for k, p in first.parts.items()}, tmp_path, "last.pth", False
    )

    state = nnconvert.load_state(path, device)
    assert state["model"]["0.weight"] is state["model"]["3.weight"]
    assert state["model"]["0.weight"].device.type == device
    for name, part in resumed.parts.items():
        part.load_state_dict(state[name])
    resumed.train(range(state["step"], 8))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_file_from_the_fourth_gpu_loads_wherever_we_are(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save({"w": torch.arange(3.0)}, tmp_path / "model.pth")
    assert nnconvert.open(tmp_path / "model.pth").parameter_dict()["w"].device == "cuda:3"
    loaded = nnconvert.load_state(tmp_path / "model.pth")["w"]
    assert (loaded.tolist(), loaded.is_cuda) == ([0, 1, 2], torch.cuda.is_available())


def test_plain_values_come_back_and_no_code_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    plain = {
        (1, 2): [None, 2.5, b"x", {3}],
        "args": argparse.Namespace(data=PureWindowsPath("C:/a")),
        "dtype": torch.half,
    }
    state = {**plain, "trap": Trap(), "net": nn.Sequential(nn.PReLU(init=0.5))}
    state["self"] = state
    loaded = nnconvert.load_state(nnconvert.save_checkpoint(state, tmp_path), "cpu")
    assert {key: loaded[key] for key in plain} == plain
    assert loaded["self"] is loaded
    assert loaded["net"] == {"0.weight": 0.5}
    assert not (tmp_path / "ran").exists()


def test_a_state_without_names_is_kept(tmp_path):
    path = nnconvert.save_checkpoint({"classes": np.array([b"cat", b"dog"])}, tmp_path)
    assert b"catdog" in nnconvert.load_state(path)["classes"][-1]


def test_a_device_that_torch_lacks_is_named(tmp_path):
    with pytest.raises(nnconvert.UsageError, match="cuda:99"):
        nnconvert.load_state(nnconvert.save_checkpoint({}, tmp_path), "cuda:99")
    with pytest.raises(nnconvert.UsageError, match="xla"):
        nnconvert.load_state(nnconvert.save_checkpoint({}, tmp_path), "xla")


def test_a_model_that_checks_its_version_takes_the_state(tmp_path):
    model = torchvision.models.mnasnet0_5()
    path = nnconvert.save_checkpoint(model.state_dict(), tmp_path)
    assert not model.load_state_dict(nnconvert.load_state(path, "cpu")).missing_keys


def test_another_format_loads_as_a_state_dict():
    case = Case("torch7/lenet-tanh-logsoftmax")
    shapes = [list(tensor.shape) for tensor in nnconvert.load_state(case.file, "cpu").values()]
    assert shapes == [facts["shape"] for facts in case.facts["weights"].values()]


def test_the_best_is_kept_and_a_failed_save_changes_nothing(tmp_path):
    nnconvert.save_checkpoint({"epoch": 1}, tmp_path, "last.pth", is_best=True)
    nnconvert.save_checkpoint({"epoch": 2}, tmp_path, "last.pth", is_best=False)
    with pytest.raises(nnconvert.NnconvertError, match="cannot save"):
        nnconvert.save_checkpoint({"epoch": lambda: 3}, tmp_path, "last.pth", is_best=True)
    assert {path.name: torch.load(path)["epoch"] for path in tmp_path.iterdir()} == {"best.pth": 1, "last.pth": 2}
