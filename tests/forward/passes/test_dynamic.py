import numpy as np
import pytest

import nnconvert
from tests.support.onnx_files import assert_same, changed, normal, operators, run_onnx, save_convnet, save_onnx

# Each is a graph for a batch of n, on an input of [n, 4, 6], and its constants.
BAKED = {
    "flatten": ("y = Reshape(x, a)", lambda n: {"a": [n, -1]}),
    "heads": (
        """t = Transpose<perm = [1, 0, 2]>(x) rows = Reshape(t, a) m = MatMul(rows, w) h = Reshape(m, b)
        s = Softmax<axis = 0>(h) back = Reshape(s, c) u = Transpose<perm = [1, 0, 2]>(back) y = Flatten(u)""",
        lambda n: {"a": [4 * n, 6], "b": [4, 2 * n, 3], "c": [4, n, 6], "w": normal(6, 6)},
    ),
    "class token": (
        "c = Concat<axis = 1>(token, x) y = Flatten(c)",
        lambda n: {"token": normal(1, 1, 6).repeat(n, 0)},
    ),
    "resize": ("r = Resize(x, , , sizes) y = Flatten(r)", lambda n: {"sizes": [n, 4, 12]}),
    "expand": ("m = ReduceMax(x, one) e = Expand(m, a) y = Flatten(e)", lambda n: {"one": [1], "a": [n, 3, 6]}),
    "first state": (
        "t = Transpose<perm = [1, 0, 2]>(x) all, h = GRU<hidden_size = 2>(t, w, r, , , first) y = Reshape(h, a)",
        lambda n: {"w": normal(1, 6, 6), "r": normal(1, 6, 2), "first": np.ones((1, n, 2)), "a": [n, 2]},
    ),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", BAKED)
def test_a_baked_batch_is_freed(kind, batch):
    nodes, constants = BAKED[kind]
    save_onnx(f"(float[{batch}, 4, 6] x) => (float[{batch}, k] y) {{ {nodes} }}", **constants(batch))
    result = changed(dynamic="batch")
    assert (result.inputs[0].shape, result.outputs[0].shape[0]) == (["batch", 4, 6], "batch")
    assert result.proof.level == "original"
    x = normal(3 * batch, 4, 6)
    wanted = np.concatenate([run_onnx("m.onnx", part)[0] for part in np.split(x, 3)])
    np.testing.assert_allclose(run_onnx("out.onnx", x)[0], wanted, atol=1e-6)


@pytest.mark.parametrize("nodes", ["m = ReduceMean(x, zero) y = Add(x, m)", "y = Slice(x, zero, one, zero)"])
def test_a_model_that_would_mix_or_lose_samples_is_refused(nodes):
    save_onnx(f"(float[1, 4] x) => (float[1, 4] y) {{ {nodes} }}", zero=[0], one=[1])
    with pytest.raises(nnconvert.UnsupportedError, match="sample by sample"):
        changed(dynamic="batch", verify=False)
    result = changed(dynamic="auto")
    assert result.inputs[0].shape == [1, 4]
    assert "cannot be freed" in result.notes[0]


@pytest.mark.parametrize("dynamic", ["auto", "0,2,3"])
def test_height_and_width_are_freed_where_the_graph_allows(dynamic):
    save_convnet(batch=1)
    result = changed(dynamic=dynamic)
    assert (result.inputs[0].shape, result.outputs[0].shape) == (["batch", 3, "height", "width"], ["batch", 10])
    assert run_onnx("out.onnx", normal(5, 3, 9, 4))[0].shape == (5, 10)


def test_a_reshape_that_would_swallow_another_size_is_refused():
    save_onnx("(float[1, 2, 8, 8] x) => (float[1, 4, 4, 8] y) { y = Reshape(x, a) }", a=[1, -1, 4, 8])
    with pytest.raises(nnconvert.UnsupportedError, match=r"\(Reshape\) holds the old size"):
        changed(dynamic="2,3")


@pytest.mark.parametrize("batch", ["n", 1])
def test_none_fixes_the_typed_sizes(batch):
    save_convnet(batch)
    result = changed(dynamic="none", input_shapes=[(5, 3, 8, 8)], simplify=True)
    assert (result.inputs[0].shape, result.outputs[0].shape) == ([5, 3, 8, 8], [5, 10])
    assert "Shape" not in operators()


def test_a_file_keeps_its_axes_unless_the_flag_is_typed():
    save_convnet(batch=1)
    assert changed(simplify=True).inputs[0].shape == [1, 3, 8, 8]
    assert_same(normal(1, 3, 8, 8))


def test_an_empty_batch_is_not_freed():
    save_onnx("(float[0, 4] x) => (float[0, 4] y) { y = Relu(x) }")
    with pytest.raises(nnconvert.UnsupportedError, match="cannot be freed from 0"):
        changed(dynamic="batch")
