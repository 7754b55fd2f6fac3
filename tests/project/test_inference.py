"""The model is the one that the project's own inference runs."""

from pathlib import Path

import pytest
import torch

from nnconvert import UsageError
from nnconvert._runtime.call import Call
from nnconvert._runtime.examples import find_examples
from tests.projects import NET, assert_computes, found, saved, write

FLAGGED = NET.replace("x):", "x, soft=False):").replace(
    "return self.last(F.leaky_relu(self.first(x), self.slope))",
    "return self.scores(x).softmax(1) if soft else self.scores(x)\n\n"
    "    def scores(self, x):\n        return self.last(self.first(x))",
)
BUILD = "from net import Net\nnet = Net()\n"


@pytest.mark.parametrize(
    ("script", "soft"),
    [
        ("net(x, True)", True),
        ("net(x, soft=True)\nnet(y)", False),
        ("net(x, soft=True).backward()", False),
        ("net(x).backward()\ndef evaluate():\n    net(x, soft=True)", True),
    ],
)
def test_a_flag_on_which_inference_agrees_is_passed(script, soft):
    write({"net.py": FLAGGED, "a.py": BUILD + script})
    model, given, x = saved(FLAGGED, "Net()"), found(), torch.randn(2, 4)
    torch.testing.assert_close(Call(given.module).fresh().result(x), model(x, soft))
    assert any("passed soft=True" in note for note in given.notes) == soft


def test_a_method_that_inference_calls_in_place_of_forward_is_named():
    write({"net.py": FLAGGED, "a.py": BUILD + "net.load_state_dict(weights)\nnet.scores(x)"})
    saved(FLAGGED, "Net()")
    assert "--method scores" in found().notes[-1]


def test_a_forward_that_only_raises_is_none():
    source = NET.replace(
        "def forward(self, x):", "def forward(self):\n        raise NotImplementedError\n    def act(self, x):"
    )
    write({"net.py": source})
    model = saved(source, "Net()")
    with pytest.raises(UsageError, match=r"(?s)no forward.*--method first.*--method act"):
        found()
    call, x = find_examples(found(method="last").module, None, method="last").call, torch.randn(2, 8)
    torch.testing.assert_close(call.result(x), model.last(x))


def test_checkpoints_of_one_name_are_told_apart_by_the_commands_for_their_folders():
    script = "import argparse\nfrom net import *\np = argparse.ArgumentParser()\n"
    script += "p.add_argument('--slope', type=float, default=0.1)\nnet = {}(slope=p.parse_args().slope)\nload('m.pth')"
    source = NET + NET.replace("Net", "Twin").replace("return ", "return -")
    manual = "python a.py --dir runs/a --slope 0.3\npython b.py --dir runs/a2/ --slope 0.5"
    write({"net.py": source, "a.py": script.format("Net"), "b.py": script.format("Twin"), "test.sh": manual})
    first, second = saved(source, "Net(slope=0.3)", "runs/a/m.pth"), saved(source, "Twin(slope=0.5)", "runs/a2/m.pth")
    assert_computes(found("runs/a/m.pth"), first)
    assert_computes(found("runs/a2/m.pth"), second)


LOOSE = """
class Net(nn.Module):
    def __init__(self, slope=0.1, count=len(classes)):
        super(Net, self).__init__()
        self.slope, self.first, self.last = slope, nn.Linear(X.shape[1], HIDDEN), nn.Linear(HIDDEN, count)

    def forward(self, x):
        return self.last(F.leaky_relu(self.first(x), self.slope).view(-1, HIDDEN))
"""


@pytest.mark.parametrize("flags", [{}, {"model": "net.py:Net"}])
def test_sizes_that_a_class_reads_from_its_script_are_solved(flags):
    write({"net.py": f"X = pd.read_csv('gone')\nclasses = X.y.unique()\nHIDDEN = 16\n{LOOSE}\nnet = Net(0.4)"})
    model = saved(f"X, classes, HIDDEN = torch.ones(1, 4), 'abc', 6\n{LOOSE}", "Net(0.4)")
    assert_computes(found(**flags), model)


def test_an_attribute_may_hide_a_method_of_torchs(cli):
    source = NET.replace("self.slope = slope", "self.slope, self.modules = slope, []")
    write({"net.py": source})
    saved(source, "Net()")
    done = cli("export", "m.pth", "--onnx", "--code", ".")
    assert (done.code, Path("m.onnx").exists()) == (0, True), done.err
