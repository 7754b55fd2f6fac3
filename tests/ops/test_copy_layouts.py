"""Copies between layouts, judged by what the filled model computes."""

import numpy as np
import pytest
import torch
from torch import nn

from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module
from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError
from tests.support.cases import Case
from tests.support.copying import assert_equal, saved

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder


def test_gpt2_matrices_are_transposed_square_ones_too():
    sizes = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
    source = {"wpe.weight": torch.randn(4, 4)}
    for name, (inputs, outputs) in sizes.items():
        source |= {f"h.0.{name}.weight": torch.randn(inputs, outputs), f"h.0.{name}.bias": torch.randn(outputs)}
    wanted = {name: value.t().contiguous() if name.startswith("h.") else value for name, value in source.items()}
    copy(saved(source, "src.pth"), saved({k: torch.zeros_like(v) for k, v in wanted.items()}, "dst.pth"), "out.pth")
    assert_equal(torch.load("out.pth"), wanted)


def test_a_1x1_convolution_fills_a_linear():
    source, target, sample = nn.Conv2d(3, 5, 1), nn.Linear(3, 5), torch.randn(2, 3)
    copy(saved(source.state_dict(), "src.pth"), saved(target.state_dict(), "dst.pth"), "out.pth")
    target.load_state_dict(torch.load("out.pth"))
    torch.testing.assert_close(target(sample), source(sample[..., None, None]).flatten(1))


def lenet(first, second, classes):
    stages = [
        nn.Conv2d(1, first, 5),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Conv2d(first, second, 3),
        nn.Tanh(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(24, 12), nn.Tanh(), nn.Linear(12, classes), nn.LogSoftmax(1))


class SubSampling(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.zeros(channels)) for _ in range(2))

    def forward(self, x):
        return nn.functional.avg_pool2d(x, 2, divisor_override=1) * self.weight.view(-1, 1, 1) + self.bias.view(
            -1, 1, 1
        )


class Abs(nn.Module):
    forward = staticmethod(torch.abs)


EQUIVALENTS = {
    "torch7/lenet-tanh-logsoftmax": (lambda: lenet(4, 6, 5), lambda x: x),
    "bigdl/lenet5-sequential": (lambda: lenet(3, 6, 10), lambda x: x[:, None]),
    "torch7/lenet-mm-subsampling-double": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, (5, 3)), nn.Sigmoid(), SubSampling(4), nn.Conv2d(4, 5, 2), Abs(), SubSampling(5)),
            *(nn.Flatten(), nn.Linear(20, 4)),
        ),
        lambda x: x.float(),
    ),
    "bigdl/dilated-and-full-conv": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, (2, 3), (2, 1), (1, 2), (3, 2)),
            nn.ReLU(),
            nn.ConvTranspose2d(4, 6, (4, 3), (3, 2), (0, 1), (2, 1), groups=2),
        ),
        lambda x: x,
    ),
    "bigdl/nhwc-global-pool-weight-file-v2-4": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 5, (3, 2), padding=(1, 0)), nn.ReLU6(), nn.AvgPool2d(2), nn.Conv2d(5, 3, 1, bias=False)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        ),
        lambda x: x.permute(0, 3, 1, 2),
    ),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_an_old_frameworks_model_computes_the_same_as_a_sequential(name):
    case, (build, prepare) = Case(name), EQUIVALENTS[name]
    target = build()
    copy(case.file, saved(target.state_dict(), "dst.pth"), "out.pth")
    target.load_state_dict(torch.load("out.pth"))
    result = target(prepare(torch.from_numpy(case.arrays("input")[0])))
    np.testing.assert_allclose(result.detach(), case.arrays("output")[0], atol=1e-5)


def channels_last_model(kernel, matrix, between):
    convolution = Module(
        "SpatialConvolution", "bigdl", {"weight": from_array(kernel.numpy())}, attributes={"format": "NHWC"}
    )
    linear = Module("Linear", "bigdl", {"weight": from_array(matrix.numpy())})
    top = Module("Sequential", "bigdl", children={"0": convolution, "1": Module(between, "bigdl"), "2": linear})
    tensors = {"0.weight": convolution.parameters["weight"], "2.weight": linear.parameters["weight"]}
    return Checkpoint("model", Contents("bigdl", top, []), None, tensors, top)


def test_a_linear_after_a_channels_last_flatten_has_its_inputs_reordered():
    kernel, matrix, sample = torch.randn(1, 2, 2, 2, 3), torch.randn(4, 2 * 3 * 3), torch.randn(1, 2, 3, 4)
    target = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.Flatten(), nn.Linear(18, 4, bias=False))
    copy(channels_last_model(kernel, matrix, "Reshape"), saved(target.state_dict(), "dst.pth"), "out.pth")
    target.load_state_dict(torch.load("out.pth"))
    maps = torch.einsum("nchwij,ijco->nhwo", sample.unfold(2, 2, 1).unfold(3, 2, 1), kernel[0])
    torch.testing.assert_close(target(sample), maps.flatten(1) @ matrix.t())
    with pytest.raises(CopyRefusedError, match="channels-last"):
        copy(channels_last_model(kernel, matrix, "Transpose"), "dst.pth")


def test_a_temporal_convolution_fills_a_conv1d():
    source, target = open_checkpoint(Case("torch7/temporal-lookup-text-cnn").file, module="1.1.0"), nn.Conv1d(5, 3, 3)
    copy(source, saved(target.state_dict(), "dst.pth"), "out.pth")
    target.load_state_dict(torch.load("out.pth"))
    weight, bias = (torch.from_numpy(to_array(tensor)).float() for tensor in source.tensors.values())
    frames = torch.randn(3, 5)
    torch.testing.assert_close(target(frames.t())[:, 0], weight @ frames.flatten() + bias)
