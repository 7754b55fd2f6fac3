"""The sizes that an ONNX file's free axes are tried at."""

import json

import pytest

from tests.support.onnx_files import assert_same, changed, normal, run_onnx, save_onnx


def guessed(cli):
    return json.loads(cli("shapes", "m.onnx", "--json").out)["inputs"]


@pytest.mark.parametrize("batch", ["batch", "N"])
@pytest.mark.parametrize("state_first", [False, True])
def test_an_axis_that_inputs_share_has_one_size(cli, batch, state_first):
    order = slice(None, None, -1 if state_first else 1)
    inputs = ", ".join([f"float[{batch}, 1, length] x", f"float[2, {batch}, 4] state"][order])
    nodes = "frames = Conv(x, kernel) mean = ReduceMean<keepdims=0>(frames, last) y = Add(mean, state)"
    save_onnx(f"({inputs}) => (float[2, {batch}, 4] y) {{ {nodes} }}", kernel=normal(4, 1, 200), last=[2])
    x, state = guessed(cli)[order]
    assert (x[0], state) == (1, [2, 1, 4])
    assert x[2] >= 200
    changed()
    assert_same(*[normal(3, 1, 300), normal(2, 3, 4)][order])


def test_a_name_has_one_size_in_inputs_of_different_ranks(cli):
    save_onnx("(float[n, t, 4] x, float[n, t] w) => (float[n, t, 4] y) { u = Unsqueeze(w, a) y = Mul(x, u) }", a=[2])
    x, w = guessed(cli)
    assert x[:2] == w
    assert w[1] > 1


def test_a_name_that_only_marks_an_axis_as_free_ties_nothing(cli):
    save_onnx("(float[any, 3, any, any] x) => (float[any, 3, any, any] y) { y = Relu(x) }")
    assert guessed(cli) == [[1, 3, 224, 224]]


def test_axes_of_one_name_may_have_to_differ(cli):
    save_onnx(
        "(float[n, d, d] x) => (float[n, 2, 2] y) { h = MatMul(x, u) y = MatMul(v, h) }",
        u=normal(128, 2),
        v=normal(2, 5),
    )
    assert guessed(cli) == [[1, 5, 128]]


def test_an_export_is_tried_at_the_shape_that_shapes_guesses(cli):
    save_onnx("(float[n, 1, length] x) => (float[n, 4, frames] y) { y = Conv(x, kernel) }", kernel=normal(4, 1, 400))
    (shape,) = guessed(cli)
    run_onnx("m.onnx", normal(*shape))
    code, _, err = cli("export", "m.onnx", "--onnx", "-o", "out.onnx")
    assert code == 0
    assert f"guessed the input {shape}" in err


def test_a_graph_that_cannot_be_followed_is_tried_at_the_usual_sizes(cli):
    save_onnx("(float[n, t] x) => (float[n, t] y) { found = NonZero(x) y = Cast<to=1>(found) }")
    code, _, err = cli("export", "m.onnx", "--onnx", "-o", "out.onnx")
    assert code == 0
    assert "guessed the input [1, 16]" in err
