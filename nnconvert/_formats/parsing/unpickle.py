"""Runs a pickle's opcodes within limits. What the pickle would call or import is left to a Builder."""

import codecs
from collections.abc import Callable, Iterable
from functools import partial
from mmap import mmap
from struct import Struct
from struct import error as struct_error
from typing import Any, Protocol

from nnconvert import _limits
from nnconvert._errors import UnreadableError, damaged, not_understood, truncated
from nnconvert._formats.damage import MALFORMED
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.tensor_opcodes import integers, memo_index, pattern, read_indices
from nnconvert._model.record import GlobalName, Record

_U8, _U16, _U32, _U64, _I32, _F64 = map(Struct, ("<B", "<H", "<I", "<Q", "<i", ">d"))
# Opcodes are charged to the budget in batches. These prices make it run out within a few seconds.
_BATCH, _BATCH_COST, _SETUP_COST = 100, 50, 30
_TENSOR_COST = 13
_LARGE_BYTES = 4096
_MANY_TENSORS_BYTES = 1 << 15  # below this, compiling their pattern costs more than it saves
_LONGEST_MEMO_INDEX = 18
_PUT_LONG, _SMALL_INT, _TEXT = b"rKX"
# In the memo for the parts of a tensor that torch.save never refers to again. Keeping them slows a listing.
_NOT_KEPT = Record(GlobalName("", ""))
_TEXT_BOOLEANS = {b"00": False, b"01": True}


class Builder(Protocol):
    budget: Budget

    def name(self, module: str, name: str) -> GlobalName: ...

    def call(self, maker: Any, args: tuple[Any, ...]) -> Any: ...

    def build(self, target: Any, state: Any) -> Any:
        """Gives `target` its state. What this returns stands for it from now on."""

    def leave_in_file(self, before: list[Any], start: int, length: int) -> object | None:
        """A stand-in for a long byte string in a mapped file, if the values `before` it show that it is array data."""


class _StopError(Exception):
    pass


class _NotKeptError(Exception):
    pass


class Unpickler:
    """Each opcode's handler takes the position after the opcode, and returns that of the next."""

    def __init__(self, data: bytes | mmap, builder: Builder) -> None:
        self.data, self.builder, self.budget = data, builder, builder.budget
        self.budget.spend(_SETUP_COST)
        self.by_opcode = self.handlers()

    def load(self, position: int, persistent: Callable[[Any], Any] | None = None) -> tuple[Any, int]:
        """The value of the pickle at `position`, and where it ends. `persistent` resolves its persistent ids."""
        self.resolve = persistent or _no_persistent_ids
        try:
            return self.run(position)
        except _NotKeptError:  # the pickle refers to such a part after all, so read it again, opcode by opcode
            self.by_opcode[ord("(")] = self.mark
            return self.run(position)

    def run(self, position: int) -> tuple[Any, int]:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}  # not a list: the file chooses the indices
        self.built: dict[Record, Any] = {}
        data, by_opcode, stack, memo = self.data, self.by_opcode, self.stack, self.memo
        read_u32 = _U32.unpack_from
        try:
            while True:
                for _ in range(_BATCH):
                    opcode = data[position]
                    if opcode == _PUT_LONG:  # these two are nearly half of a checkpoint's opcodes
                        memo[read_u32(data, position + 1)[0]] = stack[-1]
                        position += 5
                    elif opcode == _SMALL_INT:
                        stack.append(data[position + 1])
                        position += 2
                    else:
                        position = by_opcode[opcode](position + 1)
                self.budget.spend(_BATCH_COST)
        except _StopError:
            self.budget.spend(1)
            self.memo.clear()
            return self.stack.pop(), position + 1
        except (*MALFORMED, RecursionError) as error:
            if isinstance(error, IndexError | struct_error) and position + _U64.size >= len(data):
                raise truncated("a pickle") from None
            if opcode not in {*by_opcode, _PUT_LONG, _SMALL_INT}:
                raise damaged(f"its pickle makes no sense at byte {position:,}") from None
            raise not_understood(f"its pickle at byte {position:,}", error) from error

    def handlers(self) -> dict[int, Callable[[int], int]]:
        number, sized, line, blob, constant = (
            partial(partial, handler) for handler in (self.number, self.sized, self.line, self.blob, self.constant)
        )
        marked = partial(partial, self.marked)
        mark = self.mark
        if len(self.data) >= _MANY_TENSORS_BYTES:
            mark, self.match_tensor = self.mark_or_tensor, pattern().match
        by_opcode: dict[str, Callable[[int], int]] = {
            "\x80": lambda at: at + 1,  # PROTO
            "\x95": lambda at: at + 8,  # FRAME
            ".": self.stop, "(": mark, "0": self.pop, "1": self.pop_mark, "2": self.duplicate,
            "N": constant(None), "\x88": constant(True), "\x89": constant(False), ")": constant(()),
            "M": number(_U16), "J": number(_I32), "G": number(_F64),
            "\x8a": sized(_U8, _integer), "\x8b": sized(_U32, _integer),
            "I": line(_text_integer), "L": line(_text_integer), "F": line(float),
            "X": self.text, "\x8c": sized(_U8, _text), "\x8d": sized(_U64, _text),
            "V": line(lambda text: text.decode("raw-unicode-escape")),
            "U": sized(_U8, _python2_string), "T": blob(_U32, _python2_string),
            "S": line(lambda quoted: _python2_string(codecs.escape_decode(quoted[1:-1])[0])),
            "C": sized(_U8, bytes), "B": blob(_U32, bytes), "\x8e": blob(_U64, bytes), "\x96": blob(_U64, bytearray),
            "]": partial(self.empty, list), "}": partial(self.empty, dict), "\x8f": self.empty_set,
            "t": marked(tuple), "l": marked(list), "d": marked(lambda items: self.fill({}, items)),
            "\x91": marked(lambda items: frozenset(self.budget.keys(items))),
            "\x85": partial(self.tuple_of, 1), "\x86": partial(self.tuple_of, 2), "\x87": partial(self.tuple_of, 3),
            "a": partial(self.add_last, self.extend, 1), "e": partial(self.add_marked, self.extend),
            "s": partial(self.add_last, self.fill, 2), "u": partial(self.add_marked, self.fill),
            "\x90": partial(self.add_marked, lambda target, items: set.update(target, self.budget.keys(items))),
            "q": self.put_short, "p": self.put_text, "\x94": self.memoize,
            "h": self.get_short, "j": self.get_long, "g": self.get_text,
            "c": self.name, "\x93": self.name_from_stack,
            "R": self.call, "\x81": self.call, "\x92": self.call_with_keywords, "i": self.instance,
            "o": marked(lambda items: self.builder.call(items[0], tuple(items[1:]))), "b": self.build,
            "Q": self.persistent, "P": line(lambda text: self.resolve(text.decode())),
            "\x97": self.out_of_band,
        }  # fmt: skip
        return {ord(opcode): handler for opcode, handler in by_opcode.items()}

    def stop(self, at: int) -> int:
        if not self.stack:
            raise ValueError("no value")
        raise _StopError

    def out_of_band(self, at: int) -> int:
        raise UnreadableError("this pickle's data was kept in separate buffers. Save it without buffer_callback.")

    def mark(self, at: int) -> int:
        self.marks.append(len(self.stack))
        return at

    def mark_or_tensor(self, at: int) -> int:
        """Does what the opcodes of a tensor's arguments and of the call on them would, if those follow."""
        found = self.match_tensor(self.data, at)
        if found is None:
            return self.mark(at)
        tag, kind, key, p0, device, count, p1, offset, size, p2, stride, p3, grad, hooks, p4, p5, p6 = found.groups()
        i0, i1, i2, i3, i4, i5, i6 = read_indices(b"".join((p0, p1, p2, p3, p4, p5, p6)))
        memo, stack, call = self.memo, self.stack, self.builder.call
        recall: Callable[[int], Any] = self.recall if self.built else memo.__getitem__
        tag, kind = recall(memo_index(tag)), recall(memo_index(kind))
        key = memo[i0] = key[_U32.size :].decode()
        if device[0] == _TEXT:  # a GPU's name is spelt out each time
            device_index = _U32.unpack(device[-4:])[0]
            device = memo[device_index] = device[5:-5].decode()
        else:
            device = recall(memo_index(device))
        storage = self.resolve((tag, kind, key, device, integers(count)[0]))
        memo[i1] = _NOT_KEPT
        size, stride = memo[i2], memo[i3] = integers(size), integers(stride)
        hooks = call(recall(memo_index(hooks)), ())
        memo[i4] = memo[i5] = _NOT_KEPT
        stack[-1] = memo[i6] = call(stack[-1], (storage, integers(offset)[0], size, stride, grad == b"\x88", hooks))
        self.budget.spend(_TENSOR_COST)
        return found.end()

    def take_from(self, first: int) -> list[Any]:
        items = self.stack[first:]
        del self.stack[first:]
        return items

    def pop(self, at: int) -> int:
        (self.marks if self.marks[-1:] == [len(self.stack)] else self.stack).pop()
        return at

    def pop_mark(self, at: int) -> int:
        self.take_from(self.marks.pop())
        return at

    def duplicate(self, at: int) -> int:
        return self.constant(self.stack[-1], at)

    def constant(self, value: object, at: int) -> int:
        self.stack.append(value)
        return at

    def number(self, layout: Struct, at: int) -> int:
        self.stack.append(layout.unpack_from(self.data, at)[0])
        return at + layout.size

    def span(self, length: Struct, at: int) -> tuple[int, int]:
        start = at + length.size
        end: int = start + length.unpack_from(self.data, at)[0]
        if end > len(self.data):
            raise truncated("a pickle")
        return start, end

    def text(self, at: int) -> int:
        start, end = self.span(_U32, at)
        self.stack.append(self.data[start:end].decode("utf-8", "surrogatepass"))
        return end

    def sized(self, length: Struct, convert: Callable[[bytes], object], at: int) -> int:
        start, end = self.span(length, at)
        self.stack.append(convert(self.data[start:end]))
        return end

    def blob(self, length: Struct, convert: Callable[[bytes], object], at: int) -> int:
        start, end = self.span(length, at)
        is_large = end - start >= _LARGE_BYTES and isinstance(self.data, mmap)
        if is_large and (lazy := self.builder.leave_in_file(self.stack[-2:], start, end - start)):
            return self.constant(lazy, end)
        return self.sized(length, convert, at)

    def read_line(self, at: int) -> tuple[bytes, int]:
        end = self.data.find(b"\n", at)
        if end < 0:
            raise truncated("a pickle")
        return self.data[at:end].removesuffix(b"\r"), end + 1

    def line(self, convert: Callable[[bytes], object], at: int) -> int:
        text, end = self.read_line(at)
        return self.constant(convert(text), end)

    def empty(self, kind: type, at: int) -> int:
        self.stack.append(kind())
        return at

    def empty_set(self, at: int) -> int:
        self.budget.spend(1)  # it takes the memory of four lists
        return self.empty(set, at)

    def marked(self, make: Callable[[list[Any]], object], at: int) -> int:
        self.stack.append(make(self.take_from(self.marks.pop())))
        return at

    def tuple_of(self, length: int, at: int) -> int:
        self.stack[-length:] = (tuple(self.stack[-length:]),)
        return at

    def add_last(self, add: Callable[[Any, list[Any]], object], count: int, at: int) -> int:
        items = self.take_from(-count)
        add(self.stack[-1], items)
        return at

    def add_marked(self, add: Callable[[Any, list[Any]], object], at: int) -> int:
        items = self.take_from(self.marks.pop())
        add(self.stack[-1], items)
        return at

    def extend(self, target: Any, items: Iterable[Any]) -> None:
        list.extend(target.elements if type(target) is Record else target, items)

    def fill(self, target: Any, items: list[Any]) -> object:
        self.budget.spend(2)
        pairs = zip(self.budget.keys(items[::2]), items[1::2], strict=True)
        dict.update(target.items if type(target) is Record else target, pairs)
        return target

    def put_short(self, at: int) -> int:
        self.memo[self.data[at]] = self.stack[-1]
        return at + 1

    def put_text(self, at: int) -> int:
        index, end = self.read_line(at)
        self.memo[_memo_index(index)] = self.stack[-1]
        return end

    def memoize(self, at: int) -> int:
        self.memo[len(self.memo)] = self.stack[-1]
        return at

    def recall(self, index: int) -> Any:
        value = self.memo[index]
        if type(value) is not Record:
            return value
        if value is _NOT_KEPT:
            raise _NotKeptError
        return self.built.get(value, value)

    def get(self, index: int, end: int) -> int:
        self.stack.append(self.recall(index))
        return end

    def get_short(self, at: int) -> int:
        self.stack.append(self.recall(self.data[at]))
        return at + 1

    def get_long(self, at: int) -> int:
        return self.get(_U32.unpack_from(self.data, at)[0], at + 4)

    def get_text(self, at: int) -> int:
        index, end = self.read_line(at)
        return self.get(_memo_index(index), end)

    def name(self, at: int) -> int:
        module, at = self.read_line(at)
        name, end = self.read_line(at)
        return self.constant(self.builder.name(module.decode(), name.decode()), end)

    def name_from_stack(self, at: int) -> int:
        return self.constant(self.builder.name(*self.take_from(-2)), at)

    def call(self, at: int) -> int:
        args = self.stack.pop()
        self.stack[-1] = self.builder.call(self.stack[-1], args)
        return at

    def call_with_keywords(self, at: int) -> int:
        maker, args, keywords = self.take_from(-3)
        self.budget.spend(len(args))
        return self.constant(self.builder.call(maker, (*args, keywords) if keywords else args), at)

    def instance(self, at: int) -> int:
        args = tuple(self.take_from(self.marks.pop()))
        end = self.name(at)
        return self.call(self.constant(args, end))

    def build(self, at: int) -> int:
        target, state = self.take_from(-2)
        result = self.builder.build(target, state)
        if result is not target:
            self.built[target] = result
        return self.constant(result, at)

    def persistent(self, at: int) -> int:
        self.stack[-1] = self.resolve(self.stack[-1])
        return at


def _integer(data: bytes) -> int:
    _limits.INTEGER_BYTES.check(len(data))
    return int.from_bytes(data, "little", signed=True)


def _text_integer(text: bytes) -> int:
    _limits.INTEGER_BYTES.check(len(text))
    return _TEXT_BOOLEANS[text] if text in _TEXT_BOOLEANS else int(text.removesuffix(b"L"))


def _memo_index(text: bytes) -> int:
    """Longer numbers could be chosen to share one hash."""
    if len(text) > _LONGEST_MEMO_INDEX:
        raise ValueError("no writer numbers its values so")
    return int(text)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_string(data: bytes) -> str:
    """It may be text or raw data, and the same encoding gives the bytes back."""
    return data.decode("utf-8", "surrogateescape")


def _no_persistent_ids(identity: Any) -> Any:
    raise TypeError("no persistent id belongs here")
