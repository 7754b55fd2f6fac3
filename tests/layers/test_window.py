import math
import random

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from nnconvert._layers.window import Axis, Slide, WindowError, place
from nnconvert._layers.window_advice import formula, unread_elements


def random_slide(rng, op):
    def axis():
        pad = rng.choice([0, 0, 1, 2, 3])
        dilation = 1 if op == "avgpool" else rng.choice([1, 1, 2, 3])
        return Axis(rng.randint(1, 5), rng.randint(1, 4), dilation, (pad, pad), rng.randint(0, 2) * (op == "deconv"))

    slide = Slide(op, tuple(axis() for _ in range(rng.randint(1, 3))), "pool" in op and rng.random() < 0.5)
    return slide, [rng.randint(1, 12) for _ in slide.axes]


def run_in_torch(slide, x):
    kernel, stride, dilation, pads, extra = zip(*slide.axes, strict=True)
    padding, rank = [before for before, _ in pads], len(kernel)
    if slide.op == "conv":
        return getattr(F, f"conv{rank}d")(x, torch.ones(1, 1, *kernel), None, stride, padding, dilation)
    if slide.op == "deconv":
        weight = torch.ones(1, 1, *kernel)
        return getattr(F, f"conv_transpose{rank}d")(x, weight, None, stride, padding, extra, 1, dilation)
    if slide.op == "maxpool":
        return getattr(F, f"max_pool{rank}d")(x, kernel, stride, padding, dilation, slide.ceil)
    return getattr(F, f"avg_pool{rank}d")(x, kernel, stride, padding, slide.ceil)


def placed_or_none(slide, sizes, convention="torch"):
    try:
        return place(slide, sizes, convention)
    except WindowError:
        return None


@pytest.mark.parametrize("op", ["conv", "maxpool", "avgpool", "deconv"])
def test_sizes_and_rejections_are_torchs(op):
    rng = random.Random(op)
    for _ in range(500):
        slide, sizes = random_slide(rng, op)
        try:
            expected = tuple(run_in_torch(slide, torch.ones(1, 1, *sizes)).shape[2:])
        except RuntimeError:
            expected = None
        if expected and 0 in expected:  # some of torch's kernels return an empty tensor where others raise
            expected = None
        placed = placed_or_none(slide, sizes)
        assert (placed and placed.output) == expected, (slide, sizes)


def test_exact_pads_give_ceil_modes_values_without_it():
    rng = random.Random(0)
    for _ in range(400):
        slide, sizes = random_slide(rng, "maxpool")
        if placed := placed_or_none(slide, sizes):
            x = torch.rand(1, 1, *sizes)
            padded = F.pad(x, [pad for pads in reversed(placed.exact_pads) for pad in pads], value=-torch.inf)
            plain = Slide("maxpool", tuple(axis._replace(padding=(0, 0)) for axis in slide.axes))
            assert torch.equal(run_in_torch(plain, padded), run_in_torch(slide, x)), (slide, sizes)


def test_unread_elements_are_those_without_a_gradient():
    rng = random.Random(1)
    for _ in range(400):
        slide, sizes = random_slide(rng, "conv")
        slide, size = slide._replace(axes=slide.axes[:1]), sizes[0]
        if placed := placed_or_none(slide, [size]):
            x = torch.ones(1, 1, size, requires_grad=True)
            run_in_torch(slide, x).sum().backward()
            assert unread_elements(slide.axes[0], size, placed.output[0], placed.pads[0]) == (x.grad == 0).sum()


@pytest.mark.parametrize("op", ["conv", "maxpool", "deconv"])
def test_the_formula_gives_torchs_size(op):
    rng = random.Random(op)
    for _ in range(200):
        slide, _ = random_slide(rng, op)
        slide, size = slide._replace(axes=slide.axes[:1]), rng.randint(13, 30)
        if placed_or_none(slide, [size]):
            (axis,) = slide.axes
            expression, _, drops = formula(slide, axis, "torch").partition(", less 1")
            output = eval(expression.replace("in", str(size)), vars(math).copy())
            output -= bool(drops) and (output - 1) * axis.stride >= size + axis.padding[0]
            assert output == run_in_torch(slide, torch.ones(1, 1, size)).shape[2], (slide, size)


@pytest.mark.parametrize(
    ("convention", "pad", "output"), [("torch", 0, 2), ("torch7", 0, 3), ("torch7", 1, 3), ("cudnn", 1, 4)]
)
def test_who_keeps_a_window_that_starts_past_the_input(convention, pad, output):
    axis, size = (Axis(2, 2, 1, (1, 1)), 5) if pad else (Axis(1, 4), 6)
    assert place(Slide("maxpool", (axis,), ceil=True), [size], convention).output == (output,)
