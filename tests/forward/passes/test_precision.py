import json

import numpy as np
import onnx
import pytest
from PIL import Image

import nnconvert
from nnconvert._forward.passes import editor
from tests.support.onnx_files import assert_same, changed, normal, operators, run_onnx, save_convnet, save_onnx


def stored_dtypes():
    return {
        tensor.name: onnx.numpy_helper.to_array(tensor).dtype.name for tensor in onnx.load("out.onnx").graph.initializer
    }


def test_simplify_folds_a_norm_and_says_so(cli):
    save_convnet()
    done = cli("export", "m.onnx", "-o", "out.onnx", "--simplify")
    assert "simplify: 6 to 5 nodes" in done.out
    assert done.out.splitlines()[-1] == "matches the original"
    assert "BatchNormalization" not in operators()
    assert_same(normal(2, 3, 8, 8))


@pytest.mark.parametrize("keeps", [False, True])
def test_float16(keeps):
    save_convnet()
    result, dtype = changed(dtype="f16", keep_io_types=keeps), "float32" if keeps else "float16"
    assert {value.dtype for value in result.inputs + result.outputs} == {dtype}
    assert "float32" not in stored_dtypes().values()
    x = normal(2, 3, 8, 8)
    np.testing.assert_allclose(run_onnx("out.onnx", x.astype(dtype))[0], run_onnx("m.onnx", x)[0], atol=0.1)
    back = nnconvert.export("out.onnx", "back.onnx", dtype="f32")
    assert back.inputs[0].dtype == back.outputs[0].dtype == "float32"


def test_float16_keeps_what_would_overflow_or_vanish():
    nodes = "big = MatMul(x, up) small = Div(big, down) e = Add(small, tiny) y = MatMul(e, w)"
    weights = {"up": 3e4 * np.tanh(normal(8, 8)), "down": 1e5, "tiny": 1e-12, "w": normal(8, 8)}
    save_onnx(f"(float[n, 8] x) => (float[n, 8] y) {{ {nodes} }}", **weights)
    result = changed(dtype="f16", keep_io_types=True)
    assert stored_dtypes() == {"up": "float32", "down": "float32", "tiny": "float32", "w": "float16"}
    assert "kept 3 nodes in float32" in result.notes[0]
    assert_same(normal(2, 8), tolerance=1e-2)


def test_float16_leaves_an_operator_of_onnxruntimes_own_in_float32():
    nodes = "n = SimplifiedLayerNormalization(x, scale) y = MatMul(n, w)"
    save_onnx(f"(float[n, 8] x) => (float[n, 8] y) {{ {nodes} }}", scale=normal(8), w=normal(8, 8))
    nnconvert.export("m.onnx", "out.onnx", dtype="f16", keep_io_types=True)
    assert stored_dtypes() == {"scale": "float32", "w": "float16"}


def test_samples_that_calibrate_nothing_get_a_note():
    save_onnx("(int64[n, 3] x) => (float[n, 3, 8] y) { y = Gather(w, x) }", w=normal(5, 8))
    result = changed(dtype="int8", calibrate=[np.arange(6).reshape(2, 3) % 5])
    assert "the activations stay floats" in " ".join(result.notes)


def test_float16_leaves_sizes_and_branches_in_float32():
    nodes = """s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, half) i = Cast<to = 7>(h) r = Relu(x) c = Less(half, two)
        b = If<then_branch = a () => (float[] p) { p = Neg(r) }, else_branch = b () => (float[] q) { q = Abs(r) }>(c)
        zero = Constant<value_ints = [0]>() y = Slice(b, zero, i)"""
    save_onnx(f"(float[n] x) => (float[m] y) {{ {nodes} }}", half=0.5, two=2.0)
    changed(dtype="f16", keep_io_types=True)
    assert_same(normal(8198), tolerance=1e-3)


def test_int8_weights():
    save_onnx("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64) * np.geomspace(1, 1e-4, 64))
    result = changed(dtype="int8")
    assert result.bytes < 0.3 * result.changes.bytes_before
    assert (result.proof.level, "matches" in result.proof.wording) == ("original", False)
    found, wanted = (run_onnx(path, normal(50, 64))[0] for path in ("out.onnx", "m.onnx"))
    errors = np.linalg.norm(found - wanted, axis=0) / np.linalg.norm(wanted, axis=0)
    assert errors.max() < 0.02  # even in the smallest column
    assert errors.mean() / 3 < result.changes.rms_error < errors.mean() * 3


@pytest.mark.parametrize("opset", [[], ["--opset", 11]])
def test_int8_with_samples_reports_the_top_class(cli, opset):
    save_convnet()
    x = normal(40, 3, 8, 8) + 3 * normal(40, 3, 1, 1)
    np.save("x.npy", x)
    done = cli("export", "m.onnx", "-o", "out.onnx", "--dtype", "int8", "--calibrate", "x.npy", *opset, "--json")
    onnx.checker.check_model("out.onnx", full_check=True)
    assert "QuantizeLinear" in operators()
    found, wanted = (run_onnx(path, x)[0].argmax(1) for path in ("out.onnx", "m.onnx"))
    changes = json.loads(done.out)["changes"]
    assert (changes["top_agreement"], changes["samples"]) == ((found == wanted).mean(), 40)


def test_a_useless_int8_model_is_a_finding(cli, tmp_path):
    w = normal(8, 4)
    w[0] = 1e4  # leaves no steps for the other rows, and meets only zeros
    save_onnx("(float[n, 8] x) => (float[n, 4] y) { m = Mul(x, mask) y = MatMul(m, w) }", w=w, mask=[0.0] + [1.0] * 7)
    done = cli("export", "m.onnx", "-o", "out.onnx", "--dtype", "int8")
    assert (done.code, "int8 spoils this model" in done.err) == (1, True)
    assert not (tmp_path / "out.onnx").exists()


def test_nothing_to_quantize():
    save_onnx("(float[n] x) => (float[n] y) { y = Relu(x) }")
    with pytest.raises(nnconvert.UnsupportedError, match="to quantize"):
        changed(dtype="int8")


def test_a_model_past_protobufs_limit_is_changed_or_refused_by_name(monkeypatch, tmp_path):
    from nnconvert._formats.write import onnx as writer

    save_onnx("(float[1, 128] x) => (float[1, 128] y) { m = MatMul(x, w) y = Gelu(m) }", w=normal(128, 128))
    for module in (writer, editor):
        monkeypatch.setattr(module, "INLINE_LIMIT", 10_000)
    for flags in ({"opset": 11}, {"dtype": "f16", "keep_io_types": True}, {"dtype": "int8"}, {"dynamic": "batch"}):
        assert [file.name for file in changed(**flags).files] == ["out.onnx", "out.onnx.data"]
        assert_same(normal(1, 128), tolerance=0.03)
    with pytest.raises(nnconvert.UnsupportedError, match="--simplify takes models below 2 GiB"):
        changed(simplify=True)
    with pytest.raises(nnconvert.UnsupportedError, match="--calibrate takes models below 2 GiB"):
        changed(dtype="int8", calibrate=normal(4, 128))


def test_a_model_that_draws_random_numbers_is_not_said_to_match():
    save_onnx("(float[n] x) => (float[n] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    result = changed(opset=13)
    assert (result.proof.level, result.changes.error) == ("shapes", None)
    assert "random numbers" in result.notes[-1]


def test_a_second_quantization_says_that_it_saved_nothing():
    save_onnx("(float[n, 400] x) => (float[n, 400] y) { y = MatMul(x, w) }", w=normal(400, 400))
    assert changed(dtype="int8").notes == []
    assert "saves next to nothing" in nnconvert.export("out.onnx", "again.onnx", dtype="int8").notes[0]


def test_simplify_goes_on_where_onnxslim_fails(monkeypatch):
    monkeypatch.setattr("onnxslim.slim", lambda model: [][0])
    save_convnet()
    changed(simplify=True)
    assert "BatchNormalization" not in operators()
    assert_same(normal(2, 3, 8, 8))


def test_images_calibrate_as_their_arrays_do(cli, tmp_path):
    save_convnet()
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype="uint8")
    (tmp_path / "photos").mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"photos/{number}.png")
    flags = ["--dtype", "int8", "--calibrate", "photos", "--mean", 0.5, "--std", 0.25]
    assert cli("export", "m.onnx", "-o", "photos.onnx", *flags).err.count("images prepared") == 1
    x = ((pixels / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).astype("f")
    changed(dtype="int8", calibrate=x)
    np.testing.assert_allclose(run_onnx("photos.onnx", x)[0], run_onnx("out.onnx", x)[0], atol=1e-4)
    assert "do not enter the model" in cli("export", "m.onnx", "-o", "other.onnx", "--mean", 0.5).err


def test_int8_passes_over_another_domains_operator_of_a_standard_name():
    save_onnx("(float[1, 4] x) => (float[1, 4] y) { a = MatMul(x, w) y = local.Conv(a) }", w=normal(4, 4))
    changed(dtype="int8", verify=False)
    assert operators() == ["Cast", "Mul", "MatMul", "Conv"]
