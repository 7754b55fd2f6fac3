"""An HDF5 file as a tree of lazy tensors. h5py lists it in a process of its own, which is kept for the next file."""

import atexit
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UnsupportedError, blaming, damaged, truncated
from nnconvert._formats.parsing.numpy_types import array_dtype
from nnconvert._model.dtype import BFLOAT16
from nnconvert._model.storage import Bytes, FileStorage
from nnconvert._model.tensor import Tensor

_SUPERBLOCK_BYTES = 96
_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[bytes]"] = {}  # by the process that started it, since a fork needs its own


@dataclass(eq=False)
class Group:
    attributes: dict[str, Any] = field(default_factory=dict)  # Keras's, each a text or a list of texts
    groups: dict[str, "Group"] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def copy(self) -> "Group":
        return Group(self.attributes, {name: group.copy() for name, group in self.groups.items()}, self.tensors)

    def all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those in and below this group, by their paths."""
        yield from self.tensors.items()
        for name, group in self.groups.items():
            yield from ((f"{name}/{path}", tensor) for path, tensor in group.all_tensors())


def read_hdf5(file: FileStorage, notes: list[str]) -> Group:
    """`file` is a whole file, or a member of a zip."""
    with _lock:
        try:
            kind, answer = _ask_worker(file)
        except BaseException:
            _stop_worker()
            raise
    if kind == "refused":
        raise UnreadableError(f"{answer}. Keras writes no such HDF5 file, so it was not read.")
    if kind == "unclear":
        raise UnreadableError(f"nnconvert cannot make sense of its HDF5 structure ({answer[:120]}).")
    if kind == "damaged" and ("truncated file" in answer or file.nbytes < _SUPERBLOCK_BYTES):
        raise truncated("its HDF5 data")
    if kind == "damaged":
        raise damaged(f"its HDF5 structure cannot be followed ({answer[:120]})")
    return _group(answer, "", file, notes)


def _ask_worker(file: FileStorage) -> list[Any]:
    worker = _worker()
    assert worker.stdin and worker.stdout
    reply = b"%d\n" % file.nbytes
    while True:
        with suppress(BrokenPipeError):
            worker.stdin.write(reply)
            worker.stdin.flush()
        line = worker.stdout.readline(_limits.HEADER_BYTES.most + 1)
        _limits.HEADER_BYTES.check(len(line))
        if not line.endswith(b"\n"):
            raise damaged("its HDF5 structure makes the HDF5 library hang or crash")
        message: list[Any] = json.loads(line)
        if message[0] != "read":
            return message
        reply = file.source.read(file.start + message[1], message[2])


def _worker() -> "subprocess.Popen[bytes]":
    worker = _workers.get(os.getpid())
    if worker and worker.poll() is None:
        return worker
    _stop_worker()
    command = [sys.executable, "-P", str(Path(__file__).with_name("hdf5_worker.py"))]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": _library_folder()}
    worker = _workers[os.getpid()] = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    )
    import_module("numpy")  # which turning a kernel needs, and which costs no time while the worker starts
    if not worker.stdout or not worker.stdout.readline():
        raise UnsupportedError("h5py, which reads Keras's files, does not start. Try: python -c 'import h5py'")
    return worker


def _library_folder() -> str:
    """Where this process would find h5py, before the folders that the worker inherits."""
    spec = find_spec("h5py")
    if not spec or not spec.origin:
        raise UnsupportedError("Keras's files are read with h5py, which is missing. Run: pip install h5py")
    return os.pathsep.join(filter(None, [str(Path(spec.origin).parents[1]), os.environ.get("PYTHONPATH")]))


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(OSError), worker:
            worker.kill()


def _group(found: dict[str, Any], path: str, file: FileStorage, notes: list[str]) -> Group:
    groups = {name: _group(inner, f"{path}/{name}", file, notes) for name, inner in found["groups"].items()}
    group = Group(found["attributes"], groups)
    for name, dataset in found["datasets"].items():
        if tensor := _tensor(dataset, f"{path}/{name}", file):
            group.tensors[name] = tensor
        else:
            notes.append(f"{path}/{name} is left out, as it holds no numbers.")
    return group


def _tensor(dataset: dict[str, Any], path: str, file: FileStorage) -> Tensor | None:
    dtype = BFLOAT16 if dataset["dtype"] == "bfloat16" else array_dtype(dataset["dtype"])
    if dtype is None or dataset["shape"] is None:
        return None
    shape, offset = tuple(dataset["shape"]), dataset["offset"]
    nbytes = math.prod(shape) * dtype.itemsize
    if offset is None:
        _limits.EXPANDED_BYTES.check(nbytes - dataset["stored_bytes"])
        return Tensor.computed(dtype, shape, partial(_decoded, file, path))
    if nbytes != dataset["stored_bytes"] or offset + nbytes > file.nbytes:
        raise damaged(f"the values of {path} do not fit their place in the file")
    if file.crc is None:
        stored = FileStorage(file.source, file.start + offset, nbytes)
        return Tensor(dtype, shape, stored, big_endian=dataset["dtype"].startswith(">"))
    return Tensor(dtype, shape, _Part(file, offset, nbytes), big_endian=dataset["dtype"].startswith(">"))


@dataclass(eq=False)
class _Part:
    """A range of a zip member, read through the member so that its CRC is checked."""

    whole: FileStorage
    start: int
    nbytes: int

    def chunks(self, start: int, length: int) -> Iterator[Bytes]:
        return self.whole.chunks(self.start + start, length)


def _decoded(file: FileStorage, path: str) -> Iterator[Bytes]:
    """The values of a chunked or compressed dataset, which other tools than Keras write."""
    import h5py

    from nnconvert._model.arrays import array_bytes

    with blaming(file.source.shown_as), file.source.open() as stream:
        if file.start:
            raise UnsupportedError(f"{path} is stored in chunks. Unzip the file, and name its model.weights.h5.")
        try:
            with h5py.File(stream, "r") as top:
                values = top[path][...]
        except (OSError, KeyError) as error:
            raise damaged(f"the values of {path} cannot be decoded ({error})") from None
    yield array_bytes(values.astype(values.dtype.newbyteorder("<"), copy=False))
