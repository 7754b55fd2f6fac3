"""BigDL's two formats: a protobuf (`saveModule`), with or without a weight file, and a Java stream (`save`)."""

import re

from nnconvert._errors import UnreadableError, UsageError
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

WEIGHT_FILE_MAGIC = (3721).to_bytes(4, "big")
_JAVA_MAGIC = b"\xac\xed\x00\x05"
# The protobuf has no magic number. It starts with a name, a child, a tensor or a class, and soon names a class.
_FIRST_TAGS = b"\x0a\x12\x1a\x22\x3a"
_CLASS_FIELD = re.compile(rb"\x3a.com\.intel\.analytics\.", re.DOTALL)
_SEARCHED_BYTES = 1 << 16


def matches(source: Source) -> bool:
    if source.head.startswith((WEIGHT_FILE_MAGIC, _JAVA_MAGIC)):
        return True
    return source.head[:1] in _FIRST_TAGS and bool(_CLASS_FIELD.search(source.start(_SEARCHED_BYTES)))


def read(source: Source, weights: Source | None = None) -> Contents:
    if source.head.startswith(WEIGHT_FILE_MAGIC):
        raise UnreadableError(
            "this is a BigDL weight file, which holds no names or shapes. "
            "Name its model file instead, and this one with --weights."
        )
    if source.head.startswith(_JAVA_MAGIC):
        if weights is not None:
            raise UsageError("a BigDL Java stream holds its own weights. Leave out --weights.")
        from nnconvert._formats.bigdl.java import read_java

        return read_java(source)
    from nnconvert._formats.bigdl.protobuf import read_protobuf

    return read_protobuf(source, weights)
