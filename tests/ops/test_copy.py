"""What `copy` writes, judged by torch, safetensors, onnxruntime and the frameworks' recorded outputs."""

import gzip
import json
import zipfile
from collections import OrderedDict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from nnconvert._errors import NnconvertError, OutputError, UnreadableError, UnsupportedError
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module
from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError
from nnconvert._ops.open import open_checkpoint
from tests import torch7_files
from tests.cases import Case


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def net():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5))
    model(torch.randn(4, 2, 4, 4))
    return model.eval()


def saved(value, name, **options):
    torch.save(value, name, **options)
    return name


def assert_equal(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint_keeps_all_but_its_weights(is_zip):
    source, target = net(), net().half().to(memory_format=torch.channels_last)
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    state = {"epoch": 7, "state_dict": target.state_dict(prefix="module."), "optimizer": optimizer}
    saved(state, "dst.pth", _use_new_zipfile_serialization=is_zip)
    report = copy(saved(source.state_dict(), "src.pth"), "dst.pth", "out.pth")
    result = torch.load("out.pth")
    assert_equal(result["state_dict"], source.half().state_dict(prefix="module."))
    assert result["epoch"] == 7
    assert_equal(result["optimizer"], optimizer)
    assert any("no longer belonging to the weights: optimizer" in note for note in report.notes)
    if is_zip:
        assert_sound_zip("out.pth")


def assert_sound_zip(path):
    """Streaming readers take the CRC from the descriptor after the data, which `zipfile` never reads."""
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:  # noqa: PTH123
        assert archive.testzip() is None
        data = file.read()
        assert all(data.count(member.CRC.to_bytes(4, "little")) >= 2 for member in archive.infolist())


def test_a_whole_model_still_runs():
    source, sample = net(), torch.randn(2, 2, 4, 4)
    copy(saved(source.state_dict(), "src.pth"), saved(net(), "dst.pth"), "out.pth")
    assert torch.equal(torch.load("out.pth", weights_only=False)(sample), source(sample))


def repacked(path, method, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_big_endian_zip(method):
    source = {"a.weight": torch.randn(3, 4), "b.weight": torch.randn(5)}
    saved({"a.weight": torch.zeros(4, 3).t(), "b.weight": torch.zeros(5)}, "dst.pth")
    repacked("dst.pth", method, lambda name, data: b"big" if name.endswith("byteorder") else data)
    copy(saved(source, "src.pth"), "dst.pth", "out.pth")
    assert_equal(torch.load("out.pth"), source)
    assert_sound_zip("out.pth")


@pytest.mark.parametrize("damaged", ["src.pth", "dst.pth"])
def test_damage_is_not_passed_on_under_a_new_crc(damaged, tmp_path):
    for name in ("src.pth", "dst.pth"):
        saved({"w": torch.full((64,), 65, dtype=torch.uint8)}, name)
    path = tmp_path / damaged
    path.write_bytes(path.read_bytes().replace(b"A" * 64, b"B" + b"A" * 63))
    with pytest.raises(UnreadableError, match=f"{damaged}.*CRC"):
        copy("src.pth", "dst.pth", "out.pth")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dst.pth", "src.pth"]


def test_safetensors_keep_their_metadata_and_overflow_is_reported():
    save_file({"w": torch.zeros(3, dtype=torch.float16)}, "dst.safetensors", {"note": "mine"})
    report = copy(saved({"w": torch.tensor([1, 1e6, -1e6])}, "src.pth"), "dst.safetensors", "out.safetensors")
    assert load_file("out.safetensors")["w"].tolist() == [1, float("inf"), -float("inf")]
    assert safe_open("out.safetensors", "pt").metadata() == {"note": "mine"}
    assert report.overflows == {"w": 2}


def test_integers_are_never_wrapped():
    with pytest.raises(UnsupportedError, match="int8 cannot"):
        copy(saved({"i": torch.tensor([300])}, "a.pth"), saved({"i": torch.tensor([0]).char()}, "b.pth"), "out.pth")


def test_shards_become_a_folder_with_their_config(tmp_path):
    source, old = net().state_dict(), tmp_path / "old"
    old.mkdir()
    files = {name: f"model-0000{1 + name.startswith('4')}-of-00002.safetensors" for name in source}
    for file in set(files.values()):
        save_file({name: torch.zeros_like(source[name]) for name in files if files[name] == file}, old / file)
    (old / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (old / "config.json").write_text("{}")
    (old / "tf_model.h5").write_text("stale")
    copy(saved(source, "src.pth"), old, "new")
    assert_equal({name: load_file(f"new/{file}")[name] for name, file in files.items()}, source)
    assert {path.name for path in old.iterdir()} - {path.name for path in (tmp_path / "new").iterdir()} == {
        "tf_model.h5"
    }


def test_other_formats_and_archives_point_to_the_weight_formats(tmp_path):
    state = {"w": torch.ones(2)}
    np.savez("dst.npz", w=np.zeros(2, np.float16))
    (tmp_path / "dst.pth.gz").write_bytes(gzip.compress((tmp_path / saved(state, "src.pth")).read_bytes()))
    for target in ("dst.npz", "dst.pth.gz"):
        with pytest.raises(UnsupportedError, match="--safetensors or --pth"):
            copy("src.pth", target, f"out-{target}")
    copy("src.pth", "dst.npz", "out.pth", to="pth")
    copy("src.pth", "dst.npz", "out.safetensors")
    assert_equal(torch.load("out.pth"), {"w": torch.ones(2).half()})
    assert_equal(load_file("out.safetensors"), {"w": torch.ones(2).half()})


def test_an_input_is_never_replaced():
    with pytest.raises(OutputError, match="is an input"):
        copy(saved(net(), "src.pth"), saved(net(), "dst.pth"), "dst.pth", force=True)


def tied(view=lambda weight: weight):
    weight = torch.zeros(6, 4)
    return saved({"embed.weight": weight, "head.weight": view(weight)}, "dst.pth")


@pytest.mark.parametrize("view", [lambda w: w, torch.t, lambda w: w[2:4]], ids=["same", "transposed", "slice"])
@pytest.mark.parametrize("to", [None, "pth"])
def test_a_tied_name_is_filled_through_its_twin_and_never_with_other_values(view, to):
    weight = torch.randn(6, 4)
    wanted = {"embed.weight": weight, "head.weight": view(weight).clone()}
    for source in ({"embed.weight": weight}, wanted):
        copy(saved(source, "src.pth"), tied(view), "out.pth", to=to, force=True)
        assert_equal(torch.load("out.pth"), wanted)
    with pytest.raises(CopyRefusedError, match="different values"):
        copy(saved(wanted | {"head.weight": view(weight) + 1}, "src.pth"), tied(view), "other.pth", to=to)


def test_a_kept_tensor_is_not_overwritten_in_part():
    with pytest.raises(CopyRefusedError, match=r"embed\.weight overlaps head\.weight"):
        copy(saved({"head.weight": torch.ones(2, 4)}, "src.pth"), tied(lambda w: w[:2]), "out.pth", partial=True)


def test_interleaved_views_are_no_overlap():
    both = torch.zeros(3, 4)
    source = {"a": torch.randn(3, 2), "b": torch.randn(3, 2)}
    copy(
        saved({"a": source["a"]}, "src.pth"),
        saved({"a": both[:, :2], "b": both[:, 2:]}, "dst.pth"),
        "out.pth",
        partial=True,
    )
    assert_equal(torch.load("out.pth"), {"a": source["a"], "b": torch.zeros(3, 2)})


def test_a_state_dict_saved_twice_changes_twice_and_says_so():
    target = net()
    saved({"state_dict": target.state_dict(), "ema": target.state_dict()}, "dst.pth")
    (note,) = copy(saved(net(), "src.pth"), "dst.pth", "out.pth").notes
    assert "also changed" in note
    assert "ema.0.weight" in note


def test_a_sub_module_is_filled_and_the_rest_stays():
    source, target = net(), nn.Sequential(OrderedDict(body=net(), head=nn.Linear(5, 2)))
    copy(saved(source, "src.pth"), open_checkpoint(saved(target.state_dict(), "dst.pth"), module="body"), "out.pth")
    assert_equal(torch.load("out.pth"), target.state_dict() | source.state_dict(prefix="body."))


def test_gpt2_matrices_are_transposed_square_ones_too():
    sizes = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
    source, wanted = {"wpe.weight": torch.randn(4, 4)}, {}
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


@pytest.mark.parametrize(
    "name", ["lenet-mm-subsampling-double", "flattened-parameters-convnet", "four-byte-longs-convnet"]
)
def test_a_torch7_file_is_restored_byte_for_byte_by_its_own_weights(name, tmp_path):
    original = Case(f"torch7/{name}").file
    noise = {n: torch.from_numpy(to_array(t)) + 1 for n, t in open_checkpoint(original).tensors.items()}
    copy(saved(noise, "noise.pth"), original, "changed.t7")
    assert_equal({n: torch.from_numpy(to_array(t)) for n, t in open_checkpoint("changed.t7").tensors.items()}, noise)
    copy(original, "changed.t7", "restored.t7")
    assert (tmp_path / "restored.t7").read_bytes() == original.read_bytes()


def test_an_old_torch7_norm_gets_its_inverse_deviation(tmp_path):
    fields = {name: np.ones(2) for name in ("running_mean", "running_std")}
    norm = torch7_files.layer("nn.BatchNormalization", eps=0.25, **fields)
    torch7_files.save(tmp_path / "dst.t7", torch7_files.layer("nn.Sequential", norm))
    source = {"0.running_mean": torch.zeros(2), "0.running_var": torch.tensor([3.75, 15.75])}
    copy(saved(source, "src.pth"), "dst.t7", "out.t7")
    assert np.array([0.5, 0.25]).tobytes() in (tmp_path / "out.t7").read_bytes()


def onnx_mlp(storage):
    """Two square layers: a Gemm, and a MatMul whose weight has lost its name, as exporters write them."""
    dtype = np.float16 if storage == "typed integers" else np.float32
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    shapes = {"0.weight": (4, 4), "0.bias": (4,), "onnx::MatMul_7": (4, 4), "1.bias": (4,)}
    arrays = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
    weights = [
        helper.make_tensor(name, kind, a.shape, a) if storage.startswith("typed") else numpy_helper.from_array(a, name)
        for name, a in arrays.items()
    ]
    nodes = [
        helper.make_node("Reshape", ["x", "shape"], ["rows"]),
        helper.make_node("Gemm", ["rows", "0.weight", "0.bias"], ["hidden"], transB=1),
        helper.make_node("MatMul", ["hidden", "onnx::MatMul_7"], ["product"]),
        helper.make_node("Add", ["1.bias", "product"], ["y"]),
    ]
    ports = [[helper.make_tensor_value_info(name, kind, [2, 4])] for name in "xy"]
    graph = helper.make_graph(
        nodes, "mlp", *ports, [*weights, helper.make_tensor("shape", TensorProto.INT64, [2], [-1, 4])]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    external = {"all_tensors_to_one_file": storage == "one data file", "size_threshold": 0}
    onnx.save(model, "dst.onnx", save_as_external_data="data file" in storage, **external)
    return dtype


@pytest.mark.parametrize("storage", ["raw", "typed floats", "typed integers", "one data file", "a data file each"])
def test_an_onnx_model_computes_what_the_source_does(storage, tmp_path):
    source, sample = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    dtype = onnx_mlp(storage)
    before = list(tmp_path.iterdir())
    copy(saved(source, "src.pth"), "dst.onnx", "out.onnx")
    for path in before:
        path.unlink()
    session = onnxruntime.InferenceSession("out.onnx", providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"x": sample.numpy().astype(dtype)})
    np.testing.assert_allclose(result, source(sample).detach(), atol=5e-3)


def test_an_onnx_model_whose_norms_were_folded_away_is_refused():
    onnx_mlp("raw")
    source = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    with pytest.raises(NnconvertError, match="fold norms"):
        copy(saved(source, "src.pth"), "dst.onnx", "out.onnx")
