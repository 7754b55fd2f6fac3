"""Each sample's file holds that sample's output, whatever the graph declares of its batch axis."""

from pathlib import Path

import numpy as np
import pytest

import nnconvert
from tests.support.onnx_files import normal, save_onnx

pytestmark = pytest.mark.usefixtures("cli")


def save_detector(batch="n", shape=(1, 1, -1, 7)):
    """Lists the rows of all samples that start with a positive number."""
    nodes = """rows = Reshape(x, flat) score = Gather<axis = 1>(rows, first) found = Greater(score, zero)
        kept = Compress<axis = 0>(rows, found) y = Reshape(kept, shape)"""
    declared = ", ".join(map(str, shape)).replace("-1", "?")
    text = f"(float[{batch}, 4, 7] x) => (float[{declared}] y) {{ {nodes} }}"
    save_onnx(text, flat=[-1, 7], first=0, zero=0.0, shape=shape)


def with_findings(*counts):
    x = np.abs(normal(len(counts), 4, 7))
    for sample, count in zip(x, counts, strict=True):
        sample[count:, 0] *= -1
    return x


def files():
    return [np.load(path) for path in sorted(Path("out").iterdir())]


@pytest.mark.parametrize("shape", [(1, 1, -1, 7), (-1, 7)])
@pytest.mark.parametrize("counts", [(1, 3), (2, 0), (2, 1, 3), (2,) * 70 + (3, 1)])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_findings_that_happen_to_divide_are_not_dealt_out_evenly(shape, counts, is_fixed):
    size = 3 if len(counts) == 3 else 2
    save_detector(size if is_fixed else "n", shape)
    with pytest.raises(nnconvert.UsageError, match="cannot be split by sample"):
        nnconvert.run("m.onnx", with_findings(*counts), out="out/", batch_size=size)
    assert not Path("out").exists()


@pytest.mark.parametrize(("counts", "batch_size"), [((1, 3, 0), 1), ((2, 2), 2), ((1, 1), 2)])
def test_each_sample_gets_its_own_findings(counts, batch_size):
    save_detector()
    x = with_findings(*counts)
    nnconvert.run("m.onnx", x, out="out/", batch_size=batch_size)
    for found, sample, count in zip(files(), x, counts, strict=True):
        np.testing.assert_array_equal(found, sample[None, None, :count], strict=True)


def test_one_file_lists_all_findings_but_never_those_that_filled_a_batch_up():
    save_detector(2)
    x = with_findings(1, 3, 2)
    (found,) = nnconvert.run("m.onnx", x[:2], keep=True).arrays()
    np.testing.assert_array_equal(found[0, 0], [x[0, 0], *x[1, :3]])
    save_detector(3)
    with pytest.raises(nnconvert.UsageError, match="exactly 3 samples"):
        nnconvert.run("m.onnx", with_findings(4, 1), keep=True)


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("?, 3", "t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, flat)"),  # the samples' rows alternate
        ("2, 3", "y = ReduceSum<keepdims = 0>(x, first)"),  # as long as the batch by chance
    ],
)
def test_an_axis_that_only_looks_like_the_batch_is_not_split(output, nodes):
    save_onnx(f"(float[n, 2, 3] x) => (float[{output}] y) {{ {nodes} }}", flat=[-1, 3], first=[0])
    with pytest.raises(nnconvert.UsageError, match="cannot be split by sample"):
        nnconvert.run("m.onnx", normal(2, 2, 3), out="out/")


@pytest.mark.parametrize(
    ("output", "node", "shape"),
    [
        ("other, 4, 3", "Identity(x)", (4, 3)),
        ("?, 3", "Reshape(x, flat)", (4, 3)),
        ("time, ?, 3", "Transpose<perm = [1, 0, 2]>(x)", (4, 3)),
    ],
)
def test_a_batch_axis_without_its_name_is_still_split(output, node, shape):
    save_onnx(f"(float[n, time, 3] x) => (float[{output}] y) {{ y = {node} }}", flat=[-1, 3])
    x = normal(2, *shape)
    nnconvert.run("m.onnx", x, out="out/")
    np.testing.assert_array_equal(files(), x, strict=True)
