"""Lazy casts that give the bits that torch gives, NaN payloads apart."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from nnconvert._model.arrays import Array, array_chunks, computed_tensor, numpy_dtype, to_array
from nnconvert._model.dtype import FLOAT8_E4M3, FLOAT32, FLOAT64, DType
from nnconvert._model.tensor import Quantization, Tensor

# float8_e4m3fn has no infinity. Past its range torch saturates, where ml_dtypes gives NaN.
_E4M3_LARGEST = 448.0
_E4M3_ROUNDS_DOWN_UNTIL = 464.0
_FLOAT16_LARGEST = 65504.0


def cast(tensor: Tensor, dtype: DType, on_overflow: Callable[[int], object] | None = None) -> Tensor:
    """While it is read, the result tells `on_overflow` how many finite values `dtype` could not hold."""
    tensor = dequantized(tensor)
    if tensor.dtype == dtype:
        return tensor

    def produce() -> Iterator[Array]:
        for values in array_chunks(tensor):
            result = cast_array(values, dtype)
            if on_overflow and dtype.kind == "float" and (count := _overflows(values, result, dtype)):
                on_overflow(count)
            yield result

    return computed_tensor(dtype, tensor.shape, produce)


def cast_array(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.kind == "float" and dtype != FLOAT64:
            values = values.astype(np.float32, copy=False)  # torch rounds twice too
        if dtype == FLOAT8_E4M3:
            values = np.clip(values, -_E4M3_LARGEST, _E4M3_LARGEST)
        return values.astype(numpy_dtype(dtype), copy=False)


def dequantized(tensor: Tensor) -> Tensor:
    """The float32 values of a quantized tensor; any other tensor as it is."""
    quantization = tensor.quantization
    if tensor.decoder:
        return computed_tensor(FLOAT32, tensor.shape, partial(tensor.decoder, tensor))
    if quantization is None:
        return tensor
    return computed_tensor(FLOAT32, tensor.shape, lambda: _dequantize(tensor, quantization))


def _dequantize(tensor: Tensor, quantization: Quantization) -> Iterator[Array]:
    scale, zero = (np.ravel(to_array(x) if isinstance(x, Tensor) else x) for x in quantization[:2])
    run = tensor.numel if quantization.axis is None else int(np.prod(tensor.shape[quantization.axis :][1:]))
    position = 0
    for values in array_chunks(tensor):
        channel = np.arange(position, position + len(values)) // run % len(scale)
        # Per tensor torch multiplies in float32, per channel in the scales' own type.
        factor = scale.astype(np.float32) if quantization.axis is None else scale
        yield (values.astype(np.float32) - zero[channel].astype(np.float32)) * factor[channel]
        position += len(values)


def _overflows(values: Array, result: Array, dtype: DType) -> int:
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind != "f" or values.itemsize < 4:
            values = values.astype(np.float32)
        if dtype.itemsize > 1 and np.dot(values, values) < _FLOAT16_LARGEST**2:  # one pass, where the next takes two
            return 0
        if values.min() >= -_E4M3_LARGEST and values.max() <= _E4M3_LARGEST:  # fits every type that we cast to
            return 0
        lost = np.abs(values) > _E4M3_ROUNDS_DOWN_UNTIL if dtype == FLOAT8_E4M3 else ~np.isfinite(result)
        return int(np.count_nonzero(lost & np.isfinite(values)))
