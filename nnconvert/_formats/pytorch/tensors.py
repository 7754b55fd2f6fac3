"""What torch's rebuild functions would return. A storage arrives as a flat Tensor of all its elements."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from nnconvert._errors import UnsupportedError, damaged
from nnconvert._formats.pytorch.sparse import sparse_tensor
from nnconvert._model.dtype import BY_NAME, BY_TORCH_STORAGE, FLOAT64, UINT8, DType
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Quantization, Tensor

_Value = TypeVar("_Value")
_LONGEST_LAYOUT = 40
_STORAGE_TYPES = {f"{name}Storage": dtype for name, dtype in BY_TORCH_STORAGE.items()} | {
    "UntypedStorage": UINT8,
    "_UntypedStorage": UINT8,
    "QUInt4x2Storage": DType("quint4x2", "packed", 1, block=2),
    "QUInt2x4Storage": DType("quint2x4", "packed", 1, block=4),
}
_PLACEHOLDER_BYTES = {"bits16": 2, "bcomplex32": 4} | dict.fromkeys(
    ("bits8", "bits1x8", "bits2x4", "bits4x2", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8))),
    1,
)


def storage_dtype(kind: GlobalName) -> DType:
    dtype = _STORAGE_TYPES.get(kind.name)
    if dtype is None:
        raise UnsupportedError(f"it holds a {kind}, a kind of storage that nnconvert does not know.")
    return dtype


def named_dtype(dtype: GlobalName) -> DType:
    """torch's placeholder types (bits8, uint3 and the like) can be listed and copied, but not decoded."""
    if dtype.name in BY_NAME:
        return BY_NAME[dtype.name]
    if dtype.name not in _PLACEHOLDER_BYTES:
        raise UnsupportedError(f"a tensor has the type {dtype}, which nnconvert does not know. A newer release may.")
    return DType(dtype.name, "packed", _PLACEHOLDER_BYTES[dtype.name])


def view(base: Tensor, offset: int, size: Any, stride: Any, dtype: DType | None = None) -> Tensor:
    start = base.offset + offset
    return Tensor(
        dtype or base.dtype, tuple(size), base.storage, start, tuple(stride), base.device, None, base.big_endian
    )


def early_tensor(base: Tensor, offset: int, size: Any, stride: Any) -> Tensor:
    """Before 0.4 there were no scalars, and a tensor without axes was an empty one."""
    return view(base, offset, size, stride) if size else view(base, 0, (0,), (1,))


def _tensor_v2(
    base: Tensor, offset: int, size: Any, stride: Any, _grad: Any, _hooks: Any = None, flags: Any = None
) -> Tensor:
    tensor = view(base, offset, size, stride)
    return _with_flags(tensor, flags) if flags else tensor


def _tensor_v3(
    base: Tensor, offset: int, size: Any, stride: Any, _grad: Any, _hooks: Any, dtype: GlobalName, flags: Any = None
) -> Tensor:
    tensor = view(base, offset, size, stride, named_dtype(dtype))
    return _with_flags(tensor, flags) if flags else tensor


def _with_flags(stored: Tensor, flags: dict[str, bool]) -> Tensor:
    """torch negates and conjugates lazily, so the stored bytes are not the values."""
    negate, conjugate = bool(flags.get("neg")), bool(flags.get("conj")) and stored.dtype.kind == "complex"
    if not (negate or conjugate):
        return stored

    def produce() -> Iterator[Bytes]:
        from nnconvert._model.arrays import array_bytes, array_chunks

        if stored.dtype.kind == "bool":
            raise UnsupportedError("a bool tensor is marked as negated, which has no meaning.")
        for values in array_chunks(stored):
            values = values.conj() if conjugate else values
            yield array_bytes(-values if negate else values)

    return replace(Tensor.computed(stored.dtype, stored.shape, produce), device=stored.device)


def _quantized(base: Tensor, offset: int, size: Any, stride: Any, params: Any, *_: Any) -> Tensor:
    tensor = view(base, offset, size, stride)
    _scheme, scale, zero_point, *per_channel = params
    if not per_channel:
        tensor.quantization = Quantization(scale + 0.0, zero_point + 0.0)
        return tensor
    axis = range(len(tensor.shape))[per_channel[0]]
    scales, zero_points = (_per_channel(values, tensor.shape[axis]) for values in (scale, zero_point))
    tensor.quantization = Quantization(scales, zero_points, axis)
    return tensor


def _per_channel(values: Tensor | list[float], channels: int) -> Tensor:
    if isinstance(values, list):  # as torch 1.3 and 1.4 wrote them
        values = Tensor.computed(FLOAT64, (len(values),), partial(_doubles, values))
    if values.shape != (channels,) or values.dtype.kind not in ("float", "int"):
        raise ValueError("one scale and one zero point for each channel")
    return values


def _doubles(values: list[float]) -> Iterator[Bytes]:
    if not all(isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64) for value in values):
        raise damaged("a quantized tensor's scales are not numbers")
    yield struct.pack(f"<{len(values)}d", *values)


def _parameter(tensor: _Value, requires_grad: bool = True, *_: Any) -> _Value:
    if isinstance(tensor, Tensor):
        tensor.requires_grad = bool(requires_grad)
    return tensor


def _meta(dtype: GlobalName, size: Any, *_: Any) -> Tensor:
    return Tensor(named_dtype(dtype), tuple(size), None, device="meta")


def _from_device(data: Tensor, dtype: GlobalName, device: str | Record, *_: Any) -> Tensor:
    """XLA and its like save a copy on the CPU, and widen bfloat16 if that copy is a numpy array."""
    if data.dtype != named_dtype(dtype):
        from nnconvert._model.cast import cast

        data = cast(data, named_dtype(dtype))
    return replace(data, device=device if isinstance(device, str) else None)


def _wrapper_subclass(kind: GlobalName, dtype: GlobalName, size: Any, *_: Any) -> Tensor:
    problem = f"a tensor is a {kind.name}, whose values only that class can compute. Save plain tensors instead."
    return _unreadable(_meta(dtype, size), problem)


def _nested(values: Tensor, *_: Any) -> Tensor:
    return _unreadable(values, "a tensor is nested, and has no one shape. Save its pieces, from unbind(), instead.")


def _unreadable(listed: Tensor, problem: str) -> Tensor:
    """It is listed with the others, and refused when it is read."""

    def refuse() -> Iterator[Bytes]:
        raise UnsupportedError(problem)

    return Tensor.computed(listed.dtype, listed.shape, refuse)


def _layout(name: str) -> GlobalName:
    return GlobalName("torch", name[:_LONGEST_LAYOUT].removeprefix("torch."))


def restore_variable(target: Record | Tensor, state: Any) -> Tensor:
    """Until 0.4 a Variable or Parameter got its flags, and at first its data too, as its state."""
    if isinstance(target, Record):
        tensor, requires_grad, is_parameter = state[0], state[3], target.maker == _PARAMETER
    else:
        tensor, requires_grad, is_parameter = target, state[0], target.requires_grad is not None
    if not isinstance(tensor, Tensor):
        raise TypeError("a variable holds a tensor")
    return _parameter(tensor, requires_grad) if is_parameter else tensor


_PARAMETER, _VARIABLE = VARIABLES = (
    GlobalName("torch.nn.parameter", "Parameter"),
    GlobalName("torch.autograd.variable", "Variable"),
)
_REBUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": early_tensor,
    "_rebuild_tensor_v2": _tensor_v2,
    "_rebuild_tensor_v3": _tensor_v3,
    "_rebuild_qtensor": _quantized,
    "_rebuild_sparse_tensor": sparse_tensor,
    "_rebuild_sparse_csr_tensor": sparse_tensor,
    "_rebuild_parameter": _parameter,
    "_rebuild_parameter_v2": _parameter,
    "_rebuild_parameter_with_state": _parameter,
    "_rebuild_meta_tensor_no_storage": _meta,
    "_rebuild_xla_tensor": _from_device,
    "_rebuild_device_tensor_from_numpy": _from_device,
    "_rebuild_device_tensor_from_cpu_tensor": _from_device,
    "_rebuild_wrapper_subclass": _wrapper_subclass,
    "_rebuild_nested_tensor": _nested,
}
CALLS = {GlobalName("torch._utils", name): rebuild for name, rebuild in _REBUILDERS.items()}
CALLS[GlobalName("torch.nested._internal.nested_tensor", "_rebuild_njt")] = lambda parts: _nested(parts["values"])
CALLS[_PARAMETER] = _parameter
CALLS[_VARIABLE] = lambda tensor, *_: tensor
CALLS[GlobalName("torch.serialization", "_get_layout")] = _layout
