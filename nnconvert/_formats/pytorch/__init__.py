"""Every container that PyTorch has written, and plain pickles."""

import re

from nnconvert._errors import damaged
from nnconvert._formats import safetensors
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

_MAGIC = rb"l\xfc\x9cF\xf9 j\xa8P\x19"
# torch's magic number as a pickle: binary, perhaps in a frame, or as text.
_LEGACY = re.compile(rb"\x80.(\x95.{8})?\x8a\n" + _MAGIC + rb"|L119547037146038801333356L", re.DOTALL)
# The number's length is the byte of a newline, which shows a transfer in text mode.
_LEGACY_AS_TEXT = re.compile(rb"\x80.(\x95.{8})?\x8a\r\n?" + _MAGIC, re.DOTALL)
# Protocols 0 and 1 have no mark, so only their usual openings are known: a dict, a list or a class.
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(+[dl]p[01]\r?\n|\(*[}\]]q[\0\1]|\(*c[\w.]+\r?\n\w+\r?\n[pq]")
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MARK_AT = 257


def matches(source: Source) -> bool:
    if safetensors.matches(source):  # its header's length can spell any of these marks
        return False
    if source.head.startswith(_ZIP_MAGIC):
        from nnconvert._formats.pytorch.containers import is_zipped_archive

        return is_zipped_archive(source)
    if any(start.match(source.head) for start in (_LEGACY, _LEGACY_AS_TEXT, _PICKLE)):
        return True
    if source.head.startswith(b"ustar", _TAR_MARK_AT):
        from nnconvert._formats.pytorch.tar import find_members

        return bool(find_members(source))
    return False


def read(source: Source) -> Contents:
    if source.head.startswith(_ZIP_MAGIC):
        from nnconvert._formats.pytorch.containers import read_zipped

        return read_zipped(source)
    if _LEGACY.match(source.head):
        from nnconvert._formats.pytorch.legacy import read_legacy

        return read_legacy(source)
    if _LEGACY_AS_TEXT.match(source.head):
        raise damaged("its line endings were changed, as by a text-mode transfer or git's autocrlf")
    if _PICKLE.match(source.head):
        from nnconvert._formats.pytorch.containers import read_pickle

        return read_pickle(source)
    from nnconvert._formats.pytorch.tar import read_tar

    return read_tar(source)
