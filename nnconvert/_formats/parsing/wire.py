"""Protobuf's wire format, read without a schema. Long fields stay byte ranges, so weights are never loaded."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from nnconvert import _limits
from nnconvert._errors import damaged, truncated
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.source import Source
from nnconvert._model.storage import ComputedStorage, FileStorage, Storage

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED_64: 8, _FIXED_32: 4}
_KINDS = frozenset({_VARINT, _DELIMITED, *_FIXED_BYTES})
_LONGEST_HEADER = 20  # a tag and a value or length
_SCAN_BYTES = 1024
# Building a message takes about as long as reading this many fields.
_MESSAGE_COST = 6


class Span(NamedTuple):
    start: int
    length: int


def varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(encoded) + bytes([number])


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string, a packed list or a nested message."""
    return varint(number << 3 | _DELIMITED) + varint(length)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The signed value and where it ends. Raises IndexError if `data` ends first."""
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value = 0
    for index in range(10):
        byte = data[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return (value + (1 << 63)) % (1 << 64) - (1 << 63), at + index + 1
    raise damaged("a number is longer than protobuf allows")


def fields(cursor: Cursor, span: Span) -> Iterator[tuple[int, int | Span]]:
    """Each field's number, with an int for a varint and a Span for all else.

    A Span is checked only once the next field is asked for, so that a cut-off file can still be recognised.
    """
    position, end = span.start, span.start + span.length
    data, base = b"", position
    while position < end:
        if position + _LONGEST_HEADER > base + len(data) < end:
            cursor.position = base = position
            data = cursor.take(min(_SCAN_BYTES, end - position))
        try:
            tag, at = _read_varint(data, position - base)
            kind = tag & 7
            value, at = (_FIXED_BYTES[kind], at) if kind in _FIXED_BYTES else _read_varint(data, at)
        except IndexError:
            break
        if tag < 8 or kind not in _KINDS or (value < 0 and kind != _VARINT):
            raise damaged(f"byte {position:,} starts no protobuf field")
        position = base + at
        if kind == _VARINT:
            yield tag >> 3, value
        else:
            yield tag >> 3, Span(position, value)
            position += value
    if position != end:
        raise truncated(cursor.what) if span.start == 0 else damaged("a field is longer than the message that holds it")


class Wire:
    """One file's messages, counted together against the limit."""

    def __init__(self, source: Source, what: str) -> None:
        self.source, self.cursor = source, Cursor(source, what=what)
        self.budget = Budget(source.size)

    def root(self) -> "Message":
        return Message(self, [Span(0, self.source.size)])

    @property
    def fields_left(self) -> int:
        return _limits.RECORDS.most - self.budget.spent

    def read(self, span: Span) -> bytes:
        _limits.HEADER_BYTES.check(span.length)
        self.cursor.position = span.start
        return self.cursor.take(span.length)


class Message:
    """One level of a message. As in protobuf, an absent field is zero or empty, and lists may be packed or not."""

    __slots__ = ("_values", "wire")

    def __init__(self, wire: Wire, parts: list[Span]) -> None:
        self.wire = wire
        self._values: dict[int, list[int | Span]] = {}
        for part in parts:
            found = list(islice(fields(wire.cursor, part), wire.fields_left + 1))
            wire.budget.spend(_MESSAGE_COST + len(found))
            for number, value in found:
                self._values.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._values

    def __iter__(self) -> Iterator[int]:
        """The numbers of the fields that it holds."""
        return iter(self._values)

    def spans(self, number: int) -> list[Span]:
        values = self._values.get(number, ())
        spans = [value for value in values if isinstance(value, Span)]
        if len(spans) != len(values):
            raise damaged(f"field {number} holds a number where its format has bytes")
        return spans

    def integers(self, number: int) -> list[int]:
        found = []
        for value in self._values.get(number, ()):
            if isinstance(value, int):
                found.append(value)
                continue
            self.wire.budget.spend(value.length)
            data, at = self.wire.read(value), 0
            while at < len(data):
                item, at = _read_varint(data, at)
                found.append(item)
        return found

    def integer(self, number: int) -> int:
        return self.integers(number)[-1] if number in self._values else 0

    def floats(self, number: int, code: str) -> list[float]:
        """A short list of `struct`'s 'f' or 'd'. For a long one see `storage`."""
        self.wire.budget.spend(sum(span.length for span in self.spans(number)))
        data = b"".join(map(self.wire.read, self.spans(number)))
        return [value for (value,) in struct.iter_unpack(f"<{code}", data)]

    def texts(self, number: int) -> list[str]:
        return [self.wire.read(span).decode(errors="replace") for span in self.spans(number)]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if number in self._values else ""

    def messages(self, number: int) -> Iterator["Message"]:
        return (Message(self.wire, [span]) for span in self.spans(number))

    def message(self, number: int) -> "Message":
        """A field that occurs again adds to the same message."""
        return Message(self.wire, self.spans(number))

    def storage(self, number: int) -> Storage:
        """A list of floats or doubles. One packed run, which is what writers make, is a plain range of the file."""
        source, spans = self.wire.source, self.spans(number)
        if len(spans) == 1:
            return FileStorage(source, *spans[0])

        def joined() -> Iterator[bytearray]:
            cursor, data = Cursor(source), bytearray()
            for span in spans:
                cursor.position = span.start
                data += cursor.take(span.length)
            yield data

        return ComputedStorage(sum(span.length for span in spans), joined)

    def integer_storage(self, number: int, count: int, itemsize: int) -> Storage:
        """A list of `count` varints, decoded when it is read, each cut to its low `itemsize` bytes."""
        source, values = self.wire.source, self._values.get(number, [])
        if count > sum(1 if isinstance(value, int) else value.length for value in values):
            raise damaged("a tensor holds fewer values than its shape needs")

        def decoded() -> Iterator[bytes]:
            from nnconvert._formats.parsing.varints import decode

            return decode(source, values, count, itemsize)

        return ComputedStorage(count * itemsize, decoded)
