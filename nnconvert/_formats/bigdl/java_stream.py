"""Java's object serialisation, parsed into inert Records. Arrays of numbers stay in the file, as Tensors."""

from collections.abc import Generator
from dataclasses import dataclass, field
from struct import Struct
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, damaged
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.dtype import BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor

# A reader of one composite value. Each `yield` asks for the next value in the stream, which keeps the stack our own.
_Reading = Generator[None, Any, Any]

_NULL, _REFERENCE, _CLASS_DESCRIPTION, _OBJECT, _STRING, _ARRAY, _CLASS, _BLOCK, _END_OF_BLOCKS = range(0x70, 0x79)
_LONG_BLOCK, _EXCEPTION, _LONG_STRING, _ENUM = 0x7A, 0x7B, 0x7C, 0x7E
_HAS_WRITE_METHOD, _IS_EXTERNALIZABLE = 0x01, 0x04
_FIRST_HANDLE = 0x7E0000
_U8, _U16, _I32, _I64, _CLASS_HEADER = Struct(">B"), Struct(">H"), Struct(">i"), Struct(">q"), Struct(">8xBH")
_PRIMITIVES = {
    "B": ("b", INT8), "C": ("h", INT16), "S": ("h", INT16), "I": ("i", INT32), "J": ("q", INT64),
    "F": ("f", FLOAT32), "D": ("d", FLOAT64), "Z": ("?", BOOL),
}  # fmt: skip
_SHORT_ARRAY = 64  # an int array up to this length is a size or a setting, and becomes a list
_COMPOSITE_COST = 4  # an object or a string takes about as long to read as this many plain values
_END = object()


@dataclass(slots=True, eq=False)
class _Class:
    name: str
    flags: int = 0
    primitive_names: list[str] = field(default_factory=list)
    primitives: Struct = field(default_factory=lambda: Struct(">"))
    object_names: list[str] = field(default_factory=list)
    lineage: tuple["_Class", ...] = ()  # from the topmost superclass down to itself


def parse(source: Source) -> Any:
    """The stream's first object. An object's `state` has the fields of all its classes; `elements` what it adds."""
    return _Parser(source).parse()


class _Parser:
    def __init__(self, source: Source) -> None:
        self._cursor = Cursor(source, 4, "the Java object stream")
        self._handles: list[Any] = []
        self._budget = Budget(source.size)
        self._composites = {
            _OBJECT: self._object,
            _CLASS_DESCRIPTION: self._class_description,
            _ARRAY: self._array,
            _CLASS: self._class,
            _ENUM: self._enum,
        }

    def parse(self) -> Any:
        stack: list[_Reading] = []
        while True:
            code = self._cursor.take(1)[0]
            if code in self._composites:
                stack.append(self._composites[code]())
                _limits.NESTING.check(len(stack))
                self._budget.spend(_COMPOSITE_COST)
                value = None
            else:
                value = self._simple(code)
                self._budget.spend(1)
            while stack:
                try:
                    stack[-1].send(value)
                    break
                except StopIteration as finished:
                    stack.pop()
                    value = finished.value
            else:
                return value

    def _number(self, layout: Struct) -> int:
        return int(self._cursor.unpack(layout)[0])

    def _text(self, length_layout: Struct = _U16) -> str:
        length = self._number(length_layout)
        _limits.HEADER_BYTES.check(length)
        # Java writes a character beyond 16 bits as two surrogates, and NUL as two bytes.
        halves = self._cursor.take(length).replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _keep(self, value: Any) -> Any:
        self._handles.append(value)
        return value

    def _simple(self, code: int) -> Any:
        if code == _NULL:
            return None
        if code == _REFERENCE:
            index = self._number(_I32) - _FIRST_HANDLE
            if not 0 <= index < len(self._handles):
                raise damaged("it refers to an object that it does not hold")
            return self._handles[index]
        if code in (_STRING, _LONG_STRING):
            self._budget.spend(_COMPOSITE_COST)
            return self._keep(self._text(_U16 if code == _STRING else _I64))
        if code in (_BLOCK, _LONG_BLOCK):  # a class's own raw data, such as a table's size
            self._cursor.skip(self._number(_U8 if code == _BLOCK else _I32))
            return None
        if code == _END_OF_BLOCKS:
            return _END
        if code == _EXCEPTION:
            raise UnreadableError("the program that wrote it failed while saving, and it is incomplete. Save it again.")
        raise damaged(f"byte {self._cursor.position - 1:,} starts no Java object")

    def _annotation(self, into: list[Any]) -> _Reading:
        while (value := (yield)) is not _END:
            if value is not None:
                into.append(value)

    def _class_description(self) -> _Reading:
        described = self._keep(_Class(self._text()))
        described.flags, count = self._cursor.unpack(_CLASS_HEADER)
        self._budget.spend(count * _COMPOSITE_COST)
        codes = []
        for _ in range(count):
            kind, name = self._cursor.take(1).decode("latin-1"), self._text()
            if kind in "L[":
                described.object_names.append(name)
                yield  # the name of its type
            elif kind in _PRIMITIVES and not described.object_names:
                described.primitive_names.append(name)
                codes.append(_PRIMITIVES[kind][0])
            else:
                raise damaged(f"the field {name!r} has no valid type")
        described.primitives = Struct(">" + "".join(codes))
        yield from self._annotation([])
        parent = yield
        described.lineage = (*(() if parent is None else _checked(parent).lineage), described)
        _limits.TREE_DEPTH.check(len(described.lineage))
        return described

    def _object(self) -> _Reading:
        described = _checked((yield))
        record = self._keep(Record(GlobalName("", described.name), state={}))
        if described.flags & _IS_EXTERNALIZABLE:
            yield from self._annotation(record.elements)
            return record
        for level in described.lineage:
            self._budget.spend(1 + len(level.primitive_names) // _COMPOSITE_COST)
            if level.primitive_names:
                record.state.update(zip(level.primitive_names, self._cursor.unpack(level.primitives), strict=True))
            for name in level.object_names:
                record.state[name] = yield
            if level.flags & _HAS_WRITE_METHOD:
                yield from self._annotation(record.elements)
        return record

    def _array(self) -> _Reading:
        kind = _checked((yield)).name[1:]
        length = self._number(_I32)
        if kind == "I" and 0 <= length <= _SHORT_ARRAY:
            return self._keep(list(self._cursor.unpack(Struct(f">{length}i"))))
        if kind in _PRIMITIVES:
            dtype = _PRIMITIVES[kind][1]
            nbytes = length * dtype.itemsize
            storage = FileStorage(self._cursor.source, self._cursor.skip(nbytes), nbytes)
            return self._keep(Tensor(dtype, (length,), storage, big_endian=True))
        items = self._keep([])
        for _ in range(length):
            items.append((yield))
        return items

    def _class(self) -> _Reading:
        return self._keep(GlobalName("", _checked((yield)).name))

    def _enum(self) -> _Reading:
        record = self._keep(Record(GlobalName("", _checked((yield)).name)))
        record.args = ((yield),)
        return record


def _checked(value: object) -> _Class:
    if not isinstance(value, _Class):
        raise damaged("an object has no class")
    return value
