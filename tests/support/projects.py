"""Tiny projects for the tests of --code. The expected model is built by plain Python, from the same text."""

import textwrap
from pathlib import Path

import torch

from nnconvert._formats.open import open_checkpoint
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.user_model import user_model
from nnconvert._runtime.foreign_code import guarded

HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
COMMAND = "nnconvert export m.pth --onnx"
# The slope changes the result and no shape.
NET = """
class Net(nn.Module):
    def __init__(self, width=8, slope=0.1):
        super().__init__()
        self.slope = slope
        self.first = nn.Linear(4, width)
        self.last = nn.Linear(width, 2)

    def forward(self, x):
        return self.last(F.leaky_relu(self.first(x), self.slope))
"""


def write(files):
    """Into the working folder. Python files start with HEADER."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text((HEADER if name.endswith(".py") else "") + textwrap.dedent(text))


def made(source, expression):
    names = {"__name__": "truth"}
    exec(HEADER + textwrap.dedent(source), names)
    torch.manual_seed(1)
    return eval(expression, names).eval()


def saved(source, expression, file="m.pth", **beside):
    """Saves the model's weights, with `beside` next to them, and gives the model."""
    model = made(source, expression)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": model.state_dict(), **beside} if beside else model.state_dict(), file)
    return model


def found(file="m.pth", code=".", module=None, **flags):
    return user_model(open_checkpoint(file, module=module), ModelCode(code=code, **flags), None, COMMAND, None)


def assert_computes(given, model, shape=(3, 4)):
    x = 3 * torch.randn(shape)
    with torch.no_grad():
        want = model(x)
        with guarded("running"):
            got = given.module.eval()(x)
    torch.testing.assert_close(got, want)
