"""The first format of torch.save: a tar of `storages`, `tensors` and `pickle`."""

import tarfile

from nnconvert import _limits
from nnconvert._errors import damaged, truncated
from nnconvert._formats.pytorch.legacy import Stream, file_stream, load_from_bytes
from nnconvert._formats.pytorch.objects import Objects
from nnconvert._formats.pytorch.tensors import early_tensor, storage_dtype, view
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, MemoryStorage
from nnconvert._model.tensor import Tensor

_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def read_tar(source: Source) -> Contents:
    ranges = find_members(source)
    objects = Objects(source, load_from_bytes)
    with file_stream(objects, source) as stream:
        stream.move_to(*ranges["storages"])
        storages = _read_storages(source, stream)
        stream.move_to(*ranges["tensors"])
        tensors = _read_tensors(stream, storages)
        by_key = storages | tensors
        stream.move_to(*ranges["pickle"])
        root = stream.load(lambda key: objects.modules.with_source(*key) if type(key) is tuple else by_key[int(key)])
    return objects.contents("pytorch-tar", root, "PyTorch 0.1")


def find_members(source: Source) -> dict[str, tuple[int, int]]:
    """Each member's start and length; nothing for any other tar."""
    ranges: dict[str, tuple[int, int]] = {}
    try:
        with source.open() as file, tarfile.open(fileobj=file, mode="r:") as tar:
            while len(ranges) < len(_MEMBERS) and (member := tar.next()):
                if member.name not in _MEMBERS - ranges.keys():
                    return {}
                ranges[member.name] = member.offset_data, member.size
    except (tarfile.TarError, OSError, MemoryError):  # tarfile allocates whatever length a header declares
        pass
    if "sys_info" not in ranges:
        return {}
    if len(ranges) < len(_MEMBERS):
        raise truncated("its tar members")
    for start, length in ranges.values():
        source.require(start, length, "its tar members")
    return ranges


def _read_storages(source: Source, stream: Stream) -> dict[int, Tensor]:
    storages = {}
    for _ in range(stream.load()):
        key, device, kind = stream.load()
        if not isinstance(device, str):
            raise damaged("a storage names no device")
        dtype, count = storage_dtype(kind), stream.integer()
        storage = FileStorage(source, stream.skip(count * dtype.itemsize), count * dtype.itemsize)
        storages[int(key)] = Tensor(dtype, (count,), storage, device=device)
    for key, whole, offset, count in stream.load():
        storages[int(key)] = view(storages[int(whole)], offset, (count,), (1,))
    return storages


def _read_tensors(stream: Stream, storages: dict[int, Tensor]) -> dict[int, Tensor]:
    tensors = {}
    for _ in range(stream.load()):
        key, storage_key, kind = stream.load()
        rank = stream.integer(4)
        _limits.RANK.check(rank)
        stream.skip(4)  # the rank was written as 8 bytes of a 4-byte variable
        size, stride = ([stream.integer() for _ in range(rank)] for _ in range(2))
        offset = stream.integer()
        if storage_key is None:
            dtype = storage_dtype(kind._replace(name=kind.name.replace("Tensor", "Storage")))
            base = Tensor(dtype, (0,), MemoryStorage(b""), device="cpu")
        else:
            base = storages[int(storage_key)]
        tensors[int(key)] = early_tensor(base, offset, size, stride)
    return tensors
