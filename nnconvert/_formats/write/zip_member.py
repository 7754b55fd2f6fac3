"""Zip members as .pth and .npz want them: stored, aligned for mapping, and the same bytes on every run."""

import struct
import zipfile
from collections.abc import Iterable

from nnconvert._formats.write.stream import write_chunks
from nnconvert._model.storage import Bytes

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<2sH")
_UNIX = 3


def add_member(archive: zipfile.ZipFile, name: str, size: int, chunks: Iterable[Bytes]) -> None:
    member = zipfile.ZipInfo(name)  # dated 1980
    member.create_system = _UNIX
    is_large = size > zipfile.ZIP64_LIMIT
    header_bytes = _LOCAL_HEADER_BYTES + len(name.encode()) + _PADDING_FIELD.size + is_large * _ZIP64_FIELD_BYTES
    padding = -(archive.start_dir + header_bytes) % _ALIGNMENT
    member.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=is_large) as stream:
        write_chunks(stream, chunks)
