"""Moves tensors' bytes into an output file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, takewhile
from queue import Queue
from threading import Thread
from typing import IO

from nnconvert._errors import UnreadableError
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

# Sees every piece on its way to the file, to show progress.
Track = Callable[[Iterable[Bytes]], Iterator[Bytes]]
_WORTH_A_THREAD_BYTES = 1 << 18
_MOST_WAITING_CHUNKS = 4


def named_chunks(name: str, tensor: Tensor) -> Iterator[Bytes]:
    """The tensor's bytes. Storages do not know their tensors' names, so a failed read is given its name here."""
    try:
        yield from tensor.chunks()
    except UnreadableError as error:
        error.args = (f"{name}: {error.args[0]}",)
        raise


def write_tensors(file: IO[bytes], tensors: Mapping[str, Tensor], track: Track) -> None:
    write_chunks(file, track(chunk for name, tensor in tensors.items() for chunk in named_chunks(name, tensor)))


def write_chunks(file: IO[bytes], chunks: Iterable[Bytes]) -> None:
    """From the first large chunk on, a second thread writes while this one reads, checks and casts the next."""
    remaining = iter(chunks)
    for chunk in remaining:
        if len(chunk) < _WORTH_A_THREAD_BYTES:
            file.write(chunk)
        else:
            _write_behind(file, chain([chunk], remaining))


def _write_behind(file: IO[bytes], chunks: Iterable[Bytes]) -> None:
    waiting: Queue[Bytes | None] = Queue(_MOST_WAITING_CHUNKS)
    failures: list[Exception] = []

    def write() -> None:
        while (chunk := waiting.get()) is not None:  # even after a failure, so that the reader never blocks
            try:
                file.write(chunk)
            except Exception as error:
                failures.append(error)

    writer = Thread(target=write, daemon=True)
    writer.start()
    try:
        for chunk in takewhile(lambda _: not failures, chunks):
            waiting.put(chunk)
    finally:
        waiting.put(None)
        writer.join()
    if failures:
        raise failures[0]
