"""What of a project's code runs, and what it may not do."""

import json
import math
import os
import pydoc
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nnconvert._errors import UsageError
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.project import trial
from tests.support.projects import HEADER, NET, assert_computes, found, saved, write

WORK = "\nopen('ran', 'w').close()\nfor epoch in range(10**9):\n    train(epoch)\n"


def starting_with(line):
    return NET.replace("self.slope = slope", f"{line}\n        self.slope = slope")


@pytest.mark.parametrize("flags", [{}, {"code": None, "model": "net.py:Net"}], ids=["code", "model"])
@pytest.mark.parametrize(
    "net",
    [
        NET + WORK,
        "import absent_one\nfrom absent_two import *\nabsent_one.setup()\n" + NET,
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('x')\np.add_argument('--w', default=8)\n"
        "opt = p.parse_args()\n" + NET.replace("width=8", "width=opt.w"),
        "from .sizes import *\n" + NET.replace("width=8", "width=WIDTH"),
        "try:\n    from absent import leaky\nexcept ImportError:\n    leaky = F.leaky_relu\n"
        + NET.replace("F.leaky_relu(", "leaky(")
        + WORK,
        "import pytorch_lightning as pl\nimport torchmetrics\n"
        + starting_with(
            "self.save_hyperparameters(); self.score = torchmetrics.Accuracy(); width = self.hparams.width"
        ).replace("nn.Module", "pl.LightningModule"),
    ],
    ids=["script", "absent", "parser", "relative", "optional", "lightning"],
)
def test_only_what_the_model_needs_is_run(net, flags):
    write({"net.py": net, "sizes.py": "WIDTH = 8" + WORK})
    model = saved(NET, "Net()")
    assert_computes(found(**flags), model)
    assert not Path("ran").exists()


def test_a_notebook_gives_each_version_of_a_class_a_trial():
    cells = ["!pip install x\n%matplotlib inline\n" + HEADER, NET, "%%bash\nls -l", NET.replace("last", "other"), WORK]
    write({"n.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": [cell]} for cell in cells]})})
    model = saved(NET, "Net()")
    assert_computes(found(code="n.ipynb"), model)


def test_a_registry_is_filled():
    files = {
        "registry.py": "KINDS = {}\ndef register(kind):\n    KINDS[kind.__name__] = kind\n    return kind",
        "layers.py": "from registry import register\n@register\nclass Dense(nn.Linear):\n    pass",
        "net.py": "from registry import KINDS\n" + NET.replace("nn.Linear", "KINDS['Dense']"),
    }
    write(files)
    model = saved(NET, "Net()")
    assert_computes(found(), model)


def test_a_package_that_forward_needs_is_named():
    write({"net.py": "from absent_ops import leaky\n" + NET.replace("F.leaky_relu", "leaky")})
    saved(NET, "Net()")
    with pytest.raises(UsageError, match=r"needs absent_ops\.leaky.*pip install absent-ops"):
        found().module(torch.ones(1, 4))


@pytest.mark.parametrize(
    "line",
    [
        "import os; print('noise'); os.write(1, b'noise'); os.makedirs('ran')",
        "self.load_state_dict(torch.load('absent.pth')['model'])",
        "self.load_state_dict(torch.hub.load_state_dict_from_url('weights.pth'))",
        "slope = torch.tensor(slope, device='cuda').cuda().to('cuda:0').type(torch.cuda.DoubleTensor).item()",
    ],
)
def test_a_constructor_may_print_load_and_ask_for_a_gpu(line, capfd):
    write({"net.py": starting_with(line)})
    model = saved(NET, "Net()")
    assert_computes(found(), model)
    assert (capfd.readouterr().out, Path("ran").exists()) == ("", False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("input()", "EOFError"),
        ("import os; os._exit(3)", "SystemExit"),
        ("open('ran', 'w')", "tried to write a file"),
        ("import os; os.system('touch ran')", "tried to start a program"),
        ("import socket; socket.socket(socket.AF_UNIX).connect('ran')", "tried to use the network"),
        ("while True: pass", "stopped after"),
    ],
)
def test_a_constructor_that_misbehaves_is_one_error(line, cause, monkeypatch):
    monkeypatch.setattr(trial, "BUILD_SECONDS", 0.3)
    write({"net.py": starting_with(line)})
    saved(NET, "Net()")
    with pytest.raises(UsageError, match=cause):
        found()
    assert not Path("ran").exists()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_the_projects_own_torch_load_runs_nothing():
    write({"net.py": starting_with("slope = torch.load('m.pth', weights_only=False)['leak']")})
    model = saved(NET, "Net(8, 0.5)", leak=0.5, extra=Payload())
    assert_computes(found(), model)
    assert not Path("ran").exists()


@pytest.mark.parametrize("use", ["eval(slope)", "eval(slope.strip() + '')", "__import__(slope[5:9]).e"])
def test_stored_text_is_evaluated_only_with_trust(use):
    write({"net.py": "import math\n" + starting_with(f"slope = {use}").replace("0.1", "'0.1'")})
    saved(NET, "Net()", hparams={"slope": "0.5+ math.sin(0)"})
    with pytest.raises(UsageError, match="add --trust-code"):
        found()
    assert found(trust_code=True).module.slope > 0.4


@pytest.mark.parametrize(
    ("use", "stored"),
    [
        ("pydoc.locate(slope)", "math.e"),
        ("pkgutil.resolve_name(slope)", "math:e"),
        ("hydra.utils.instantiate({'inner': [{'_target_': slope}]})", "math.e"),
        ("eval(next(iter(slope)))", {"math.e": 1}),
        ("__import__(next(iter(slope))).e", {"math": 1}),
    ],
)
def test_stored_keys_and_names_for_a_librarys_resolver_need_trust_too(use, stored, monkeypatch):
    utils = SimpleNamespace(instantiate=lambda config: pydoc.locate(config["inner"][0]["_target_"]))
    for name, module in (("hydra", SimpleNamespace(utils=utils)), ("hydra.utils", utils)):
        monkeypatch.setitem(sys.modules, name, module)
    net = starting_with(f"slope = {use}").replace("0.1", repr(type(stored)()))
    write({"net.py": "import hydra, math, pkgutil, pydoc\n" + net})
    saved(NET, "Net()", hparams={"slope": stored})
    with pytest.raises(UsageError, match="add --trust-code"):
        found()
    assert found(trust_code=True).module.slope == math.e


def test_the_projects_own_text_may_be_evaluated():
    write({"net.py": starting_with("slope = eval('width / ' + str(16))")})
    model = saved(NET, "Net(8, 0.5)", hparams={"name": "run one"})
    assert_computes(found(), model)


@pytest.mark.parametrize("capture", [torch.jit.trace, lambda model, x: torch.export.export(model, x).module()])
def test_cuda_in_forward_is_captured_as_the_cpu(capture):
    class Shifted(torch.nn.Module):
        def forward(self, x):
            return x.cuda() + torch.ones(2, device="cuda") + torch.ones(2).to("cuda:0").to(torch.device("cuda"))

    with guarded("capturing"):
        captured = capture(Shifted(), (torch.zeros(2),))
    assert captured(torch.ones(2)).tolist() == [3, 3]
