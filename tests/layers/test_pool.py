"""Pools in the conventions that torch cannot vouch for, against their definition, at many sizes."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from nnconvert._layers import pool
from nnconvert._layers.window import Axis, Slide, place
from tests.support.lowering import assert_close, built, runner

LOWEST = np.finfo(np.float32).min


def by_definition(x, slide, convention, kind):
    (axis,), size = slide.axes, x.shape[-1]
    (count,), ((before, after),), _ = place(slide, [size], convention)
    outputs = []
    for start in range(-before, count * axis.stride - before, axis.stride):
        cells = range(start, start + axis.span, axis.dilation)
        inside = x[..., [cell for cell in cells if 0 <= cell < size]]
        divisors = {"sum": 1, "mean": inside.shape[-1], "padded mean": sum(cell < size + after for cell in cells)}
        with np.errstate(invalid="ignore"):
            outputs.append(inside.max(-1, initial=LOWEST) if kind == "max" else inside.sum(-1) / divisors[kind])
    return np.stack(outputs, -1)


@pytest.mark.parametrize("seed", range(80))
def test_pool_keeps_its_convention_at_every_size(tmp_path, seed):
    rng = random.Random(seed)
    convention, kind = rng.choice(["torch7", "bigdl", "cudnn"]), rng.choice(["max", "sum", "mean", "padded mean"])
    kernel, ceil = rng.randint(1, 4), rng.random() < 0.6
    margin = rng.randint(0, kernel // 2)
    padding = "same" if convention == "bigdl" and rng.random() < 0.5 else (margin, margin)
    axes = [Axis(kernel, rng.randint(1, 4), padding=padding)]

    def layer(b, x):
        if kind == "max":
            return pool.max_pool(b, x, axes, convention, ceil=ceil)
        options = {"count_padding": kind != "mean", "divisor": 1 if kind == "sum" else None}
        return pool.average_pool(b, x, axes, convention, ceil=ceil, **options)

    graph = built(layer, (1, 2, 9))
    assert graph.inputs[0].axes[2] == "length"
    run = runner(tmp_path, graph)
    for size in range(kernel, 12):
        x = np.random.default_rng(size).standard_normal((2, 2, size), np.float32)
        wanted = by_definition(x, Slide("maxpool", tuple(axes), ceil), convention, kind)
        np.testing.assert_allclose(run(x)[0], wanted, atol=1e-5)


def test_unpooling_puts_each_maximum_back(tmp_path):
    def layers(b, x):
        return pool.max_unpool(b, *pool.max_pool_with_indices(b, x, [Axis(2, 2)] * 2), x.shape[2:])

    x = torch.randn(3, 2, 5, 8)
    wanted = functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2, output_size=(5, 8))
    assert_close(runner(tmp_path, built(layers, (1, 2, 4, 4)))(x), [wanted])
