"""The places where an ONNX tensor keeps its values: raw bytes, typed lists, side files, or a sparse pair."""

import math
from contextlib import suppress
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._formats.foreign import refuse_failed_download
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.wire import Message
from nnconvert._formats.pytorch.sparse import sparse_tensor
from nnconvert._model.dtype import BY_ONNX, INT64, DType
from nnconvert._model.record import GlobalName
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage, MissingStorage, Storage
from nnconvert._model.tensor import Tensor
from nnconvert._wording import shape_text

_COORDINATES = GlobalName("torch", "sparse_coo")
_FLOAT_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), pb.Tensor.FLOAT_DATA),
    **dict.fromkeys(("float64", "complex128"), pb.Tensor.DOUBLE_DATA),
}
# All other types are in INT32_DATA.
_INTEGER_FIELDS = {"int64": pb.Tensor.INT64_DATA, "uint32": pb.Tensor.UINT64_DATA, "uint64": pb.Tensor.UINT64_DATA}

DTYPES = BY_ONNX | {
    21: DType("uint4", "packed", 1, onnx=21, block=2),
    22: DType("int4", "packed", 1, onnx=22, block=2),
    23: DType("float4_e2m1fn", "packed", 1, onnx=23, block=2),
    25: DType("uint2", "packed", 1, onnx=25, block=4),
    26: DType("int2", "packed", 1, onnx=26, block=4),
    27: DType("float6_e2m3fn", "packed", 3, onnx=27, block=4),
    28: DType("float6_e3m2fn", "packed", 3, onnx=28, block=4),
}


def key_values(message: Message, number: int) -> dict[str, str]:
    return {entry.text(pb.Entry.KEY): entry.text(pb.Entry.VALUE) for entry in message.messages(number)}


class TensorReader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._sources: dict[str, Source | None] = {}
        self._ranges: dict[tuple[Path, int, int], Storage] = {}  # tensors at one place of a side file are tied

    @property
    def side_files(self) -> list[Path]:
        return list(dict.fromkeys(source.shown_as for source in self._sources.values() if source))

    def dense(self, message: Message) -> Tensor | None:
        """The tensor in a TensorProto; None for strings, and for types newer than this table."""
        dtype = DTYPES.get(message.integer(pb.Tensor.DATA_TYPE))
        if dtype is None:
            return None
        tensor = Tensor(dtype, tuple(message.integers(pb.Tensor.DIMS)), None)
        tensor.storage = self._storage(message, tensor)
        if tensor.storage.nbytes != tensor.nbytes:
            raise damaged(
                f"{message.text(pb.Tensor.NAME)!r} is {dtype} {shape_text(tensor.shape)} "
                f"and holds {tensor.storage.nbytes:,} bytes, not {tensor.nbytes:,}"
            )
        return tensor

    def sparse(self, message: Message) -> tuple[str, Tensor | None]:
        stored = message.message(pb.SparseTensor.VALUES)
        name, shape = stored.text(pb.Tensor.NAME), tuple(message.integers(pb.SparseTensor.DIMS))
        values, indices = self.dense(stored), self.dense(message.message(pb.SparseTensor.INDICES))
        if values is None or values.dtype.kind == "packed":
            return name, None
        if not indices or indices.dtype != INT64 or indices.shape not in ((values.numel,), (values.numel, len(shape))):
            raise damaged(f"the indices of the sparse tensor {name!r} do not fit its values")
        _limits.RANK.check(len(shape))
        if len(indices.shape) == 2:
            return name, sparse_tensor(_COORDINATES, (indices.permute((1, 0)), values, shape))
        flat = sparse_tensor(_COORDINATES, (indices.reshape((1, values.numel)), values, (math.prod(shape),)))
        return name, flat.reshape(shape)

    def _storage(self, message: Message, tensor: Tensor) -> Storage:
        dtype = tensor.dtype
        if dtype.name.startswith("float6") and (tensor.numel % dtype.block or pb.Tensor.INT32_DATA in message):
            name = message.text(pb.Tensor.NAME)
            problem = f"{name!r} holds 6-bit floats in a layout that nnconvert lists but cannot read."
            return MissingStorage(self._source, tensor.nbytes, problem)
        if message.integer(pb.Tensor.IS_EXTERNAL):
            return self._external(key_values(message, pb.Tensor.EXTERNAL_DATA), tensor.nbytes)
        if pb.Tensor.RAW_DATA in message:
            return FileStorage(self._source, *message.spans(pb.Tensor.RAW_DATA)[-1])
        if dtype.name in _FLOAT_FIELDS:
            return message.storage(_FLOAT_FIELDS[dtype.name])
        number = _INTEGER_FIELDS.get(dtype.name, pb.Tensor.INT32_DATA)
        return message.integer_storage(number, tensor.nbytes // dtype.itemsize, dtype.itemsize)

    def _external(self, entries: dict[str, str], nbytes: int) -> Storage:
        location = entries.get("location", "")
        if location not in self._sources:
            self._sources[location] = self._side_file(location)
        source = self._sources[location]
        if source is None:
            problem = f"its weights are in {location!r}, which is missing. Put that file beside it, under that name."
            return MissingStorage(self._source, nbytes, problem)
        place = source.path, int(entries.get("offset") or 0), int(entries.get("length") or nbytes)
        return self._ranges.setdefault(place, FileStorage(source, *place[1:]))

    def _side_file(self, location: str) -> Source | None:
        with suppress(OSError):  # a name too long for this system
            source = self._source.sibling(location)
            if source.is_file():
                refuse_failed_download(source)
                return source
        return None
