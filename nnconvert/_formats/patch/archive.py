"""Keeps a zip sound while its members are overwritten."""

import zipfile
from collections import deque
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from nnconvert._formats.parsing.deflate import DeflatedStorage
from nnconvert._formats.parsing.zip_archive import Member, read_zip_range
from nnconvert._formats.write.zip_member import add_member
from nnconvert._model.source import CHUNK_BYTES, Source

_FLAGS_IN_HEADER, _CRC_IN_HEADER, _CRC_IN_DIRECTORY = 6, 14, 16
_HAS_DESCRIPTOR = 0x8
_DESCRIPTOR_MAGIC = b"PK\x07\x08"


def copy_archive(source: Source, members: dict[str, Member], path: Path) -> dict[int, Member]:
    """Checks every CRC, since mending one would hide old damage. Returns the new members by their old starts."""
    storages = {name: member.storage for name, member in members.items()}
    if any(isinstance(storage, DeflatedStorage) for storage in storages.values()):
        with zipfile.ZipFile(path, "w") as archive:
            for name, storage in storages.items():
                add_member(archive, name, storage.nbytes, storage.chunks(0, storage.nbytes))
        inflated = Source(path)
        members = read_zip_range(inflated, 0, inflated.size)
    else:
        for storage in storages.values():
            deque(storage.chunks(0, storage.nbytes), maxlen=0)
        source.copy_to(path)
    return {storage.start: member for storage, member in zip(storages.values(), members.values(), strict=True)}


def mend_checksums(path: Path, members: list[Member]) -> None:
    with path.open("r+b") as file:
        for member in members:
            if member.storage.crc is not None:  # a file that was saved without CRCs stays so
                checksum = _checksum(file, member.storage.start, member.storage.nbytes)
                for position in (member.central_record + _CRC_IN_DIRECTORY, _local_crc_position(file, member)):
                    file.seek(position)
                    file.write(checksum.to_bytes(4, "little"))


def _checksum(file: BinaryIO, start: int, length: int) -> int:
    file.seek(start)
    checksum = 0
    for done in range(0, length, CHUNK_BYTES):
        checksum = crc32(file.read(min(CHUNK_BYTES, length - done)), checksum)
    return checksum


def _local_crc_position(file: BinaryIO, member: Member) -> int:
    """In the member's header or, as torch writes it, in a descriptor after its data."""
    file.seek(member.local_header + _FLAGS_IN_HEADER)
    if not file.read(1)[0] & _HAS_DESCRIPTOR:
        return member.local_header + _CRC_IN_HEADER
    end = file.seek(member.storage.start + member.storage.nbytes)
    return end + len(_DESCRIPTOR_MAGIC) if file.read(4) == _DESCRIPTOR_MAGIC else end
