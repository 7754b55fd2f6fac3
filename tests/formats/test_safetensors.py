import json

import pytest
import torch
from safetensors.torch import save_file

from nnconvert._errors import UnreadableError
from nnconvert._formats.open import open_checkpoint
from tests.support.mutations import assert_survives_mutations

STATE = {"a.weight": torch.arange(6.0).reshape(2, 3), "b.weight": torch.ones(4).half(), "steps": torch.tensor(7)}


def assert_holds_state(path):
    tensors = open_checkpoint(path).tensors
    assert {name: bytes(t.read()) for name, t in tensors.items()} == {n: t.numpy().tobytes() for n, t in STATE.items()}


def write_shards(folder):
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(STATE, 1)}
    for name, shard in weight_map.items():
        save_file({name: STATE[name]}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def test_a_header_that_starts_like_a_pickle(tmp_path):
    path = tmp_path / "model.bin"
    for padding in range(640):
        save_file(STATE, path, {"padding": "x" * padding})
        if path.read_bytes()[:2] == b"\x80\x02":
            break
    assert path.read_bytes()[:2] == b"\x80\x02"
    assert_holds_state(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:40], "cut off"),
        (lambda data: data[:-3], "cut off"),
        (lambda data: data + b"more", "follow its last tensor"),
        (lambda data: data.replace(b"[2,3]", b"[2,4]"), "does not match its shape"),
        (lambda data: data.replace(b"[8,32]", b"[4,28]"), "overlaps"),
        (lambda data: data.replace(b'"b.weight"', b'"a.weight"'), "duplicate"),
        (lambda data: (1 << 40).to_bytes(8, "little") + data[8:], "limit"),
    ],
)
def test_damage_is_named(tmp_path, change, words):
    path = tmp_path / "model.safetensors"
    save_file(STATE, path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UnreadableError, match=words):
        open_checkpoint(path)


def test_mutations(tmp_path):
    index = write_shards(tmp_path / "model")
    assert_survives_mutations(index.parent, tmp_path)
    assert_survives_mutations(index.with_name("model-00001-of-00003.safetensors"), tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_open_by_folder_and_by_index(tmp_path, encoding):
    index = write_shards(tmp_path)
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert_holds_state(index)
    assert_holds_state(tmp_path)


def test_a_hugging_face_cache_is_followed_to_its_blobs(tmp_path):
    snapshot = write_shards(tmp_path / "snapshots" / "abc").parent
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_holds_state(snapshot)
    assert_holds_state(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "{folder}/outside", "C:outside", "link"])
def test_a_shard_cannot_lie_outside_the_folder(tmp_path, name):
    index = write_shards(tmp_path / "model")
    save_file(STATE, tmp_path / "outside")
    index.with_name("link").symlink_to(tmp_path / "outside")
    index.write_text(json.dumps({"weight_map": {"steps": name.format(folder=tmp_path)}}))
    with pytest.raises(UnreadableError, match="outside the model's folder"):
        open_checkpoint(index)


@pytest.mark.parametrize(
    ("lost", "words"),
    [("model-00002-of-00003.safetensors", "1 of 3 shards missing: model-00002"), ("*.json", "index is missing")],
)
def test_a_lost_file_is_named(tmp_path, lost, words):
    write_shards(tmp_path)
    next(tmp_path.glob(lost)).unlink()
    with pytest.raises(UnreadableError, match=words):
        open_checkpoint(tmp_path)
