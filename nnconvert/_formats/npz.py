"""numpy's .npz archives and lone .npy files."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from nnconvert._errors import UnreadableError, damaged, truncated
from nnconvert._formats.parsing.numpy_types import array_dtype, array_tensor
from nnconvert._formats.parsing.zip_archive import Member, read_zip
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, Storage
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

_MAGIC = b"\x93NUMPY"
_PICKLED_ARRAY = re.compile(_MAGIC + rb".{4,6}\{'descr': '\|O[^\n]*\n", re.DOTALL)  # numpy.save of a dict or a list
_USUAL_HEADER_BYTES = 256
_LONGEST_HEADER = 10_000  # numpy's own limit


def matches(source: Source) -> bool:
    members = _members(source)
    return source.head.startswith(_MAGIC) or (bool(members) and all(name.endswith(".npy") for name in members))


def _members(source: Source) -> dict[str, Member]:
    return {name: member for name, member in (read_zip(source) or {}).items() if "__MACOSX/" not in name}


def read(source: Source) -> Contents:
    if pickled := _PICKLED_ARRAY.match(source.head):
        from nnconvert._formats.pytorch.containers import read_pickle

        return read_pickle(source, pickled.end())
    if source.head.startswith(_MAGIC):
        storage = FileStorage(source, 0, source.size)
        arrays = {"arr_0": _array("the array", storage, source.start)}
    else:
        arrays = {name.removesuffix(".npy"): _array(name, m.storage, m.head) for name, m in _members(source).items()}
    contents = Contents("npz", {name: array for name, array in arrays.items() if array}, [source.path], "NumPy")
    left = [name for name, array in arrays.items() if not array]
    contents.read_risks = partial(_risks, source, left)
    if left:
        contents.notes.append(f"left out, as they hold text, records or pickled objects: {listing(left)}.")
    return contents


def _risks(source: Source, left_out: list[str]) -> Iterator[Risk]:
    """With allow_pickle, numpy unpickles each array of objects."""
    if left_out:
        from nnconvert._formats.parsing.pickle_scan import scan, scan_members

        members = _members(source)
        if members:
            yield from scan_members({f"{name}.npy": members[f"{name}.npy"].storage for name in left_out})
        else:
            yield from scan(FileStorage(source, 0, source.size))


def _array(name: str, storage: Storage, head: Callable[[int], bytes]) -> Tensor | None:
    """The array as a tensor; None if it does not hold numbers."""
    data = head(_USUAL_HEADER_BYTES)
    if not data.startswith(_MAGIC):
        raise damaged(f"{name} does not start as a .npy file does")
    start = 10 if data[6:7] == b"\x01" else 12
    end = start + int.from_bytes(data[8:start], "little")
    if end > storage.nbytes:
        raise truncated(f"the header of {name}")
    if end > _LONGEST_HEADER:
        raise UnreadableError(f"{name} has a header of {end:,} bytes, more than numpy itself accepts.")
    header = _parse_header((data if end <= len(data) else head(end))[start:end])
    dtype = array_dtype(header["descr"])
    if dtype is None:
        return None
    if end % dtype.itemsize:
        raise damaged(f"the data of {name} is not aligned")
    shape = tuple(header["shape"])
    if end + Tensor(dtype, shape, None).nbytes > storage.nbytes:
        raise truncated(f"the data of {name}, which is shorter than its header declares")
    is_fortran, big_endian = bool(header["fortran_order"]), header["descr"].startswith(">")
    return array_tensor(
        dtype, shape, storage, offset=end // dtype.itemsize, is_fortran=is_fortran, big_endian=big_endian
    )


@lru_cache(maxsize=256)  # a model's arrays have few shapes
def _parse_header(text: bytes) -> Any:
    import ast
    import warnings

    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.decode("latin-1")))  # Python 2 wrote 3L
    except (SyntaxError, MemoryError):  # the parser's way to say "too deeply nested"
        raise damaged("an array's header cannot be parsed") from None
