"""A Caffe message, binary or text, as one kind of dict. Fields that the schema lacks are listed under UNKNOWN."""

import re
from typing import Any

from nnconvert._errors import damaged
from nnconvert._formats.caffe.schema import Enum, Field, Schema
from nnconvert._formats.caffe.text import Block, Token, bad_line
from nnconvert._formats.parsing.wire import Message
from nnconvert._model.dtype import FLOAT16, FLOAT32, FLOAT64
from nnconvert._model.tensor import Tensor
from nnconvert._wording import shape_text

Fields = dict[str, Any]
UNKNOWN = "unknown"
_BOOLEANS = {"true": True, "True": True, "t": True, "1": True, "false": False, "False": False, "f": False, "0": False}
_INTEGER = re.compile(r"-?(0[xX][0-9a-fA-F]{1,16}|(?P<octal>0[0-7]{1,21})|0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"(-?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan))f?", re.IGNORECASE)
_WANTED = {str: "a string in quotes", int: "a whole number", float: "a number", bool: "true or false"}
_DIMS, _DATA, _SHAPE, _DOUBLE_DATA, _RAW_TYPE, _RAW_DATA = 1, 5, 7, 8, 10, 12
_LEGACY_SIZES = (1, 2, 3, 4)
_RAW_DTYPES = {0: FLOAT64, 1: FLOAT32, 2: FLOAT16}


def from_wire(message: Message, schema: Schema) -> Fields:
    names = {field.number: name for name, field in schema.items()}
    fields: Fields = {}
    for number in message:
        if number not in names:
            fields.setdefault(UNKNOWN, []).append(f"field {number}")
        elif values := _wire_values(message, number, schema[names[number]]):
            fields[names[number]] = values if schema[names[number]].is_repeated else values[-1]
    return fields


def _wire_values(message: Message, number: int, field: Field) -> list[Any]:
    kind = field.kind
    if isinstance(kind, dict):
        parts = message.messages(number) if field.is_repeated else [message.message(number)]
        return [from_wire(part, kind) for part in parts]
    if isinstance(kind, tuple):
        return [_enum_name(kind, value) for value in message.integers(number)]
    if kind is bytes:
        return [_blob(blob) for blob in message.messages(number)]
    if kind is str:
        return message.texts(number)
    if kind is float:
        return [_shortest(value) for value in message.floats(number, "f")]
    return [kind(value) for value in message.integers(number)] if kind else []


def _shortest(single: float) -> float:
    """A float32 as the number that was typed for it: 0.1, not 0.10000000149."""
    from ctypes import c_float

    short = float(f"{single:.7g}")
    return short if c_float(short).value == single else single


def _enum_name(names: Enum, value: int) -> str:
    return (0 <= value < len(names) and names[value]) or str(value)


def _blob(blob: Message) -> Tensor:
    """With the shape as stored: an old blob has four axes, whatever it holds."""
    if any(number in blob for number in _LEGACY_SIZES):
        shape = tuple(map(blob.integer, _LEGACY_SIZES))
    else:
        shape = tuple(blob.message(_SHAPE).integers(_DIMS))
    if _RAW_DATA in blob:  # OpenCV's and NVIDIA's
        dtype, storage = _RAW_DTYPES.get(blob.integer(_RAW_TYPE)), blob.storage(_RAW_DATA)
    elif _DOUBLE_DATA in blob:
        dtype, storage = FLOAT64, blob.storage(_DOUBLE_DATA)
    else:
        dtype, storage = FLOAT32, blob.storage(_DATA)
    if dtype is None:
        raise damaged("a blob's raw data is not of a float type")
    tensor = Tensor(dtype, shape, storage)
    if tensor.nbytes != storage.nbytes:
        raise damaged(f"a {shape_text(shape)} blob holds more values than its shape has room for")
    return tensor


def from_text(block: Block, schema: Schema) -> Fields:
    fields: Fields = {}
    for name, value in block.fields:
        field = schema.get(name)
        if field is None or field.kind is bytes:
            fields.setdefault(UNKNOWN, []).append(name)
        elif field.is_repeated:
            fields.setdefault(name, []).append(_text_value(name, value, field))
        elif name in fields:
            raise bad_line(value.line, f"gives {name} a second time")
        elif field.kind is not None:
            fields[name] = _text_value(name, value, field)
    return fields


def _text_value(name: str, value: Token | Block, field: Field) -> Any:
    kind = field.kind
    if isinstance(kind, dict) and isinstance(value, Block):
        return from_text(value, kind)
    found = _scalar(value, kind) if isinstance(value, Token) else None
    if found is None:
        wanted = "a block in braces" if isinstance(kind, dict) else "a name with no quotes"
        given = repr(value.text[:40]) if isinstance(value, Token) else "a block"
        raise bad_line(
            value.line, f"gives {name} as {given}, where it takes {_WANTED[kind] if isinstance(kind, type) else wanted}"
        )
    return found


def _scalar(token: Token, kind: object) -> str | float | None:
    """None if the token is not of this kind."""
    text = token.text
    if kind is str or token.kind == "string":
        return text if kind is str and token.kind == "string" else None
    if kind is bool:
        return _BOOLEANS.get(text)
    integer = _INTEGER.fullmatch(text)
    whole = int(text, 8 if integer["octal"] else 0) if integer else None
    if isinstance(kind, tuple):
        return text if whole is None else _enum_name(kind, whole)
    if kind is float and (decimal := _FLOAT.fullmatch(text)):
        return float(decimal[1])
    return whole if kind is int else None
