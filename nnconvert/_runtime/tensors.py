"""Our tensors as torch's, and back."""

from collections.abc import Hashable, Iterator

import torch

from nnconvert._errors import UnsupportedError
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.storage import Bytes, FileStorage
from nnconvert._model.tensor import Quantization, Tensor


class TensorLoader:
    """Reads each tensor into CPU memory once, so tensors that are tied in the file are one object in torch."""

    def __init__(self) -> None:
        self._loaded: dict[Hashable, tuple[Tensor, torch.Tensor]] = {}

    def __call__(self, tensor: Tensor) -> torch.Tensor:
        if tensor.place not in self._loaded:
            self._loaded[tensor.place] = tensor, to_torch(tensor)  # a place is unique only while its tensor lives
        return self._loaded[tensor.place][1]


def to_torch(tensor: Tensor) -> torch.Tensor:
    """A contiguous copy in the stored dtype. A sparse tensor becomes dense; one without values is a meta tensor."""
    name = tensor.dtype.name
    dtype = getattr(torch, name.removeprefix("q") if tensor.dtype.kind == "quantized" else name, None)
    if not isinstance(dtype, torch.dtype) or tensor.dtype.block != 1:
        raise UnsupportedError(f"torch has no {name} type. Leave such tensors out with --match.")
    if tensor.storage is None:
        return torch.empty(tensor.shape, dtype=dtype, device="meta")
    chunks = tensor.chunks()  # which refuses a huge one before its memory is taken
    values = torch.empty(tensor.shape, dtype=dtype)
    if tensor.numel:
        flat = values.view(-1).view(torch.uint8)
        if isinstance(tensor.storage, FileStorage):  # whose size is no mere claim
            flat.zero_()  # touching new memory costs more than filling it, and this does so on all cores
        rest = flat.numpy().data
        for chunk in chunks:
            rest[: len(chunk)] = chunk
            rest = rest[len(chunk) :]
    return _quantized(values, tensor.quantization) if tensor.quantization else values


def from_torch(values: torch.Tensor, name: str) -> Tensor:
    """A tensor that reads `values` when it is read, from whichever device. A quantized one gives its real values."""
    if torch.nn.parameter.is_lazy(values):
        raise UnsupportedError(f"{name} belongs to a Lazy layer, so it has no values yet. Run the model once.")
    dtype = BY_NAME.get("float32" if values.is_quantized else str(values.dtype).removeprefix("torch."))
    is_wrapper = type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # such as a sharded DTensor
    if dtype is None or values.is_nested or is_wrapper:
        raise UnsupportedError(f"{name} is a {type(values).__name__} of {values.dtype}. Make a plain tensor of it.")
    if values.is_meta:
        return Tensor(dtype, tuple(values.shape), None, device="meta")

    def produce() -> Iterator[Bytes]:
        dense = values.dequantize() if values.is_quantized else values.detach().to_dense()
        plain = dense.cpu().resolve_conj().resolve_neg().contiguous()
        yield plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy().data

    return Tensor.computed(dtype, tuple(values.shape), produce)


def place_of(values: torch.Tensor) -> Hashable:
    """Equal for tied tensors, which a state dict gives as different objects."""
    if values.layout != torch.strided or values.is_quantized or not values.data_ptr():
        return id(values)
    view = values.shape, values.stride(), values.dtype, values.is_conj(), values.is_neg()
    return values.device, values.data_ptr(), view


def _quantized(stored: torch.Tensor, quantization: Quantization) -> torch.Tensor:
    scale, zero = (
        to_torch(x) if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in quantization[:2]
    )
    if quantization.axis is None:
        return torch._make_per_tensor_quantized_tensor(stored, float(scale), int(zero))
    return torch._make_per_channel_quantized_tensor(stored, scale, zero, quantization.axis)
