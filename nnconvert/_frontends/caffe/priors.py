"""The SSD fork's PriorBox: the default boxes around each cell of a feature map."""

import math
from collections.abc import Sequence

from nnconvert._frontends.caffe.settings import CaffeSettings
from nnconvert._layers import activation, grid, layout, sliding
from nnconvert._layers.arithmetic import add, divide, filled, multiply
from nnconvert._layers.size import Dim
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32

_SAME_RATIO = 1e-6


def prior_box(layer: CaffeSettings, bottoms: Sequence[Value]) -> Value:
    """[1, 2, 4 * boxes], whatever the batch: the corners as fractions of the image, then their variances."""
    b, (features, image) = layer.b, bottoms
    height, width = sliding.spatial_sizes(b, features, 2)
    image_size: Sequence[Dim] = _pair(layer, "img_size", "img") or sliding.spatial_sizes(b, image, 2)
    reaches = [sign * side / 2 for box in _box_sizes(layer) for sign in (-1, 1) for side in box]
    variances = layer.numbers("variance") or [0.1]
    if len(variances) not in (1, 4):
        raise layer.bad_setting("variance")
    pixels = grid.extent(b, *image_size)
    steps = _pair(layer, "step", "step")
    step = b.vector(steps[::-1], FLOAT32) if steps else divide(b, pixels, grid.extent(b, height, width))
    centres = multiply(b, add(b, grid.cell_positions(b, height, width), layer.number("offset", 0.5)), step)
    corners = add(b, centres, layout.reshape(b, b.vector(reaches, FLOAT32), (len(reaches) // 2, 2)))
    corners = layout.reshape(b, divide(b, corners, pixels), (1, 1, -1, 4))
    if layer.flag("clip"):
        corners = activation.clip(b, corners, 0, 1)
    spread = multiply(b, filled(b, corners.shape, 1), b.vector(variances, FLOAT32))
    return layout.flatten(b, layout.concat(b, [corners, spread], 1), 2)


def _pair(layer: CaffeSettings, both: str, prefix: str) -> list[int]:
    """A height and a width, from the setting for `both` or from one for each; nothing if there is neither."""
    names = [both] * 2 if layer.has(both) else [f"{prefix}_{axis}" for axis in "hw"]
    if not any(map(layer.has, names)):
        return []
    for name in names:
        if not layer.number(name) > 0:
            raise layer.bad_setting(name)
    return [layer.get(name) for name in names]


def _box_sizes(layer: CaffeSettings) -> list[tuple[float, float]]:
    """Each box's width and height in pixels. Caffe cuts min_size and max_size down to whole numbers."""
    smaller, larger = (_whole_sizes(layer, name) for name in ("min_size", "max_size"))
    if not smaller or len(larger) not in (0, len(smaller)):
        raise layer.bad_setting("max_size" if smaller else "min_size")
    stretches = [math.sqrt(ratio) for ratio in _aspect_ratios(layer)]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(smaller):
        squares = [side, math.sqrt(side * larger[index])] if larger else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * stretch, side / stretch) for stretch in stretches]
    return sizes


def _whole_sizes(layer: CaffeSettings, name: str) -> list[int]:
    return [int(size) for size in _positive_numbers(layer, name)]


def _aspect_ratios(layer: CaffeSettings) -> list[float]:
    """Those other than 1, each once, and with `flip` followed by its inverse."""
    ratios = [1.0]
    for ratio in _positive_numbers(layer, "aspect_ratio"):
        if all(abs(ratio - earlier) >= _SAME_RATIO for earlier in ratios):
            ratios += [ratio, 1 / ratio] if layer.flag("flip", True) else [ratio]
    return ratios[1:]


def _positive_numbers(layer: CaffeSettings, name: str) -> list[float]:
    numbers = layer.numbers(name)
    if not all(0 < number < 1 << 31 for number in numbers):
        raise layer.bad_setting(name)
    return numbers
