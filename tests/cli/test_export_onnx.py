"""The direct route, and its proof."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nnconvert
from nnconvert._formats.open import open_checkpoint
from nnconvert._formats.write import onnx as write_onnx
from nnconvert._forward.forward import OnnxRequest
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve
from nnconvert._forward.runnable import runnable_onnx
from nnconvert._frontends.pytorch import classes
from nnconvert._model.dtype import INT64
from nnconvert._model.inputs import parse_inputs
from nnconvert._runtime.call import flatten
from nnconvert._runtime.session import Session
from tests.generators.onnx_layers import PAGE, current_page
from tests.support.cases import Case
from tests.support.random_models import random_model

LENET = Case("torch7/lenet-tanh-logsoftmax")


def small():
    torch.manual_seed(0)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 3)]
    return nn.Sequential(nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.ReLU(inplace=True), *head).eval()


@pytest.fixture
def export(cli, tmp_path):
    def call(model, *arguments):
        torch.save(model, tmp_path / "model.pth")
        return cli("export", "model.pth", "--onnx", "--force", *arguments)

    return call


@pytest.fixture
def lowering(monkeypatch):
    """Makes a class's lowering wrong: `change(b, result)` is applied after it."""

    def spoil(name, change):
        right = classes.LAYERS[classes.NN + name]
        monkeypatch.setitem(classes.LAYERS, classes.NN + name, lambda layer, x: change(layer.b, right(layer, x)))

    return spoil


def left(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_file_is_right_at_another_size_and_the_last_line_says_what_was_proved(export, tmp_path):
    done = export(small())
    assert (done.code, done.out.splitlines()[-1]) == (0, "matches PyTorch")
    assert "guess" in done.err
    x = torch.randn(5, 3, 9, 7)
    np.testing.assert_allclose(Session(tmp_path / "model.onnx").run([x.numpy()])[0], small()(x).detach(), atol=1e-6)


def test_json_gives_the_ports_and_the_proof(export):
    report = json.loads(export(small(), "--input-shape", "1x3x8x8", "--json").out)
    assert report["outputs"] == [{"name": "output0", "dtype": "float32", "shape": ["batch", 3]}]
    assert report["proof"]["input_shapes"] == [[[1, 3, 8, 8]], [[2, 3, 8, 8]], [[1, 3, 5, 7]]]
    assert report["proof"]["layers_compared"] == 6


def test_verification_leaves_the_bytes_as_they_were_written(export, tmp_path):
    export(small(), "--input-shape", "1,3,8,8")
    verified = (tmp_path / "model.onnx").read_bytes()
    assert export(small(), "--input-shape", "1,3,8,8", "--no-verify").out.splitlines()[-1] == "not verified"
    assert (tmp_path / "model.onnx").read_bytes() == verified
    assert tmp_path.name.encode() not in verified


def test_an_unverified_export_imports_nothing_heavy(tmp_path):
    torch.save(small(), tmp_path / "model.pth")
    script = (
        "import sys, nnconvert; nnconvert.export('model.pth', 'model.onnx', verify=False);"
        "print({'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "set()"


def test_onnxruntime_loads_a_float16_pre_norm_transformer(tmp_path):
    layers = [nn.TransformerEncoderLayer(16, 2, 3, norm_first=True) for _ in range(2)]
    torch.save(nn.Sequential(*layers), tmp_path / "model.pth")
    nnconvert.export(tmp_path / "model.pth", to="onnx", dtype="f16", input_shapes=[(3, 2, 16)], verify=False)
    script = "import onnxruntime; onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider'])"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0  # it crashed


def test_a_wrong_layer_is_named_although_the_output_hides_it(export, lowering, tmp_path):
    torch.manual_seed(0)
    deep = [layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.Sigmoid())]
    lowering("activation.Tanh", lambda b, y: b.emit("Mul", y, b.scalar(1.0002)))
    done = export(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), nn.Tanh()), *deep))
    assert done.code == 1
    assert "layer 1.1 (Tanh) is off by" in done.err
    assert left(tmp_path) == ["model.pth"]


def test_a_fault_that_shows_only_in_a_larger_batch_is_found(export, lowering):
    lowering("activation.Tanh", lambda b, y: b.emit("CumSum", y, b.scalar(0, INT64)))
    done = export(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "--input-shape", "1,4")
    assert done.code == 1
    assert "layer 1 (Tanh)" in done.err
    assert "for the input [2, 4]" in done.err


def test_a_wrong_layer_is_found_at_a_tiny_scale(export, lowering):
    first = nn.Linear(4, 4, bias=False)
    first.weight.data *= 1e-12
    lowering("conv.Conv1d", lambda b, y: b.emit("Neg", y))
    done = export(nn.Sequential(first, nn.Conv1d(2, 2, 1, bias=False)), "--input-shape", "1,2,4")
    assert "layer 1 (Conv1d)" in done.err


def test_nan_from_the_export_is_a_mismatch(export, lowering):
    lowering("activation.Tanh", lambda b, y: b.emit("Mul", y, b.scalar(float("nan"))))
    done = export(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert done.code == 1
    assert "layer 1 (Tanh) gives NaN" in done.err


def test_nan_on_both_sides_proves_nothing(export):
    model = small()
    model[5].weight.data[0, 0] = float("nan")
    done = export(model, "--input-shape", "1,3,8,8")
    assert done.out.splitlines()[-1] == "runs with the predicted shapes; numbers not compared"
    assert "NaN from layer 5 on" in done.err


def test_rounding_that_grows_with_depth_is_no_alarm(export):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(64, 64), nn.Tanh())))
    for layer in model[::2]:
        layer.weight.data *= 6
    done = export(model)
    assert done.out.splitlines()[-1] == "matches PyTorch"
    assert "magnifies rounding" in done.err


def test_the_rounding_of_sampling_positions_is_no_alarm_and_hides_no_fault(export, lowering):
    model = nn.Sequential(nn.UpsamplingBilinear2d(scale_factor=2))
    assert export(model, "--input-shape", "1,1,600,600").out.splitlines()[-1] == "matches PyTorch"
    lowering("upsampling.UpsamplingBilinear2d", lambda b, y: b.emit("Mul", y, b.scalar(1.001)))
    assert "layer 0 (UpsamplingBilinear2d) is off by" in export(model, "--input-shape", "1,1,600,600").err


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_random_models_raise_no_false_alarm(export, dtype):
    for seed in range(20):
        model, x = random_model(seed, 8)
        done = export(model, "--dtype", dtype, "--input-shape", ",".join(map(str, x.shape)))
        assert done.code == 0, (seed, done.err)
        first, second = (flatten(model(given))[0] for given in (x.clone(), x.flatten().roll(1).view_as(x)))
        if not torch.allclose(first, second, atol=1e-2):  # a constant proves nothing
            assert done.out.splitlines()[-1] == "matches PyTorch", (seed, done.err)


def test_float16_keeps_the_layer_that_would_overflow(export, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
    for layer in model[:2]:
        layer.weight.data *= 3000
    done = export(model, "--dtype", "f16")
    assert done.out.splitlines()[-1] == "matches PyTorch"
    assert "kept 2 nodes in float32 (Gemm, Tanh)" in done.err


def test_without_a_witness_only_shapes_are_claimed_until_a_reference_is_given(cli):
    shape = ",".join(map(str, LENET.arrays("input")[0].shape))
    done = cli("export", LENET.file, "-o", "a.onnx", "--input-shape", shape)
    assert done.out.splitlines()[-1] == "runs with the predicted shapes; numbers not compared"
    done = cli("export", LENET.file, "-o", "b.onnx", "--reference", LENET.folder / "io.npz")
    assert done.out.splitlines()[-1] == "matches your reference"


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda x, y: {"input0": x, "output0": y * 1.01}, 1, "differs from your reference: output0"),
        (lambda x, y: {"input0": x, "output0": y[:, 1:]}, 1, "has the shape"),
        (lambda x, y: {"input0": x, "output0": y * np.nan}, 2, "hold NaN"),
        (lambda x, y: {"input0": x, "output0": y, "output1": y}, 2, "has 1 output"),
        (lambda x, y: {"x": x, "y": y}, 2, "this has x, y"),
    ],
)
def test_a_reference_that_does_not_fit(cli, tmp_path, change, code, message):
    np.savez(tmp_path / "io.npz", **change(*LENET.arrays("input"), *LENET.arrays("output")))
    done = cli("export", LENET.file, "-o", "a.onnx", "--reference", "io.npz")
    assert (done.code, left(tmp_path)) == (code, ["io.npz"])
    assert message in done.err


@pytest.mark.parametrize(
    "arguments", ["--opset 10", "--dtype bf16", "--args {}", "--input-shape -1,3,8,8", "--no-verify --reference x.npz"]
)
def test_options_that_cannot_be_met_are_refused(export, tmp_path, arguments):
    done = export(small(), *arguments.split())
    assert (done.code, left(tmp_path)) == (2, ["model.pth"])
    assert arguments.split()[0] in done.err


def test_external_data_is_verified_put_in_place_together_and_repacked(export, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(write_onnx, "INLINE_LIMIT", 1000)
        assert export(small(), "--input-shape", "1,3,8,8").out.splitlines()[-1] == "matches PyTorch"
    assert left(tmp_path) == ["model.onnx", "model.onnx.data", "model.pth"]
    assert cli("export", "model.onnx", "-o", "one.onnx").code == 0
    (tmp_path / "model.onnx.data").unlink()
    x = torch.randn(2, 3, 5, 5)
    np.testing.assert_allclose(Session(tmp_path / "one.onnx").run([x.numpy()])[0], small()(x).detach(), atol=1e-6)


def test_repacking_gathers_a_branchs_external_data_and_drops_stack_traces(cli, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 13]>
        pick (bool flag) => (float[2] y) {
            y = If (flag) <then_branch = a () => (float[2] p) <float[2] w = {1, 2}> { p = Identity (w) },
                           else_branch = b () => (float[2] q) { q = Constant <value = float[2] {3, 4}> () }>
        }""")
    weight = model.graph.node[0].attribute[0].g.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/home/someone/net.py")
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, location="side", size_threshold=0)
    assert cli("export", "in.onnx", "-o", "out.onnx").code == 0
    assert cli("export", "in.onnx", "-o", "new.onnx", "--opset", "20").code == 0
    (tmp_path / "side").unlink()
    assert b"someone" not in (tmp_path / "out.onnx").read_bytes()
    assert Session(tmp_path / "out.onnx").run([np.array(True)])[0].tolist() == [1, 2]


def test_a_runnable_file_exposes_each_layer_and_is_removed(tmp_path):
    model, x = small(), torch.randn(1, 3, 6, 6)
    torch.save(model, tmp_path / "model.pth")
    forward = resolve(open_checkpoint(tmp_path / "model.pth"), ModelCode(), "run {}")
    with runnable_onnx(forward, OnnxRequest(parse_inputs([x.shape])), expose_layers=True) as runnable:
        (found,) = Session(runnable.path).run([x.numpy()], runnable.model.layers["1"])
    np.testing.assert_allclose(found, model[:2](x).detach(), atol=1e-5)
    assert not runnable.path.exists()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_verification_on_a_gpu(export, dtype):
    proof = json.loads(export(small(), "--device", "cuda", "--dtype", dtype, "--json").out)["proof"]
    assert (proof["wording"], proof["device"]) == ("matches PyTorch", "cuda")


def test_the_manual_lists_the_layers_of_today():
    assert PAGE.read_text("utf-8") == current_page(), "run python -m tests.generators.onnx_layers"


def test_many_like_outputs_take_one_line(cli):
    torch.save(nn.Sequential(nn.Linear(3, 2), *(nn.Tanh() for _ in range(24))), "model.pth")
    names = ",".join(f"step.{n}" for n in range(25))
    taken = [f"--take-output={n}" for n in range(25)]
    assert "step.* (25x)" in cli("export", "model.pth", "--onnx", "--no-verify", *taken, "--output-names", names).out
