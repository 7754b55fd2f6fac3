"""GGUF, versions 2 and 3: typed metadata, a list of tensors, then their aligned data."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from struct import Struct
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, UnsupportedError, blaming, damaged, truncated
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.checkpoint import Contents, Conversion
from nnconvert._model.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType
from nnconvert._model.risks import no_risks
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import listing

# ggml's number for each quantized type: its name, and the elements and bytes of one block.
_BLOCKS = {
    2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20), 6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34),
    9: ("q8_1", 32, 36), 10: ("q2_k", 256, 84), 11: ("q3_k", 256, 110), 12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176), 14: ("q6_k", 256, 210), 15: ("q8_k", 256, 292), 16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74), 18: ("iq3_xxs", 256, 98), 19: ("iq1_s", 256, 50), 20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110), 22: ("iq2_s", 256, 82), 23: ("iq4_xs", 256, 136), 29: ("iq1_m", 256, 56),
    34: ("tq1_0", 256, 54), 35: ("tq2_0", 256, 66), 39: ("mxfp4", 32, 17), 40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18), 42: ("q2_0", 64, 18),
}  # fmt: skip
_DTYPES = {0: FLOAT32, 1: FLOAT16, 24: INT8, 25: INT16, 26: INT32, 27: INT64, 28: FLOAT64, 30: BFLOAT16} | {
    number: DType(name, "packed", nbytes, block=elements) for number, (name, elements, nbytes) in _BLOCKS.items()
}
_WITHOUT_DECODER = ("q8_1", "q8_k", "q1_0", "q2_0")  # in the gguf package
_VALUES_DECODED_AT_ONCE = 1 << 18
_PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DEFAULT_ALIGNMENT = 32
_LONGEST_KEPT_ARRAY = 64  # a tokenizer's arrays hold 100,000 items and more


def matches(source: Source) -> bool:
    return source.head.startswith(b"GGUF")


def read(source: Source) -> Contents:
    contents = _read_part(source)
    if (name := _PART_NAME.fullmatch(source.name)) and 1 < int(name[3]) == contents.metadata.get("split.count"):
        names = [f"{name[1]}-{number + 1:05}-of-{name[3]}{name[4]}" for number in range(int(name[3]))]
        files = [source.sibling(name) for name in names]
        if missing := [file.name for file in files if not file.is_file()]:
            contents.notes.append(f"of this split model, these files are missing: {listing(missing, 3)}")
        else:
            contents = _joined(files)
    if any(name.startswith("blk.") for name in contents.root):
        contents.read_conversions = partial(_read_conversions, contents.metadata)
    return contents


def _joined(files: list[Source]) -> Contents:
    """The model that llama.cpp split into `files`. Only the first holds its metadata."""
    parts = []
    for file in files:
        with blaming(file.shown_as):
            if not matches(file):
                raise damaged("this part of a split model is no GGUF file")
            parts.append(_read_part(file))
    whole = parts[0]
    tensors = {name: tensor for part in parts for name, tensor in part.root.items()}
    counts = [sum(len(part.root) for part in parts), *(part.metadata.get("split.tensors.count") for part in parts)]
    if any(count != len(tensors) for count in counts):
        raise UnreadableError("its parts do not add up to one model, so they are from different saves. Get them again.")
    whole.root, whole.files = tensors, [file.shown_as for file in files]
    return whole


def _read_conversions(
    metadata: dict[str, Any], names: Collection[str], others: Collection[str]
) -> dict[str, Conversion]:
    from nnconvert._formats.gguf.converter import conversions  # on use, as it needs numpy

    return conversions(metadata, names, others)


def _decode(tensor: Tensor) -> Iterator[Any]:
    import gguf
    import numpy as np

    from nnconvert._model.arrays import byte_blocks

    kind, dtype = gguf.GGMLQuantizationType[tensor.dtype.name.upper()], tensor.dtype
    for blocks in byte_blocks(tensor, _VALUES_DECODED_AT_ONCE // dtype.block * dtype.itemsize):
        with np.errstate(all="ignore"):  # a scale may be infinite
            values = gguf.dequantize(blocks, kind)
        yield values


def _read_part(source: Source) -> Contents:
    header = _Header(source)
    version = header.scalar(_UINT32)
    if version not in (2, 3):
        raise UnsupportedError(f"this is GGUF version {version}, and nnconvert reads 2 and 3. Convert the model anew.")
    tensor_count, entry_count = header.scalar(_UINT64), header.scalar(_UINT64)
    _limits.TENSORS.check(tensor_count)
    header.expect(entry_count)
    metadata = {header.string(): header.value(header.scalar(_UINT32)) for _ in range(entry_count)}
    header.cursor.what = "its list of tensors"
    entries = [header.tensor_entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    data_start = _aligned(header.cursor.position, alignment)
    tensors, storages = {}, []
    for name, shape, dtype, offset in entries:
        if name in tensors:
            raise damaged(f"two tensors are named {name!r}")
        nbytes = Tensor(dtype, shape, None).nbytes
        storages.append(FileStorage(source, data_start + offset if nbytes else 0, nbytes))
        tensors[name] = Tensor(dtype, shape, storages[-1], big_endian=header.is_big_endian and dtype.kind != "packed")
        # A big-endian file swaps the numbers inside each block, which the decoders do not expect.
        if dtype.kind == "packed" and dtype.name not in _WITHOUT_DECODER and not header.is_big_endian:
            tensors[name].decoder = _decode
    end = _end_of_data(storages, header.cursor.position)
    if source.size not in (end, _aligned(end, alignment)):
        raise damaged(f"{source.size - end:,} bytes follow its last tensor, so it is cut off or its data has shifted")
    writer = f"GGUF version {version}{', big-endian' if header.is_big_endian else ''}"
    return Contents("gguf", tensors, [source.shown_as], writer, metadata, read_risks=no_risks)


def _end_of_data(storages: list[FileStorage], position: int) -> int:
    for start, nbytes in sorted((storage.start, storage.nbytes) for storage in storages if storage.nbytes):
        if start < position:
            raise damaged("the data of two tensors overlaps")
        position = start + nbytes
    return position


class _Header:
    def __init__(self, source: Source) -> None:
        self.cursor = Cursor(source, 4, "its metadata")
        self.is_big_endian = source.head[4:6] == b"\0\0"  # nothing else marks it: the version is a small number
        self._layouts = {kind: Struct("<>"[self.is_big_endian] + code) for kind, code in _SCALAR_CODES.items()}
        self._budget = Budget(source.size)

    def scalar(self, kind: int) -> Any:
        if kind not in self._layouts:
            raise damaged(f"its metadata holds a value of the unknown type {kind}")
        return self.cursor.unpack(self._layouts[kind])[0]

    def expect(self, items: int) -> None:
        if items > self.cursor.remaining:
            raise truncated(self.cursor.what)
        self._budget.spend(items)

    def string(self) -> str:
        length = self.scalar(_UINT64)
        self.cursor.source.require(self.cursor.position, length, self.cursor.what)
        _limits.HEADER_BYTES.check(self.cursor.position + length)
        return self.cursor.take(length).decode("utf-8", "surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _ARRAY:
            return self._array(depth + 1)
        return self.string() if kind == _STRING else self.scalar(kind)

    def _array(self, depth: int) -> list[Any] | str:
        """A long array is passed over, and stands as a few words."""
        _limits.TREE_DEPTH.check(depth)
        kind, length = self.scalar(_UINT32), self.scalar(_UINT64)
        if length > _LONGEST_KEPT_ARRAY and kind in self._layouts:
            self.cursor.skip(length * self._layouts[kind].size)
            return f"<{length:,} numbers>"
        self.expect(length)
        if length > _LONGEST_KEPT_ARRAY and kind == _STRING:
            cursor, size = self.cursor, self._layouts[_UINT64]
            for _ in range(length):
                (nbytes,) = size.unpack(cursor.take(8))
                cursor.position += nbytes
            cursor.skip(0)  # the last one must end inside the file too
            return f"<{length:,} strings>"
        items = [self.value(kind, depth) for _ in range(length)]
        return items if length <= _LONGEST_KEPT_ARRAY else f"<{length:,} arrays>"

    def tensor_entry(self) -> tuple[str, Shape, DType, int]:
        name, rank = self.string(), self.scalar(_UINT32)
        _limits.RANK.check(rank)
        self.expect(rank)
        shape = tuple(self.scalar(_UINT64) for _ in range(rank))[::-1]  # ggml lists the fastest axis first
        kind, offset = self.scalar(_UINT32), self.scalar(_UINT64)
        if kind not in _DTYPES:
            raise UnsupportedError(
                f"tensor {name!r} has the ggml type {kind}, which is retired or newer than this nnconvert. "
                "Use a file with another quantization."
            )
        if (shape or (1,))[-1] % _DTYPES[kind].block:
            raise damaged(f"the rows of tensor {name!r} are no whole number of {_DTYPES[kind]} blocks")
        return name, shape, _DTYPES[kind], offset


def _aligned(position: int, alignment: object) -> int:
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise damaged("its general.alignment is no power of two")
    return position + -position % alignment
