import pickle
import zipfile

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats.open import open_checkpoint
from nnconvert._ops.export import export
from tests.support.torch_files import records_of, write_zip

WEIGHTS = {"a": torch.arange(100_000, dtype=torch.int32), "b": torch.arange(100_000.0)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def pad_member(path, ending, padding):
    records = {name: data + bytes(padding * name.endswith(ending)) for name, data in records_of(path).items()}
    write_zip(path, records, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("save", [save_file, torch.save, lambda weights, path: path.write_bytes(pickle.dumps(weights))])
def test_a_text_mode_transfer_is_named(path, save):
    save(WEIGHTS, path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(UnreadableError, match="line endings"):
        open_checkpoint(path)


def test_a_download_that_stopped_in_reserved_space_is_named(path):
    torch.save(WEIGHTS, path)
    zero_second_half(path)
    with pytest.raises(UnreadableError, match="ends in zero bytes"):
        open_checkpoint(path)
    save_file(WEIGHTS, path)
    assert open_checkpoint(path).contents.notes == []
    zero_second_half(path)
    assert "incomplete download" in open_checkpoint(path).contents.notes[0]


@pytest.mark.parametrize(
    ("text", "words"), [("version https://git-lfs.github.com/spec/v1", "LFS"), ("<html>Not found</html>", "HTML")]
)
def test_a_failed_download_never_passes_for_external_data(path, text, words):
    graph = onnx.helper.make_graph([], "net", [], [], [onnx.numpy_helper.from_array(np.ones(2, "float32"), "w")])
    onnx.save(onnx.helper.make_model(graph), path, save_as_external_data=True, size_threshold=0, location="side")
    path.with_name("side").write_text(text)
    with pytest.raises(UnreadableError, match=f"side: .*{words}"):
        open_checkpoint(path)


def test_a_second_save_to_one_file_gets_a_note(path):
    with path.open("wb") as file:
        for _ in range(2):
            torch.save(WEIGHTS, file, _use_new_zipfile_serialization=False)
    assert f"{path.stat().st_size // 2:,} bytes follow" in open_checkpoint(path).contents.notes[0]


@pytest.mark.parametrize(("ending", "words"), [("data/0", "larger than"), ("data.pkl", "inflated bytes")])
def test_a_member_that_inflates_beyond_its_content_is_refused(path, monkeypatch, ending, words):
    monkeypatch.setattr(_limits, "HEADER_BYTES", _limits.Limit(1 << 16, "bytes"))
    torch.save({"w": torch.ones(2)}, path)
    pad_member(path, ending, 1 << 20)
    with pytest.raises(UnreadableError, match=words):
        open_checkpoint(path)


def test_views_that_together_would_fill_the_disk_are_refused(path):
    torch.save({f"w{n}": torch.ones(1).expand(1 << 30) for n in range(100)}, path)
    with pytest.raises(UnreadableError, match="beyond those that they store"):
        export(path, to="npz")


def test_a_header_of_countless_objects_is_refused(path):
    header = b'{"w": [' + b"[]," * _limits.RECORDS.most + b"[]]}"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(UnreadableError, match="stored objects"):
        open_checkpoint(path)


@pytest.mark.parametrize("arguments", [["x" * 300], ["m.npz", "-o", "x" * 300], ["m.npz", "-o", "x" * 300 + "/m.pth"]])
def test_a_name_that_the_system_rejects(cli, arguments):
    np.savez("m.npz", w=np.ones(1))
    code, _, err = cli("export", "--pth", *arguments)
    assert code == 2
    assert "too long" in " ".join(err.split())
