"""Caffe's two files: a caffemodel, with the weights and the net that they were saved from, and a prototxt."""

import re

from nnconvert._errors import UnreadableError
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

_SEARCHED_BYTES = 1 << 16
# A caffemodel has no magic number. It starts with a name, a V1 layer, an input, a state or a layer.
_FIRST_TAGS = b"\x0a\x12\x1a\x32\xa2"
_BEFORE_THE_LAYERS = (1, 3, 4, 5, 6, 7, 8)
_MOST_FIELDS_SEEN = 200
_V1_LAYERS, _V1_TYPE, _LAYERS = 2, 5, 100


def matches(source: Source) -> bool:
    return is_prototxt(source) or is_caffemodel(source)


def read(source: Source, weights: Source | None = None, graph: Source | None = None) -> Contents:
    from nnconvert._formats.caffe.pair import read_pair

    return read_pair(source, is_prototxt(source), weights, graph)


def is_prototxt(source: Source) -> bool:
    """Whether it is the text of a net. A solver's is not."""
    if b"\0" in source.head or b"\x12" in source.head:
        return False
    start = source.start(_SEARCHED_BYTES)
    return bool(re.search(rb"\blayers?[\s:]*+[{<]", start) and re.search(rb"\b(top|bottom)\s*+:", start))


def is_caffemodel(source: Source) -> bool:
    if not source.size or source.head[:1] not in _FIRST_TAGS:
        return False
    try:
        return _starts_with_a_layer(source)
    except UnreadableError:
        return False


def _starts_with_a_layer(source: Source) -> bool:
    from itertools import islice

    from nnconvert._formats.parsing.cursor import Cursor
    from nnconvert._formats.parsing.wire import Span, fields

    cursor = Cursor(source)
    for number, value in islice(fields(cursor, Span(0, source.size)), _MOST_FIELDS_SEEN):
        if number == _V1_LAYERS and isinstance(value, Span):
            inner = islice(fields(cursor, value), _MOST_FIELDS_SEEN)
            is_named = source.name.lower().endswith(".caffemodel")  # the layers from before V1 have no type here
            return is_named or any(field == _V1_TYPE and isinstance(kind, int) for field, kind in inner)
        if number not in _BEFORE_THE_LAYERS:
            return number == _LAYERS and isinstance(value, Span) and value.length > 0
    return False
