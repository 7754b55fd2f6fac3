"""Darknet's two files: a cfg, with the layers, and their weights, which have neither names nor shapes."""

import re

from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

_SEARCHED_BYTES = 1 << 16


def matches(source: Source) -> bool:
    return is_weights(source) or is_cfg(source)


def read(source: Source, weights: Source | None = None, graph: Source | None = None) -> Contents:
    from nnconvert._formats.darknet.pair import read_pair

    return read_pair(source, not is_weights(source), weights, graph)


def is_weights(source: Source) -> bool:
    """Its only mark is its version, three int32 that are 0.1.x or 0.2.x."""
    return source.head[:8] in (b"\0\0\0\0\1\0\0\0", b"\0\0\0\0\2\0\0\0") and source.head[9:12] == b"\0\0\0"


def is_cfg(source: Source) -> bool:
    if b"\0" in source.head:
        return False
    return bool(re.search(rb"(?im)^(\xef\xbb\xbf)?[ \t]*+\[ *+net(work)? *+\]", source.start(_SEARCHED_BYTES)))
