import random
import struct

import pytest
from onnx import AttributeProto

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats.parsing.wire import Wire, field_header, varint
from nnconvert._model.source import Source


def parsed(tmp_path, data):
    (tmp_path / "message").write_bytes(data)
    return Wire(Source(tmp_path / "message"), "the message").root()


def test_it_reads_what_protobuf_writes(tmp_path):
    rng = random.Random(0)
    integers = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(1000)]
    stored = AttributeProto(name="né", i=-1, ints=integers, floats=[1.5, -2], strings=[b"a" * 5000, b""])
    message = parsed(tmp_path, stored.SerializeToString())
    assert (message.text(1), message.integer(3), message.integers(8)) == ("né", -1, integers)
    assert (message.floats(7, "f"), message.texts(9)) == ([1.5, -2], ["a" * 5000, ""])
    assert (message.integer(20), message.text(13), 13 in message) == (0, "", False)
    assert b"".join(message.storage(7).chunks(0, 8)) == struct.pack("<2f", 1.5, -2)
    assert b"".join(message.integer_storage(8, 1000, 8).chunks(0, 8000)) == struct.pack("<1000q", *integers)


def test_protobuf_reads_what_it_writes():
    packed = b"".join(map(varint, [0, 300, -2]))
    assert AttributeProto.FromString(field_header(8, len(packed)) + packed).ints == [0, 300, -2]


def test_a_message_that_occurs_twice_is_merged(tmp_path):
    inner = parsed(tmp_path, b"\x0a\x02\x08\x01" + b"\x0a\x04\x08\x02\x10\x03").message(1)
    assert (inner.integers(1), inner.integer(2)) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\x0a\x05ab", "cut off"),
        (b"\x08\x80", "cut off"),
        (b"\x0a\x02\x0a\x05" + b"\x10\x01" * 3, "longer than the message"),
        (b"\x08" + b"\xff" * 11, "longer than protobuf allows"),
        (b"\x0b\x00", "no protobuf field"),
        (b"\x0a" + varint(-3), "no protobuf field"),
    ],
)
def test_damage_is_named(tmp_path, data, problem):
    with pytest.raises(UnreadableError, match=problem):
        parsed(tmp_path, data).message(1)


def test_fields_count_against_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "RECORDS", _limits.RECORDS._replace(most=100))
    with pytest.raises(UnreadableError, match="too many stored objects"):
        parsed(tmp_path, b"\x08\x01" * 101)
