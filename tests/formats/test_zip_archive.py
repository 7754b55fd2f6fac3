"""The zip reader, against Python's zipfile as the writer."""

import random
import struct
import zipfile
import zlib

import pytest

from nnconvert._errors import UnreadableError
from nnconvert._formats.parsing import deflate
from nnconvert._formats.parsing.zip_archive import read_zip
from nnconvert._model.source import CHUNK_BYTES, Source
from tests.support.torch_files import write_zip

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]
FLAGS, METHOD, CRC, SIZE, OFFSET = 8, 10, 16, 24, 42  # places in a central record


def read_all(path):
    return {name: b"".join(m.storage.chunks(0, m.storage.nbytes)) for name, m in read_zip(Source(path)).items()}


def patched(path, name, place, value):
    data = bytearray(path.read_bytes())
    struct.pack_into("<H" if place < CRC else "<I", data, read_zip(Source(path))[name].central_record + place, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("zip64_from", [40, 1 << 31])
def test_members_read_back(method, zip64_from, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    records = {"b/模型": b"abc" * 1000, "empty": b"", "a": b"PK\x05\x06" * 90}
    path = write_zip(tmp_path / "z", records | {"folder/": b""}, method)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"a comment"
    assert list(read_all(path).items()) == list(records.items())


def test_another_kind_of_file_is_not_claimed(tmp_path):
    (tmp_path / "z").write_bytes(b"text" + write_zip(tmp_path / "z", {"a": b""}).read_bytes())
    assert read_zip(Source(tmp_path / "z")) is None


@pytest.mark.parametrize("method", METHODS)
def test_the_crc_is_checked_unless_it_is_zero(method, tmp_path):
    path = write_zip(tmp_path / "z", {"a": b"0123456789"}, method)
    assert read_all(patched(path, "a", CRC, 0)) == {"a": b"0123456789"}
    storage = read_zip(Source(patched(path, "a", CRC, zlib.crc32(b"other"))))["a"].storage
    for length in (10, 2):
        with pytest.raises(UnreadableError, match="CRC"):
            list(storage.chunks(0, length))


@pytest.mark.parametrize(
    ("method", "place", "value", "problem"),
    [
        (zipfile.ZIP_STORED, FLAGS, 1, "encrypted"),
        (zipfile.ZIP_STORED, METHOD, 12, "bzip2"),
        (zipfile.ZIP_STORED, OFFSET, 0, "overlaps"),
        (zipfile.ZIP_STORED, OFFSET, 1 << 30, "out of place"),
        (zipfile.ZIP_STORED, SIZE, 5, "declares 5 bytes"),
        (zipfile.ZIP_DEFLATED, SIZE, 5, "more than the 5 bytes"),
        (zipfile.ZIP_DEFLATED, SIZE, 200, "less than the 200 bytes"),
        (zipfile.ZIP_DEFLATED, SIZE, 1 << 31, "can inflate to"),
    ],
)
def test_a_false_directory_is_refused(method, place, value, problem, tmp_path):
    path = write_zip(tmp_path / "z", {"a": bytes(100), "b": bytes(100)}, method)
    with pytest.raises(UnreadableError, match=problem):
        read_all(patched(path, "b", place, value))


def test_two_members_of_one_name_are_refused(tmp_path):
    path = write_zip(tmp_path / "z", {"name1": b"a", "name2": b"b"})
    path.write_bytes(path.read_bytes().replace(b"name2", b"name1"))
    with pytest.raises(UnreadableError, match="one name"):
        read_all(path)


def test_views_of_a_deflated_member_inflate_it_about_twice(tmp_path, monkeypatch):
    data = random.Random(0).randbytes(10_007) * 500
    storage = read_zip(Source(write_zip(tmp_path / "z", {"a": data}, zipfile.ZIP_DEFLATED)))["a"].storage
    asked, take = [], deflate._Inflater.take
    monkeypatch.setattr(deflate._Inflater, "take", lambda self, file, n: asked.append(n) or take(self, file, n))
    for start in range(0, len(data), 50_035):
        assert b"".join(storage.chunks(start, 50_035)) == data[start : start + 50_035]
    assert sum(asked) <= 2 * len(data) + CHUNK_BYTES
    assert b"".join(storage.chunks(100, 2_400_000)) == data[100:2_400_100]


def test_the_member_that_lies_past_the_directory_is_the_one_named(tmp_path):
    path = write_zip(tmp_path / "z", {"moved": b"1", "sound": b"2"})
    with pytest.raises(UnreadableError, match="member moved is out of place"):
        read_all(patched(path, "moved", OFFSET, 1 << 30))
