"""The files that `copy` writes, judged by torch and safetensors."""

import gzip
import json
import tracemalloc
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from nnconvert._errors import OutputError, UnreadableError, UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import to_array
from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError
from nnconvert._ops.diff import diff
from tests.support import torch7_files
from tests.support.cases import Case
from tests.support.copying import assert_equal, saved
from tests.support.torch_files import records_of, write_zip

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder


def net():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5))
    model(torch.randn(4, 2, 4, 4))
    return model.eval()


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
    data = Path(path).read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert all(data.count(member.CRC.to_bytes(4, "little")) >= 2 for member in archive.infolist())


def test_a_whole_model_still_runs():
    source, sample = net(), torch.randn(2, 2, 4, 4)
    copy(saved(source.state_dict(), "src.pth"), saved(net(), "dst.pth"), "out.pth")
    assert torch.equal(torch.load("out.pth", weights_only=False)(sample), source(sample))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_big_endian_zip(method):
    source = {"a.weight": torch.randn(3, 4), "b.weight": torch.randn(5)}
    saved({"a.weight": torch.zeros(4, 3).t(), "b.weight": torch.zeros(5)}, "dst.pth")
    records = {name: b"big" if name.endswith("byteorder") else data for name, data in records_of("dst.pth").items()}
    write_zip("dst.pth", records, method)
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
    copy("src.pth", old, "one.safetensors")
    assert_equal(load_file("one.safetensors"), source)
    assert_equal({name: load_file(f"new/{file}")[name] for name, file in files.items()}, source)
    left_behind = [path.name for path in old.iterdir() if not Path("new", path.name).exists()]
    assert left_behind == ["tf_model.h5"]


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


def test_copy_and_diff_hold_no_tensor_in_memory():
    for name, dtype in (("src.pth", torch.float32), ("dst.pth", torch.bfloat16)):
        saved({"w": torch.rand(1 << 23).to(dtype)}, name)
    tracemalloc.start()
    try:
        copy("src.pth", "dst.pth", "out.pth")
        (result,) = diff("src.pth", "out.pth").tensors
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result.status == "cast"
    assert peak < 12 << 20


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
