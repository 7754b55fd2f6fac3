import onnx
import pytest

import nnconvert
from tests.support.onnx_files import assert_same, changed, normal, save_convnet, save_onnx

CONSTANTS = {"one": [1], "pads": [1, 2], "two": [2.0], "parts": [1, 3], "row": normal(6), "four": normal(4), "k": 1}
NODES = [
    "y = Softmax<axis = 1>(x)",
    "y = LogSoftmax(x)",
    "y = ReduceMean(x, one)",
    "y = ReduceSum<noop_with_empty_axes = 1>(x)",
    "u = Unsqueeze(x, one) y = Squeeze(u, one)",
    "a, y = Split<axis = 1>(x, parts)",
    "a, b, y = Split<axis = 1, num_outputs = 3>(z)",
    "s = Shape<start = 1>(x) m = Max(s, parts) c = Clip(m, k) e = CastLike(c, x) t = ReduceSum(e) y = Mul(x, t)",
    "y = LayerNormalization(x, row, row)",
    "y = Gelu(x)",
    'y = Gelu<approximate = "tanh">(x)',
    "h = HardSwish(x) y = Mish(h)",
    "g = GreaterOrEqual(x, row) y = Where(g, x, row)",
    "y = GroupNormalization<num_groups = 2>(x, four, four)",
    'y = Resize<axes = [2], mode = "linear">(x, , two)',
    "y = Pad(x, pads, , one)",
    "y = Trilu<upper = 0>(x)",
    "y = Trilu(x, k)",
    "y = Pow(x, k)",
    "y = Dropout(x)",
    "y = AveragePool<kernel_shape = [2], dilations = [1]>(x)",
    """t = ReduceSum<keepdims = 0>(x) zero = Constant<value_float = 0.0>() c = Greater(t, zero)
    y = If<then_branch = a () => (float[] p) { i = Constant<value_ints = [1]>() p = ReduceMax(x, i) },
           else_branch = b () => (float[] q) { q = ReduceMin(x, one) }>(c)""",
]


def save(nodes):
    text = f"(float[n, 4, 6] x) => (float[a, b, c] y) {{ z = Concat<axis = 1>(x, x) {nodes} }}"
    save_onnx(text, 21, **CONSTANTS)


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (13, 7), (17, 8)])
@pytest.mark.parametrize("nodes", NODES)
def test_an_old_opset_computes_the_same(nodes, opset, ir_version):
    save(nodes)
    assert changed(opset=opset).proof.level == "original"
    written = onnx.load("out.onnx")
    assert ([entry.version for entry in written.opset_import], written.ir_version) == ([opset], ir_version)
    assert_same(normal(3, 4, 6))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('y = Einsum<equation = "abc->acb">(x)', "Einsum. Try --opset 12"),
        ('y = Pad<mode = "wrap">(x, pads, , one)', "Pad with wrap. Try --opset 19"),
        ("y = AveragePool<kernel_shape = [2], dilations = [2]>(x)", "AveragePool with dilations. Try --opset 19"),
    ],
)
def test_what_an_opset_cannot_say_is_refused_by_operator(nodes, message, tmp_path):
    save(nodes)
    with pytest.raises(nnconvert.UnsupportedError, match=message):
        changed(opset=11)
    assert not (tmp_path / "out.onnx").exists()


def test_a_newer_opset():
    save_convnet(opset=11)
    assert changed(opset=18).opset == 18
    assert_same(normal(2, 3, 8, 8))


def test_a_wrong_conversion_is_caught(monkeypatch):
    from nnconvert._forward.passes.older_forms import RULES

    monkeypatch.delitem(RULES, "Softmax")
    save("y = Softmax<axis = 1>(x)")
    with pytest.raises(nnconvert.MismatchError, match="y is off by"):
        changed(opset=11)
