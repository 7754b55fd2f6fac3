"""Moves tensors' bytes into an output file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO

from nnconvert._errors import UnreadableError
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

# Sees every piece on its way to the file, to show progress.
Track = Callable[[Iterable[Bytes]], Iterator[Bytes]]


def named_chunks(name: str, tensor: Tensor) -> Iterator[Bytes]:
    """The tensor's bytes. Storages do not know their tensors' names, so a failed read is given its name here."""
    try:
        yield from tensor.chunks()
    except UnreadableError as error:
        error.args = (f"{name}: {error.args[0]}",)
        raise


def write_tensors(file: IO[bytes], tensors: Mapping[str, Tensor], track: Track) -> None:
    for name, tensor in tensors.items():
        for chunk in track(named_chunks(name, tensor)):
            file.write(chunk)
