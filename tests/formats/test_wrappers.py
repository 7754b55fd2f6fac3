import bz2
import gc
import gzip
import lzma
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from nnconvert import _limits
from nnconvert._errors import NnconvertError, UnreadableError
from nnconvert._formats.open import open_checkpoint
from tests.support.mutations import assert_survives_mutations

WEIGHT = torch.arange(6.0)


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "run" / "model.pth"
    path.parent.mkdir()
    torch.save({"w": WEIGHT}, path)
    return path


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_compressed_model(model, tmp_path, library):
    model.write_bytes(library.compress(model.read_bytes()))
    assert open_checkpoint(model).tensors["w"].read() == WEIGHT.numpy().tobytes()
    assert_survives_mutations(model, tmp_path, rounds=30)
    model.write_bytes(model.read_bytes()[:-20])
    with pytest.raises(UnreadableError, match="cut off"):
        open_checkpoint(model)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_around_one_model(model, tmp_path, kind):
    model.with_name("README.md").write_text("notes")
    model.with_name("._model.pth").write_bytes(b"\0\x05\x16\x07")
    archive = Path(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "run"))
    assert open_checkpoint(archive).tensors["w"].read() == WEIGHT.numpy().tobytes()
    assert_survives_mutations(archive, tmp_path, rounds=30)
    shutil.copy(model, model.with_name("best.pth"))
    with pytest.raises(NnconvertError, match="several models"):
        open_checkpoint(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "run"))


def test_the_unpacked_copy_goes_with_its_tensors(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model.write_bytes(gzip.compress(save({"w": WEIGHT})))
    tensor = open_checkpoint(model).tensors["w"]
    gc.collect()
    assert tensor.read() == WEIGHT.numpy().tobytes()
    del tensor
    torch.save({}, model)
    open_checkpoint(model)  # displaces the zip reader's memory of the last file
    gc.collect()
    assert not list(tmp_path.glob("nnconvert-*"))


def test_bombs_are_refused(model, monkeypatch):
    data = model.read_bytes()
    for _ in range(_limits.WRAPPERS.most + 1):
        data = gzip.compress(data)
    model.write_bytes(data)
    with pytest.raises(UnreadableError, match="inside one another"):
        open_checkpoint(model)
    monkeypatch.setattr(_limits, "UNPACKED_BYTES", _limits.UNPACKED_BYTES._replace(most=1 << 20))
    for start, words in ((b"x", "too many bytes unpacked"), (b"", "nothing but zero bytes")):
        model.write_bytes(gzip.compress(start + bytes(8 << 20)))
        with pytest.raises(UnreadableError, match=words):
            open_checkpoint(model)


def test_a_tar_of_countless_files_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "TAR_MEMBERS", _limits.Limit(1, "files in a tar archive"))
    with pytest.raises(UnreadableError, match="too many files"):
        open_checkpoint(shutil.make_archive(tmp_path / "packed", "tar", tmp_path, "run"))
