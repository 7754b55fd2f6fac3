import random

import numpy as np
import pytest

from nnconvert._errors import UnreadableError
from nnconvert._model import gather
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.dtype import BY_NAME, FLOAT32
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, MemoryStorage
from nnconvert._model.tensor import Tensor, find_ties


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_random_views_read_as_numpy_reads_them(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(gather, "CHUNK_BYTES", chunk_bytes)
    rng = random.Random(0)
    data = rng.randbytes(1 << 15)
    (tmp_path / "data").write_bytes(data)
    storage = FileStorage(Source(tmp_path / "data"), 0, len(data))
    for _ in range(400):
        dtype = np.dtype(rng.choice(["uint8", "int16", "int32", "int64", "complex64", "complex128"]))
        big_endian = rng.random() < 0.3
        shape = tuple(rng.randint(0, 5) for _ in range(rng.randint(0, 4)))
        strides = tuple(rng.choice([0, 1, 2, 7, 30, 100]) for _ in shape)
        offset = rng.randint(0, 9)
        stored = dtype.newbyteorder(">" if big_endian else "<")
        view = np.ndarray(shape, stored, data, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])
        tensor = Tensor(BY_NAME[dtype.name], shape, storage, offset, strides, big_endian=big_endian)
        assert tensor.read() == (view.byteswap() if big_endian else view).tobytes()


def test_a_permuted_tensor_can_be_reshaped():
    array = np.arange(24, dtype="float32").reshape(2, 3, 4)
    tensor = from_array(array).permute((2, 0, 1)).reshape((8, 3)).permute((1, 0))
    assert np.array_equal(to_array(tensor), array.transpose(2, 0, 1).reshape(8, 3).T)


@pytest.mark.parametrize(
    ("shape", "offset", "strides", "words"),
    [
        ((5,), 0, None, "past the end"),
        ((2,), 3, None, "past the end"),
        ((2, 2), 0, (3, 1), "past the end"),
        ((2,), 1, (-1,), "impossible"),
        ((2.0,), 0, None, "impossible"),
        ((1 << 40, 1 << 40), 0, (0, 0), "impossible"),
    ],
)
def test_a_view_must_fit_its_storage(shape, offset, strides, words):
    with pytest.raises(UnreadableError, match=words):
        Tensor(FLOAT32, shape, MemoryStorage(bytes(16)), offset, strides)


def test_only_the_same_view_is_a_tie():
    storage = MemoryStorage(bytes(32))
    square = Tensor(FLOAT32, (2, 2), storage)
    tensors = {
        "first": square,
        "same": Tensor(FLOAT32, (2, 2), storage, 0, (2, 1)),
        "transposed": square.permute((1, 0)),
        "later": Tensor(FLOAT32, (2, 2), storage, 4),
        "equal": Tensor(FLOAT32, (2, 2), MemoryStorage(bytes(32))),
    }
    assert find_ties(tensors) == {"same": "first"}


def test_a_file_that_changes_after_opening_is_not_read(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(16))
    tensor = Tensor(FLOAT32, (4,), FileStorage(Source(path), 0, 16))
    path.write_bytes(bytes(range(32)))
    with pytest.raises(UnreadableError, match="changed"):
        tensor.read()
