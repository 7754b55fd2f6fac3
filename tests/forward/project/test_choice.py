"""Which class --code takes, and when it refuses."""

import importlib
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from nnconvert._errors import UsageError
from nnconvert._forward.project import search
from nnconvert._forward.project.files import Files
from tests.support.projects import COMMAND, NET, assert_computes, found, made, saved, write

TWIN = "\nclass Twin(Net):\n    def forward(self, x):\n        return super().forward(x).tanh()\n"
ATTENTION = """
class Net(nn.Module):
    def __init__(self, heads=2, head_width=4):
        super().__init__()
        self.heads = heads
        self.first = nn.Linear(4, heads * head_width)

    def forward(self, x):
        return self.first(x).unflatten(1, (self.heads, -1)).softmax(2).flatten(1)
"""


def offered(**flags):
    """The models that the commands in a refusal give."""
    with pytest.raises(UsageError) as refusal:
        found(**flags)
    lines = [shlex.split(line) for line in str(refusal.value).splitlines() if line.strip().startswith(COMMAND)]
    return [found(**{flag[2:]: value for flag, value in zip(line[4::2], line[5::2], strict=True)}) for line in lines]


def computes(given, model):
    x = torch.randn(3, 4)
    return torch.allclose(given.module(x), model(x))


@pytest.mark.parametrize(
    ("files", "truth"),
    [
        ({"net.py": NET + TWIN}, "Twin()"),
        ({"net.py": NET, "a.py": "from net import Net\nNet(8, 0.3)\nNet(8, 0.5)"}, "Net(8, 0.5)"),
        (
            {"net.py": NET.replace("slope=0.1", "slope=0.1, *, flip").replace("= slope", "= -1 if flip else slope")},
            "Net(8, -1)",
        ),
        ({"net.py": NET, "a.py": "from net import Net\ndef f(world):\n    Net(8, world.slope).go()"}, "Net()"),
        ({"net.py": NET, "a.yaml": "slope: 0.3", "b.yaml": "slope: 0.5"}, "Net(8, 0.5)"),
    ],
    ids=["classes", "calls", "required", "unreadable", "configs"],
)
def test_what_is_left_open_is_refused_with_commands_that_work(files, truth):
    write(files)
    model = saved(NET + TWIN, truth)
    assert {computes(given, model) for given in offered()} == {True, False}


def test_two_arguments_that_only_their_product_fixes_are_left_open():
    write({"net.py": ATTENTION})
    model = saved(ATTENTION, "Net(2, 8)")
    assert {computes(given, model) for given in offered()} == {True, False}


def test_a_class_as_an_argument_can_be_picked():
    net = (
        NET.replace("slope=0.1", "act")
        .replace("width=8, act", "act, width=8")
        .replace("self.slope = slope", "self.act = act()")
    )
    net = net.replace("F.leaky_relu(self.first(x), self.slope)", "self.act(self.first(x))")
    write({"net.py": net})
    model = saved(net, "Net(nn.Tanh)")
    assert {computes(given, model) for given in offered()} == {True, False}


def test_copies_of_a_class_are_no_ambiguity():
    write({"net.py": NET, "old/net.py": NET.replace("F.leaky_relu", "nn.functional.leaky_relu")})
    model = saved(NET, "Net()")
    assert_computes(found(), model)


@pytest.mark.parametrize(
    ("script", "file", "beside"),
    [
        (
            "a, b = Net(), Twin()\na.load_state_dict(torch.load('o.pth'))\nb.load_state_dict(torch.load('m.pth'))",
            "m.pth",
            {},
        ),
        ("", "m.pth", {"arch": "Twin"}),
        ("", "runs/twin_best.pth", {}),
    ],
)
def test_a_twin_is_told_by_the_script_the_stored_name_or_the_files_name(script, file, beside):
    write({"net.py": NET + TWIN, "a.py": f"from net import *\n{script}"})
    model = saved(NET + TWIN, "Twin()", file, **beside)
    assert_computes(found(file), model)


def test_a_call_that_names_the_checkpoint_and_fails_is_not_passed_over():
    net = NET.replace("self.slope = slope", "self.slope = slope if slope < 0.2 else open('absent').read()")
    write({"net.py": net, "a.py": "from net import Net\nNet(8, 0.5).load('m.pth')"})
    saved(NET, "Net(8, 0.5)")
    with pytest.raises(UsageError, match=r"a\.py:5 calls Net.*FileNotFoundError"):
        found()


WRAPPER = """
class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net(6, 0.5)
        self.criterion = nn.CrossEntropyLoss(torch.ones(2))
"""


@pytest.mark.parametrize(
    ("forward", "factor"), [("", 1), ("    def forward(self, x):\n        return 2 * self.net(x)", 2)]
)
def test_a_wrapper_counts_if_it_has_a_forward(forward, factor):
    write({"net.py": NET + WRAPPER + forward})
    task = saved(NET + WRAPPER, "Task()")
    assert_computes(found(), lambda x: factor * task.net(x))


def test_a_wrapper_that_cannot_be_built_is_not_passed_over_if_its_forward_does_more():
    broken = WRAPPER + "        open('absent')\n    def forward(self, x):\n        return 2 * self.net(x)"
    write({"net.py": NET + broken})
    saved(NET + WRAPPER, "Task()")
    with pytest.raises(UsageError, match="Task"):
        found()


@pytest.mark.parametrize(
    "holder",
    [
        "",
        "class Gan(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.g, self.d = Net(), Net(3)",
    ],
)
def test_of_several_networks_one_is_to_be_picked(holder):
    write({"net.py": NET + holder})
    pair = saved(NET, "nn.ModuleDict({'g': Net(), 'd': Net(3)})")
    assert [computes(given, pair["g"]) for given in offered()].count(True) == 1


def test_a_script_may_assemble_the_model_from_a_library():
    pytest.importorskip("torchvision")
    script = """
        from torchvision import models
        data = datasets.ImageFolder("absent")
        model = models.squeezenet1_1(pretrained=True)
        model.classifier[1] = nn.Conv2d(model.classifier[1].in_channels, len(data.classes), 1)
        model = model.cuda()
        torch.save(model.state_dict(), "m.pth")
    """
    write({"train.py": script})
    model = saved("from torchvision import models", "models.squeezenet1_1(num_classes=3)")
    assert_computes(found(), model, (1, 3, 32, 32))


def test_random_tensors_that_the_file_lacks_are_refused_or_doubted():
    net = NET.replace("self.slope = slope", "self.slope, self.mix = slope, torch.randn(4, 4)").replace(
        "first(x)", "first(x @ self.mix)"
    )
    write({"net.py": net})
    saved(net, "Net()")
    with pytest.raises(UsageError, match="draws mix at random"):
        found()
    assert "mix" in found(code=None, model="net.py:Net").doubts[0]


@pytest.mark.parametrize("order", ["np.random.permutation(50)", "random.sample(range(50), 50)"])
def test_a_random_order_that_is_no_tensor_is_refused_too(order):
    net = NET.replace("self.slope = slope", f"self.slope, self.order = slope, {order}")
    net = "import random, numpy as np\n" + net.replace(
        "first(x)", "first(x * sum(self.order[n] * n for n in range(50)))"
    )
    write({"net.py": net})
    saved(net, "Net()")
    with pytest.raises(UsageError, match="draws order at random"):
        found()


def test_more_typed_values_than_arguments_are_refused():
    write({"net.py": NET})
    saved(NET, "Net()")
    with pytest.raises(UsageError, match="more values than it has named arguments: width"):
        found(args="[8, 0.1, 3]")


def test_the_refusal_names_the_module_that_a_pickle_records(cli):
    write({"net.py": NET})
    sys.path.insert(0, ".")
    torch.save(importlib.import_module("net").Net(), "m.pth")
    done = cli("export", "m.pth", "--onnx")
    assert (done.code, "--model net:Net" in done.err, "FILE.py" in done.err) == (2, True, False)


def test_no_fit_names_the_nearest_class():
    write({"net.py": NET})
    saved(NET.replace("(4, width)", "(5, width)"), "Net()")
    with pytest.raises(UsageError, match=r"nearest is net\.py:Net:\n  first\.weight is \[8, 5\] in the file, \[8, 4\]"):
        found()


def test_a_whole_model_needs_no_constructor():
    write({"pkg/parts.py": NET.replace("super().__init__()", "raise SystemExit")})
    model = made(NET, "Net(6, 0.5)")
    _pickle(model, "pkg.parts")
    given = found()
    assert_computes(given, model)
    assert given.origin.factory == "pkg/parts.py:Net"


def test_a_stored_name_is_not_imported_or_called():
    write({"net.py": NET.replace("F.leaky_relu(self.first(x), self.slope)", "self.slope('touch ran')")})
    model = made(NET, "Net()")
    model.slope = os.system
    _pickle(model, "net")
    with pytest.raises(Exception, match="only unpickling can make"):
        found().module(torch.ones(1, 4))
    assert not Path("ran").exists()


def _pickle(model, module):
    """As if its class lay in `module`."""
    with pytest.MonkeyPatch.context() as patch:
        holder = type(torch)(module)
        holder.Net, type(model).__module__ = type(model), module
        for name in {module, module.partition(".")[0]}:
            patch.setitem(sys.modules, name, holder)
        torch.save(model, "m.pth")


def test_environments_and_data_are_skipped_and_limits_say_what_to_type(monkeypatch):
    write({"net.py": NET, "env/pyvenv.cfg": "", "env/x.py": "", "data/a/x.py": "", ".git/x.py": "", "src/y.py": ""})
    assert [path.name for path in Files(Path(), Path("m.pth")).code] == ["net.py", "y.py"]
    with pytest.raises(UsageError, match="Give --code the folder"):
        Files(Path(), Path("m.pth"), most=1)
    torch.save(made(NET, "Net()").state_dict(), "m.pth")
    monkeypatch.setattr(search, "SEARCH_SECONDS", -1)
    with pytest.raises(UsageError, match="add --model"):
        found()
