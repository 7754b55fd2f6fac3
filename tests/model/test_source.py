import gzip
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnconvert
from nnconvert._model.source import CHUNK_BYTES, Source


def rewrite_the_end(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\2\2\2\2")


def saved_long_ago(path, tensors):
    save_file(tensors, path)
    os.utime(path, (1e9, 1e9))
    return path


def test_a_file_rewritten_inside_its_last_tensor_gives_no_output(tmp_path):
    path = saved_long_ago(tmp_path / "in.safetensors", {"w": np.ones(3 * CHUNK_BYTES, "uint8")})
    with pytest.raises(nnconvert.UnreadableError, match="changed while it was being read"):
        nnconvert.export(path, tmp_path / "out.npz", progress=lambda done, _: done and rewrite_the_end(path))
    assert list(tmp_path.iterdir()) == [path]


def test_a_decompressor_that_holds_the_file_open_sees_the_change_too(tmp_path):
    path = tmp_path / "in.gz"
    path.write_bytes(gzip.compress(np.random.default_rng(0).bytes(CHUNK_BYTES)))
    os.utime(path, (1e9, 1e9))
    with Source(path).open() as packed, gzip.open(packed) as file:
        file.read(10)
        rewrite_the_end(path)
        with pytest.raises(nnconvert.UnreadableError, match="changed while"):
            file.read()


def test_a_target_rewritten_while_copy_duplicates_it_gives_no_output(tmp_path, monkeypatch):
    source, target = (saved_long_ago(tmp_path / f"{n}.safetensors", {"w": np.ones(4, "float32")}) for n in "ab")
    copyfile = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: (rewrite_the_end(target), copyfile(*paths)))
    with pytest.raises(nnconvert.UnreadableError, match="changed while"):
        nnconvert.copy(source, target, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()
