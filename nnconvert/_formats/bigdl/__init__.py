"""BigDL's two formats: a protobuf (`saveModule`), with or without a weight file, and a Java stream (`save`)."""

import re
from pathlib import Path

from nnconvert._errors import UnreadableError, UsageError
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

WEIGHT_FILE_MAGIC = (3721).to_bytes(4, "big")
_JAVA_MAGIC = b"\xac\xed\x00\x05"
# The protobuf has no magic number. It starts with a name, a child, a tensor or a class, and soon names a class.
_FIRST_TAGS = b"\x0a\x12\x1a\x22\x3a"
_CLASS_FIELD = re.compile(rb"\x3a.com\.intel\.analytics\.", re.DOTALL)
_SEARCHED_BYTES = 1 << 16


def read(source: Source, weight_file: Path | None = None) -> Contents | None:
    if source.head.startswith(WEIGHT_FILE_MAGIC):
        raise UnreadableError(
            "this is a BigDL weight file, which holds no names or shapes. "
            "Name its model file instead, and this one with --weights."
        )
    if source.head.startswith(_JAVA_MAGIC):
        if weight_file is not None:
            raise UsageError("a BigDL Java stream holds its own weights. Leave out --weights.")
        from nnconvert._formats.bigdl.java import read_java

        return read_java(source)
    if source.head[:1] in _FIRST_TAGS and _CLASS_FIELD.search(source.read(0, min(source.size, _SEARCHED_BYTES))):
        from nnconvert._formats.bigdl.protobuf import read_protobuf

        return read_protobuf(source, weight_file)
    return None
