"""Keras's files: an .h5, a .keras zip, weights alone, and the JSON of `to_json()` that belongs beside those."""

import re

from nnconvert._formats.parsing.zip_archive import Member, read_zip
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

CONFIG, WEIGHTS = "config.json", "model.weights.h5"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\{\s*"\w+"\s*:')
_MODEL_CLASS = re.compile(rb'"class_name"\s*:\s*"(Sequential|Functional|Model|InputLayer)"')
_SEARCHED_BYTES = 1 << 16


def matches(source: Source) -> bool:
    return is_hdf5(source) or is_json(source) or bool(zip_members(source))


def read(source: Source, weights: Source | None = None, graph: Source | None = None) -> Contents:
    from nnconvert._formats.keras.pair import read_pair

    return read_pair(source, weights, graph)


def is_hdf5(source: Source) -> bool:
    return source.head.startswith(_HDF5_MAGIC)


def is_json(source: Source) -> bool:
    if not _JSON_START.match(source.head.replace(b"\0", b"")):  # which UTF-16 puts between the letters
        return False
    return bool(_MODEL_CLASS.search(source.start(_SEARCHED_BYTES).replace(b"\0", b"")))


def zip_members(source: Source) -> dict[str, Member]:
    """The files of a .keras zip, also where it was zipped again inside a folder. Nothing for any other file."""
    members = read_zip(source) or {}
    folders = [name.removesuffix(WEIGHTS) for name in members if name.rpartition("/")[2] == WEIGHTS]
    if len(folders) != 1 or folders[0] + CONFIG not in members:
        return {}
    return {name.removeprefix(folders[0]): member for name, member in members.items()}
