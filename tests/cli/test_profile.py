import json
from collections import OrderedDict
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import nnconvert
from nnconvert._runtime import timing
from tests.support.cases import Case

RESIDUAL = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.relu(self.stem(x))
        y = self.body(x)
        y += x
        return self.relu(y)
"""


@pytest.fixture
def residual(cli):
    Path("residual_net.py").write_text(RESIDUAL)
    exec(RESIDUAL, scope := {})
    torch.save(scope["Net"]().state_dict(), "model.pth")
    return {"model": "residual_net.py:Net", "input_shapes": [(2, 3, 8, 8)], "backward": True, "runs": 3}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_residual_net_with_in_place_relus(residual, device):
    result = nnconvert.profile("model.pth", device=device, **residual)
    assert (result.device, result.runs) == (device, 3)
    work = {"stem": 2 * 64 * 4 * 27, "relu": 0, "body.0": 2 * 64 * 4 * 4, "body.1": 0}
    assert {layer.name: layer.multiply_adds for layer in result.layers} == work
    assert all(layer.forward_ms > 0 and layer.backward_ms > 0 for layer in result.layers)
    assert sum(layer.share for layer in result.layers) == pytest.approx(1)


def test_each_run_and_each_autograd_node_goes_to_its_own_layer(residual, monkeypatch):
    clock = count()
    monkeypatch.setattr(timing.Timer, "_now", lambda _: next(clock) / 1000)  # a millisecond a reading
    layers = nnconvert.profile("model.pth", device="cpu", **residual).layers
    assert [round(layer.forward_ms) for layer in layers] == [1, 2, 1, 1]
    # One node for each run, and one for each parameter. The addition is the parent's.
    assert [round(layer.backward_ms) for layer in layers] == [3, 2, 3, 3]


def test_a_stored_sequential_needs_no_code(cli):
    torch.save(nn.Sequential(nn.ReLU(inplace=True), nn.Sequential(nn.Linear(4, 3), nn.Tanh())), "model.pth")
    report = json.loads(cli("profile", "model.pth", "--runs", "1", "--json").out)
    assert [(layer["name"], layer["backward_ms"]) for layer in report["layers"]] == [
        ("0", None),
        ("1.0", None),
        ("1.1", None),
    ]
    text = cli("profile", "model.pth", "--runs", "1", "--backward").out
    assert all(words in text for words in ("bwd ms", "Linear", "█", "whole model"))


def test_torch7_is_timed_in_onnxruntime_under_its_own_names(cli):
    case = Case("torch7/lenet-tanh-logsoftmax")
    result = nnconvert.profile(case.file, runs=2, device="cpu")
    assert [layer.type for layer in result.layers] == case.facts["layers"]
    assert all(layer.forward_ms > 0 for layer in result.layers if layer.multiply_adds)
    assert "only PyTorch" in cli("profile", case.file, "--backward").err


def test_onnx_is_timed_by_node(cli):
    torch.save(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), "model.pth")
    nnconvert.export("model.pth", "model.onnx", verify=False)
    assert [layer.type for layer in nnconvert.profile("model.onnx", runs=1, device="cpu").layers][-1] == "Tanh"


def test_progress_is_reported_with_the_callers_stdout(tmp_path, capsys):
    torch.save(nn.Linear(2, 2), tmp_path / "model.pth")
    nnconvert.profile(tmp_path / "model.pth", runs=2, progress=print)
    assert capsys.readouterr().out == "1 2\n2 2\n"


def test_long_names_fit_a_terminal_by_their_ends(cli, monkeypatch):
    monkeypatch.setattr("nnconvert._cli.profile.screen_width", lambda: 80)
    torch.save(nn.Sequential(OrderedDict({"long" * 20 + "_end": nn.Linear(2, 2)})), "model.pth")
    lines = cli("profile", "model.pth", "--runs", "1", "--backward").out.splitlines()
    assert max(map(len, lines)) <= 80
    assert "long_end" in lines[2]
