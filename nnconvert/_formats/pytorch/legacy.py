"""Pickles and raw data that lie in a row. torch.save wrote so until 1.5: five pickles, then each storage."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nnconvert._errors import UnreadableError, damaged, truncated
from nnconvert._formats.parsing.pickle_log import LOAD_FROM_BYTES
from nnconvert._formats.parsing.unpickle import Builder, Unpickler
from nnconvert._formats.pytorch.numpy_values import as_storage
from nnconvert._formats.pytorch.objects import Objects
from nnconvert._formats.pytorch.tensors import storage_dtype, view
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, MemoryStorage
from nnconvert._model.tensor import Tensor


class Stream:
    def __init__(self, builder: Builder, data: bytes | mmap.mmap) -> None:
        self.data, self.position, self.end = data, 0, len(data)
        self._unpickler = Unpickler(data, builder)

    def move_to(self, start: int, length: int) -> None:
        self.position, self.end = start, min(start + length, len(self.data))

    def load(self, persistent: Callable[[Any], Any] | None = None) -> Any:
        value, self.position = self._unpickler.load(self.position, persistent)
        return value

    def skip(self, length: int) -> int:
        """Passes over `length` bytes and returns where they start."""
        if length < 0 or self.position + length > self.end:
            raise truncated("a tensor's data")
        self.position += length
        return self.position - length

    def integer(self, width: int = 8) -> int:
        start = self.skip(width)
        return int.from_bytes(self.data[start : start + width], "little")


@contextmanager
def file_stream(builder: Builder, source: Source) -> Iterator[Stream]:
    """A pickle does not say how long it is, and a map reads only the pages that are touched."""
    with source.mapped() as data:
        yield Stream(builder, data)


_MAGIC = 0x1950A86A20F9469CFC6C
# The first of these that a file refers to tells its era.
_ERAS = (
    (("torch._utils", "_rebuild_tensor"), "PyTorch 0.3 or earlier"),
    (("torch.nn.backends.thnn", "_get_thnn_function_backend"), "PyTorch 0.4 to 1.3"),
    (("torch._utils", "_rebuild_tensor_v2"), "PyTorch 0.4 or later"),
)
# How much of a remote file is tried for its pickles, before it is downloaded.
_LIKELY_PICKLE_BYTES = (1 << 17, 1 << 20, 1 << 23)


def read_legacy(source: Source) -> Contents:
    for length in _LIKELY_PICKLE_BYTES if source.is_remote else ():
        with _start_mapped(source, length) as data, suppress(UnreadableError):
            contents = _read(source, data, has_lengths=False)
            if not contents.notes:  # the storages fill the file exactly, which stands in for their stored lengths
                return contents
    with source.mapped() as data:
        return _read(source, data, has_lengths=True)


@contextmanager
def _start_mapped(source: Source, length: int) -> Iterator[mmap.mmap]:
    """A buffer of the file's size that has zeros after its first bytes. No pickle gets past a zero opcode."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(source.start(length))
        file.truncate(source.size)
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def _read(source: Source, data: mmap.mmap, *, has_lengths: bool) -> Contents:
    objects = Objects(source, load_from_bytes)
    stream = Stream(objects, data)
    root = _Loader(objects, stream, has_lengths).load()
    writer = next((era for reference, era in _ERAS if reference in objects.log.names), "PyTorch")
    contents = objects.contents("pytorch-legacy", root, writer)
    note_unread(contents, objects, stream)
    return contents


def note_unread(contents: Contents, objects: Objects, stream: Stream) -> None:
    """Several values can be saved to one open file, and be loaded one after another."""
    if left := stream.end - stream.position:
        contents.notes.append(f"{left:,} bytes follow the first saved value, and were not read")
        objects.unread[FileStorage(objects.source, stream.position, left)] = "what follows its first value"


def load_from_bytes(objects: Objects, blob: bytes | FileStorage) -> Any:
    """Outside torch.save, a storage pickles itself as a whole legacy file."""
    call = objects.calls.pop(LOAD_FROM_BYTES)  # such files do not nest
    objects.budget.spend_bytes(as_storage(blob).nbytes)
    if isinstance(blob, FileStorage):
        with file_stream(objects, objects.source) as stream:
            stream.move_to(blob.start, blob.nbytes)
            storage = _Loader(objects, stream).load()
    else:
        storage = _Loader(objects, Stream(objects, blob)).load()
    objects.calls[LOAD_FROM_BYTES] = call
    return storage


class _Loader:
    """Where a storage lies is known only after the pickles, so each is placed afterwards."""

    def __init__(self, objects: Objects, stream: Stream, has_lengths: bool = True) -> None:
        self.objects, self.stream, self.has_lengths = objects, stream, has_lengths
        self.unplaced: dict[str, Tensor] = {}

    def load(self) -> Any:
        if self.stream.load() != _MAGIC:
            raise damaged("it lacks torch's magic number")
        self.stream.load()  # the format's version
        self.stream.load()  # the writer's byte order, which torch never applied to the data
        root = self.stream.load(self._resolve)
        for key in self.stream.load():
            self._place(self.unplaced.pop(_key(key), None))
        if self.unplaced:
            raise damaged("the data of a storage is missing")
        return root

    def _resolve(self, identity: tuple[Any, ...]) -> Any:
        if identity[0] == "module":
            return self.objects.modules.with_source(*identity[1:])
        _, kind, key, device, count, part = identity
        if _key(key) not in self.unplaced:
            dtype = storage_dtype(kind)
            if type(count) is not int or not isinstance(device, str):
                raise TypeError("a storage has a length and a device")
            self.objects.budget.count_storage()
            self.unplaced[key] = Tensor(dtype, (count,), self._storage(count * dtype.itemsize), device=device)
        whole = self.unplaced[key]
        return whole if part is None else view(whole, part[1], (part[2],), (1,))

    def _storage(self, nbytes: int) -> FileStorage | MemoryStorage:
        if isinstance(self.stream.data, bytes):
            return MemoryStorage(memoryview(self.stream.data)[:nbytes])
        return FileStorage(self.objects.source, 0, nbytes)

    def _place(self, whole: Tensor | None) -> None:
        if whole is None:
            raise damaged("it lists a storage that no tensor describes")
        if self.stream.integer() != whole.numel and self.has_lengths:
            raise damaged("a storage's length differs from the one that its tensors declare")
        storage = whole.storage
        assert isinstance(storage, FileStorage | MemoryStorage)
        start = self.stream.skip(storage.nbytes)
        if isinstance(storage, FileStorage):
            storage.start = start
        else:
            storage.data = memoryview(self.stream.data)[start : start + storage.nbytes]


def _key(key: object) -> str:
    """Hashing anything else could take for ever."""
    if not isinstance(key, str):
        raise damaged("a storage's key is not text")
    return key
