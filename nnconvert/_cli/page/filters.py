"""The first convolution's filters as pictures."""

import base64
import struct
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnconvert._model.arrays import Array, to_array
from nnconvert._model.cast import dequantized
from nnconvert._model.tensor import Shape
from nnconvert._weights.scaling.roles import MeasuredWeight

_MOST_FILTERS, _WIDEST_KERNEL = 96, 32


class Filters(NamedTuple):
    name: str
    shape: Shape
    is_colour: bool
    pictures: list[str]  # PNG files in base 64


def first_filters(weights: list[MeasuredWeight]) -> Filters | None:
    """Names may be stored in any order, so a convolution that takes a colour image is taken to be the first."""
    convolutions = [weight for weight in weights if _is_convolution(weight)]
    if not convolutions:
        return None
    first = next((weight for weight in convolutions if weight.tensor.shape[1] == 3), convolutions[0])
    tensor = dequantized(first.tensor)
    count, channels, height, width = tensor.shape
    shown = (min(count, _MOST_FILTERS), 3 if channels == 3 else 1, height, width)
    values = to_array(replace(tensor, shape=shown, strides=tensor.element_strides)).astype(np.float64)
    return Filters(first.name, tensor.shape, channels == 3, [_png(_pixels(kernel)) for kernel in values])


def _is_convolution(weight: MeasuredWeight) -> bool:
    shape = weight.tensor.shape
    is_picture = len(shape) == 4 and all(1 < size <= _WIDEST_KERNEL for size in shape[2:])
    return is_picture and weight.role in ("matrix", "adapter") and weight.tensor.dtype.kind != "complex"


def _pixels(kernel: Array) -> Array:
    """Zero is mid-grey, and the largest value of each filter is black or white."""
    kernel = np.nan_to_num(kernel, posinf=0, neginf=0)
    levels = 127.5 + 127.5 * (kernel / (np.abs(kernel).max() or 1))
    return np.broadcast_to(levels.transpose(1, 2, 0), (*kernel.shape[1:], 3)).round().astype(np.uint8)


def _png(pixels: Array) -> str:
    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    data = b"\x89PNG\r\n\x1a\n"
    for kind, body in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        data += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return base64.b64encode(data).decode()
