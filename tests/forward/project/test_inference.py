"""The model is the one that the project's own inference runs."""

from pathlib import Path

import pytest
import torch

from nnconvert import UsageError
from nnconvert._runtime.call import Call
from nnconvert._runtime.examples import find_examples
from tests.support.projects import NET, assert_computes, found, saved, write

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
    script += (
        "p.add_argument('--slope', type=float, default=0.1)\nnet = {}(slope=p.parse_args().slope)\nnet.load('m.pth')"
    )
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


def test_forward_may_read_a_variable_that_was_solved_as_an_argument():
    source = NET.replace("self.slope))", "self.slope).view(-1, size))")
    write({"net.py": f"import absent\nsize = absent.table('gone').shape[1]\n{source}\nnet = Net(size)"})
    model = saved(f"size = 6\n{source}", "Net(size)")
    assert_computes(found(), model)


def test_callers_that_pass_one_name_with_different_values_settle_nothing():
    source = (
        NET.replace("width=8, slope=0.1", "width, slope")
        + "class Agent:\n    def __init__(self, slope):\n        self.net = Net(8, slope)"
    )
    scripts = {
        f"{name}.py": f"from net import Agent\nslope = {slope}\nAgent(slope)"
        for name, slope in (("a", 0.2), ("b", 0.3))
    }
    write({"net.py": source, **scripts})
    saved(NET, "Net(8, 0.2)")
    with pytest.raises(UsageError, match="nothing settles slope"):
        found()


def test_a_factor_that_inference_passes_is_kept():
    source = NET.replace("x):", "x, scale):").replace("return ", "return scale * ")
    write({"net.py": source, "a.py": BUILD + "SCALE = 3\nnet(x, SCALE)"})
    model = saved(source, "Net()")
    assert_computes(found(), lambda x: model(x, 3))


def test_a_script_counts_although_its_main_block_does_not_parse():
    script = "from net import Net\ndef run():\n    Net(slope=0.5).load('m.pth')\nif __name__ == '__main__':\n    a\n  b"
    write({"net.py": NET, "a.py": script})
    model = saved(NET, "Net(slope=0.5)")
    assert_computes(found(), model)


UPSCALER = """
class Net(nn.Module):
    def __init__(self, channels=3, upscale={}):
        super().__init__()
        self.conv, self.shuffle = nn.Conv2d(3, channels * upscale**2, 1), nn.PixelShuffle(upscale)
        self.conv.bias.data = torch.zeros(channels * upscale**2)

    def forward(self, x):
        return self.shuffle(self.conv(x))
"""


@pytest.mark.parametrize(("default", "scale", "file"), [(4, 2, "m.pth"), (2, 4, "m_x4.pth")])
def test_a_scale_is_settled_by_the_fewest_changes_or_by_the_files_name(default, scale, file):
    write({"net.py": UPSCALER.format(default)})
    model = saved(UPSCALER.format(scale), "Net()", file)
    assert_computes(found(file), model, (1, 3, 2, 2))


def test_an_attribute_may_hide_a_method_of_torchs(cli):
    source = NET.replace("self.slope = slope", "self.slope, self.modules = slope, []")
    write({"net.py": source})
    saved(source, "Net()")
    done = cli("export", "m.pth", "--onnx", "--code", ".")
    assert (done.code, Path("m.onnx").exists()) == (0, True), done.err
