"""Darknet's two files: a cfg, with the layers, and their weights, which have neither names nor shapes."""

import re
from struct import Struct

from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

VERSION = Struct("<3I")
_LAST_REVISION = 255
_SEARCHED_BYTES = 1 << 16


def matches(source: Source) -> bool:
    return is_weights(source) or is_cfg(source)


def read(source: Source, weights: Source | None = None, graph: Source | None = None) -> Contents:
    from nnconvert._formats.darknet.pair import read_pair

    return read_pair(source, not is_weights(source), weights, graph)


def is_weights(source: Source) -> bool:
    """Its only mark is its version, three int32. Darknet writes 0.1.x or 0.2.x, and other programs also 0.0.0."""
    if len(source.head) < VERSION.size:
        return False
    major, minor, revision = VERSION.unpack_from(source.head)
    is_named = source.name.lower().endswith(".weights") and any(source.head)  # any file of zeros starts with 0.0.0
    return major == 0 and (minor in (1, 2) or (minor == 0 and is_named)) and revision <= _LAST_REVISION


def is_cfg(source: Source) -> bool:
    if b"\0" in source.head:
        return False
    return bool(re.search(rb"(?im)^(\xef\xbb\xbf)?[ \t]*+\[ *+net(work)? *+\]", source.start(_SEARCHED_BYTES)))
