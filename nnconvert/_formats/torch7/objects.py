"""Parses Lua objects into dicts, Records and Tensors, on a stack of its own: an nngraph nests thousands deep."""

import re
import struct
from collections.abc import Generator
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, damaged, truncated
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.torch7.streams import BinaryStream, Stream, TextStream
from nnconvert._model.dtype import BY_TORCH_STORAGE, INT64, DType
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.source import Source
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Tensor

_NIL, _NUMBER, _STRING, _TABLE, _INSTANCE, _BOOLEAN, _UNINDEXED_FUNCTION, _OLD_FUNCTION, _FUNCTION = range(9)
_TENSOR_CLASS = re.compile(r"torch\.(Cuda)?(Byte|Char|Short|Int|Long|Half|Float|Double|(?<=Cuda))(Tensor|Storage)")
# These classes write one more object before their fields, from the given version on.
_HEADED_SINCE = {"nn.DataParallelTable": 2, "nn.GPU": 0}
# Against the limit, a table or an instance counts for as many plain values as take the same time to read.
_COST_OF_A_BODY = 6
_TRAILING_BYTES = 4  # a serialised string's terminator, or an editor's empty line

# Fills an object: it yields for each object inside, is sent that object, and returns its own.
Body = Generator[None, Any, Any]


@dataclass
class Parsed:
    """Every table is a dict. All tables and Records are listed too, so that later passes need no walk."""

    long_bytes: int
    root: Any = None
    tables: list[dict[Any, Any]] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)


def parse_text(source: Source) -> Parsed:
    return _Parser(TextStream(source)).parse()


def parse_binary(source: Source) -> Parsed:
    """Nothing marks the size of a long, so both are tried. If both fail, the one that got further knows why."""
    failures = []
    for long_bytes in (8, 4):
        parser = _Parser(BinaryStream(source, long_bytes))
        try:
            return parser.parse()
        except UnreadableError as error:
            if parser.is_size_of_long_settled:
                raise
            failures.append((parser.stream.cursor.position, error))
    raise max(failures, key=lambda failure: failure[0])[1]


class _Parser:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._parsed = Parsed(stream.long_bytes)
        self._known: dict[int, Any] = {}
        self._storages: dict[int, Tensor] = {}  # each as a view of the whole
        self._budget = Budget(stream.cursor.source.size)
        self._latest_class = ""

    @property
    def is_size_of_long_settled(self) -> bool:
        """The wrong size derails at the first storage; and past the limit, the size no longer matters."""
        return len(self._storages) > 1 or self._budget.spent > _limits.RECORDS.most

    def parse(self) -> Parsed:
        unfinished: list[Body] = []
        value = self._next()
        while unfinished or type(value) is GeneratorType:
            if type(value) is GeneratorType:
                unfinished.append(value)
                _limits.NESTING.check(len(unfinished))
                value = None
            try:
                unfinished[-1].send(value)
            except StopIteration as finished:
                unfinished.pop()
                value = finished.value
            else:
                value = self._next()
        self._check_end()
        self._parsed.root = value
        return self._parsed

    def _check_end(self) -> None:
        left = self.stream.cursor.remaining
        if left > _TRAILING_BYTES or self.stream.cursor.take(left).strip(b"\0\r\n "):
            raise damaged(f"{left:,} bytes follow the end of its Torch7 object")

    def _next(self) -> Any:
        """The next object, or the Body that will make it."""
        tag = self.stream.integer()
        if tag == _STRING:
            return self._string()
        if tag == _NUMBER:
            number = self.stream.number()
            return int(number) if number.is_integer() and abs(number) <= 1 << 53 else number
        if tag == _BOOLEAN:
            return self.stream.integer() == 1
        if tag == _NIL:
            return None
        if tag == _UNINDEXED_FUNCTION:
            self._budget.spend(_COST_OF_A_BODY)
            return self._function(None)
        if tag not in (_TABLE, _INSTANCE, _OLD_FUNCTION, _FUNCTION):
            after = f", after the start of a {self._latest_class}" if self._latest_class else ""
            raise damaged(f"unknown Torch7 type tag {tag} near byte {self.stream.cursor.position:,}{after}")
        index = self.stream.integer()
        if index in self._known:
            return self._known[index]
        self._budget.spend(_COST_OF_A_BODY)
        if tag == _INSTANCE:
            return self._instance(index)
        return self._table(index) if tag == _TABLE else self._function(index)

    def _string(self) -> str:
        return self.stream.raw(self._size(self.stream.integer())).decode("utf-8", "surrogateescape")

    def _size(self, declared: int) -> int:
        if declared < 0:
            raise damaged(f"a length is negative near byte {self.stream.cursor.position:,}")
        return declared

    def _expect(self, objects: int) -> None:
        if self._size(objects) > self.stream.cursor.remaining:
            raise truncated("a table")
        self._budget.spend(objects)

    def _table(self, index: int) -> Body:
        table = self._known[index] = {}
        self._parsed.tables.append(table)
        yield from self._pairs(table, self.stream.integer())
        return table

    def _pairs(self, table: dict[Any, Any], count: int) -> Body:
        self._expect(2 * count)
        for position in range(count):
            key = yield
            table[key if type(key) in (str, int, float) else _stand_in(key, position)] = yield

    def _record(self, class_name: str, index: int | None) -> Record:
        package, _, name = class_name.rpartition(".")
        record = Record(GlobalName(package, name))
        self._parsed.records.append(record)
        if index is not None:
            self._known[index] = record
        return record

    def _function(self, index: int | None) -> Body:
        """The upvalues are code's business, but they may hold the first copy of an object that is used elsewhere."""
        record = self._record("function", index)
        self.stream.raw(self._size(self.stream.integer()))
        yield
        return record

    def _instance(self, index: int) -> Any:
        class_name, version = self._class()
        match = _TENSOR_CLASS.fullmatch(class_name)
        if not match:
            return self._fields(self._record(class_name, index), version)
        if match[3] == "Storage":
            self._storage(index, *_element_type(match))
        else:
            self._known[index] = self._tensor(*_element_type(match))
        return self._known[index]

    def _class(self) -> tuple[str, int]:
        first = self._string()
        version = re.fullmatch(r"V ([0-9]{1,9})", first)
        name = self._string() if version else first
        if not re.fullmatch(r"[ -~]{1,200}", name):
            raise damaged(f"a class name is garbled near byte {self.stream.cursor.position:,}")
        return name, int(version[1]) if version else 0

    def _fields(self, record: Record, version: int) -> Body:
        name = self._latest_class = record.class_name
        if name == "tds.Hash":
            yield from self._pairs(record.items, self.stream.longs(1)[0])
        elif name == "tds.Vec":
            count = self.stream.longs(1)[0]
            self._expect(count)
            for _ in range(count):
                record.elements.append((yield))
        else:
            if name in _HEADED_SINCE and version >= _HEADED_SINCE[name]:
                yield
            record.state = yield
        return record

    def _tensor(self, dtype: DType, device: str) -> Tensor:
        rank = self._size(self.stream.integer())
        _limits.RANK.check(rank)
        shape, strides, (offset,) = self.stream.longs(rank), self.stream.longs(rank), self.stream.longs(1)
        whole = self._storage_of_tensor()
        if rank == 0:  # empty, not a scalar
            return Tensor(dtype, (0,), MemoryStorage(b""), device=device)
        if whole is None or whole.dtype != dtype:
            raise damaged(f"a {dtype} tensor has no storage of its type near byte {self.stream.cursor.position:,}")
        return Tensor(dtype, shape, whole.storage, offset - 1, strides, device)

    def _storage_of_tensor(self) -> Tensor | None:
        tag = self.stream.integer()
        if tag == _NIL:
            return None
        if tag == _INSTANCE:
            index = self.stream.integer()
            if index not in self._known:
                match = _TENSOR_CLASS.fullmatch(self._class()[0])
                if match and match[3] == "Storage":
                    self._storage(index, *_element_type(match))
            if index in self._storages:
                return self._storages[index]
        raise damaged(f"a tensor's storage is missing near byte {self.stream.cursor.position:,}")

    def _storage(self, index: int, dtype: DType, device: str) -> None:
        """On its own, a short LongStorage is Torch7's way to write a size, and stands as a list of ints."""
        count = self._size(self.stream.longs(1)[0])
        whole = self._storages[index] = Tensor(dtype, (count,), self.stream.storage(dtype, count), device=device)
        self._budget.spend(_COST_OF_A_BODY)
        is_size = dtype == INT64 and count <= _limits.RANK.most
        self._known[index] = list(struct.unpack(f"<{count}q", whole.read())) if is_size else whole


def _element_type(tensor_class: re.Match[str]) -> tuple[DType, str]:
    return BY_TORCH_STORAGE[tensor_class[2] or "Float"], "cuda" if tensor_class[1] else "cpu"


def _stand_in(key: object, position: int) -> str:
    """For keys that Python would confuse (true and 1) or cannot hash (tables)."""
    return f"<{str(key).lower()}>" if isinstance(key, bool) else f"<object {position}>"
