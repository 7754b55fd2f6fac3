"""A tensor is a place in a file. Only asking for its values touches the disk."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, damaged
from nnconvert._model.dtype import DType
from nnconvert._model.storage import Bytes, ComputedStorage, Storage
from nnconvert._wording import shape_text

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

    from nnconvert._model.arrays import Array

Shape = tuple[int, ...]
_LARGEST_SIZE = 1 << 63
_IMPOSSIBLE = "a tensor has an impossible shape, stride or offset"


class Quantization(NamedTuple):
    """value = (stored - zero_point) * scale, for the whole tensor or for each index of `axis`."""

    scale: "float | Tensor"
    zero_point: "float | Tensor"
    axis: int | None = None


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """`offset` and `strides` count elements; no strides means C order. No storage means no values (a meta tensor)."""

    dtype: DType
    shape: Shape
    storage: Storage | None
    offset: int = 0
    strides: Shape | None = None
    device: str | None = None  # as saved; None where the format has no devices
    requires_grad: bool | None = None  # known only for a tensor saved as a parameter
    big_endian: bool = False
    layout: str = "strided"  # as saved; the storage of a sparse tensor yields its dense form
    quantization: Quantization | None = None
    decoder: Callable[["Tensor"], Iterable[Any]] | None = None  # yields a packed or scaled tensor's values as arrays

    def __post_init__(self) -> None:
        """Checks the view once, so that no read has to."""
        shape, storage = self.shape, self.storage
        _limits.RANK.check(len(shape))
        span = 1
        for size in shape:
            if type(size) is not int or not 0 <= size < _LARGEST_SIZE:
                raise damaged(_IMPOSSIBLE)
            span *= size
        if type(self.offset) is not int or not 0 <= self.offset < _LARGEST_SIZE:
            raise damaged(_IMPOSSIBLE)
        if self.strides is not None and _is_c_order(shape, self.strides):
            self.strides = None
        if storage is None or not span:
            return
        if self.strides is not None:
            span = self.span
        if (self.offset + span) * self.dtype.itemsize > storage.nbytes * self.dtype.block:
            raise damaged(f"a {shape_text(shape)} tensor reaches past the end of its storage")
        if self.strides is not None and self.nbytes >= _LARGEST_SIZE:
            raise damaged("a tensor has an impossible shape")

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {shape_text(self.shape)})"

    @classmethod
    def computed(cls, dtype: DType, shape: Shape, produce: Callable[[], Iterable[Bytes]]) -> "Tensor":
        """A tensor whose C-order, little-endian bytes are made when they are read."""
        return cls(dtype, shape, ComputedStorage(math.prod(shape) // dtype.block * dtype.itemsize, produce))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._bytes_of(math.prod(self.shape))

    @property
    def expanded_bytes(self) -> int:
        """How many more bytes reading it gives than are stored, as zero strides and sparse layouts can."""
        if self.layout != "strided":
            return self.nbytes
        return max(self.nbytes - self.storage.nbytes, 0) if self.strides and self.storage else 0

    @property
    def is_quantized(self) -> bool:
        """True if its real values are not those that it stores, and `dequantized` gives them."""
        return self.quantization is not None or self.decoder is not None

    @property
    def element_strides(self) -> Shape:
        return self.strides or c_strides(self.shape)

    @property
    def byte_strides(self) -> list[int]:
        """For numpy. An axis of one element gets 0, since the file may give it a stride of any size."""
        axes = zip(self.shape, self.element_strides, strict=True)
        return [stride * self.dtype.itemsize if size > 1 else 0 for size, stride in axes]

    @property
    def span(self) -> int:
        """How many elements of the storage lie between the first and the last of this view."""
        if self.strides is None:
            return self.numel
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def place(self) -> Hashable:
        """Equal for tensors that are one view of the same bytes, so tied."""
        if self.storage is None or 0 in self.shape:
            return id(self)
        return id(self.storage), self.offset, self.shape, self.strides, self.dtype.name

    def _bytes_of(self, elements: int) -> int:
        return -(-elements // self.dtype.block) * self.dtype.itemsize

    def permute(self, axes: Sequence[int]) -> "Tensor":
        strides = self.element_strides
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(strides[a] for a in axes))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        if math.prod(shape) != self.numel:
            raise damaged(f"a {shape_text(self.shape)} tensor is stored where its layer needs {shape_text(shape)}")
        if self.strides is None:
            return replace(self, shape=tuple(shape))
        return Tensor.computed(self.dtype, tuple(shape), self.chunks)

    def chunks(self) -> Iterator[Bytes]:
        """The values in C order, little-endian, in small pieces that hold whole elements."""
        if self.storage is None:
            raise UnsupportedError(f"a {shape_text(self.shape)} tensor was saved on the meta device and has no values")
        if 0 in self.shape:
            return iter(())
        _limits.EXPANDED_BYTES.check(self.expanded_bytes)
        if self.strides is None and not self.big_endian:
            return self.storage.chunks(self._bytes_of(self.offset), self.nbytes)
        from nnconvert._model.gather import gather

        return gather(self)

    def read(self) -> bytearray:
        data = bytearray()
        for chunk in self.chunks():
            data += chunk
        return data

    def numpy(self) -> "Array":
        """Its values as a new array. A quantized tensor gives its real values, in float32."""
        from nnconvert._model.arrays import to_array
        from nnconvert._model.cast import dequantized

        return to_array(dequantized(self))

    def torch(self) -> "TorchTensor":
        """Its values as a new tensor on the CPU. Packed blocks, which torch has no type for, give float32."""
        from nnconvert._model.cast import dequantized
        from nnconvert._runtime.tensors import to_torch

        return to_torch(dequantized(self) if self.decoder else self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "Array":
        if copy is False:
            raise ValueError("a Tensor lies in a file, so an array of it is always a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __getitem__(self, index: SupportsIndex | slice) -> "Tensor":
        """A row, or a slice of rows. Nothing is read yet."""
        from nnconvert._model.rows import take_rows

        return take_rows(self, index)

    __iter__ = None  # a parser that is handed a tensor in place of a list must fail, and not count through its rows

    def sha256(self) -> str:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def find_ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name whose tensor an earlier name holds too, that first name."""
    if len({id(tensor.storage) for tensor in tensors.values()}) == len(tensors):  # far cheaper than their places
        return {}
    first: dict[Hashable, str] = {}
    return {name: owner for name, tensor in tensors.items() if (owner := first.setdefault(tensor.place, name)) != name}


def _is_c_order(shape: Shape, strides: Shape) -> bool:
    """Refuses strides that no tensor has."""
    axis, step, is_in_order = len(shape), 1, True
    if len(strides) != axis:
        raise damaged("a tensor has an impossible number of strides")
    while axis:
        axis -= 1
        stride = strides[axis]
        if type(stride) is not int or not 0 <= stride < _LARGEST_SIZE:
            raise damaged(_IMPOSSIBLE)
        if stride != step and shape[axis] != 1:
            is_in_order = False
        step *= shape[axis]
    return is_in_order or not step
