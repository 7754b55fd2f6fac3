"""A file's own code runs only with --trust-code. The commands and their code flags are read from the program."""

import itertools
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nnconvert
from nnconvert._cli.options import CODE
from nnconvert._runtime.trusted import load_trusted
from tests.generators.command_reference import commands

MARKER = Path("the-pickle-ran")
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x).tanh()
"""
# A command or a code flag that is missing here fails the sweep.
LINES = {
    "inspect": ["{} --stats --hash --html page.html --force"],
    "export": ["{} --onnx --force", "{} --safetensors --force"],
    "shapes": ["{}"],
    "copy": ["{0} {0} -o out.pth --force"],
    "merge": ["{0} {0} -o out.pth --force"],
    "diff": ["{0} {0}"],
    "scaling": ["{}", "{} --activations"],
    "run": ["{} x.npy --device cpu"],
    "profile": ["{} --runs 1 --device cpu"],
    "build": ["spec.json --weights {} --module layer -o out.onnx --force"],
}
VALUES = {"--model": ["marked_net.py:Net"], "--args": ["{}"], "--code": ["marked_net.py"], "--method": ["forward"]}


class Marker:
    def __reduce__(self):
        return os.mkdir, (str(MARKER),)


@pytest.fixture(autouse=True)
def marked_files(cli, monkeypatch):
    Path("marked_net.py").write_text(NET)
    module = types.ModuleType("marked_net")
    exec(NET, vars(module))
    monkeypatch.setitem(sys.modules, "marked_net", module)
    models = {"stock": nn.Sequential(nn.Linear(4, 2)), "custom": module.Net(), "weights": module.Net().state_dict()}
    for name, model in models.items():
        torch.save({"model": model, "note": Marker()}, f"{name}.pth")
    np.save("x.npy", np.ones((2, 4), "float32"))
    Path("spec.json").write_text(json.dumps({"class": "torch.nn.Linear", "args": [4, 2]}))


def code_flag_combinations(command):
    flags = [option.opts[0] for option in command.params if getattr(option, "rich_help_panel", None) == CODE]
    typed = [[flag, *VALUES[flag]] for flag in flags if flag != "--trust-code"]
    for count in range(len(typed) + 1):
        yield from (list(itertools.chain(*chosen)) for chosen in itertools.combinations(typed, count))


@pytest.mark.parametrize("name", commands())
def test_no_flags_short_of_trust_code_run_the_pickle(cli, name):
    codes = set()
    for line, flags in itertools.product(LINES[name], code_flag_combinations(commands()[name])):
        for file in ("stock.pth", "custom.pth", "weights.pth"):
            codes.add(cli(name, *line.format(file).split(), *flags).code)
            assert not MARKER.exists(), (line, file, flags)
    assert 0 in codes


def test_trust_code_does_run_the_pickle(cli):
    assert cli("profile", "custom.pth", "--runs", 1, "--device", "cpu", "--trust-code").code == 0
    assert MARKER.is_dir()


def test_the_function_that_unpickles_demands_trust_itself():
    with pytest.raises(nnconvert.UsageError, match="--trust-code"):
        load_trusted(nnconvert.open("stock.pth"), trust_code=False)
    assert not MARKER.exists()
