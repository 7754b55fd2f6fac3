"""Images as a run's samples: prepared as the config or the flags say, in the layout that the model takes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnconvert._errors import UsageError, blaming
from nnconvert._forward.images.configs import read_recipe
from nnconvert._forward.images.files import decoded
from nnconvert._forward.images.preparation import Framing, Levels, Size, framed
from nnconvert._forward.onnx_model import axes_text
from nnconvert._forward.samples import Block
from nnconvert._frontends.facts import pixel_range
from nnconvert._model.arrays import Array, from_array
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape

Numbers = str | float | Sequence[float] | None
CHANNELS = (1, 3, 4)


class LevelFlags(NamedTuple):
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    pixel_range: int | None
    bgr: bool

    def over(self, levels: Levels) -> Levels:
        """Any of the three numeric flags replaces all three of `levels`."""
        if self.mean or self.std or self.pixel_range:
            return Levels(self.mean or (0,), self.std or (1,), self.pixel_range or 1, self.bgr or levels.is_bgr)
        if self.bgr and not levels.is_bgr:
            return replace(levels, mean=levels.mean[::-1], std=levels.std[::-1], is_bgr=True)
        return levels


def parse_levels(mean: Numbers, std: Numbers, pixel_range: int | None, bgr: bool) -> LevelFlags:
    if pixel_range not in (None, 1, 255):
        raise UsageError(f"--pixel-range takes 1 or 255, not {pixel_range}.")
    flags = LevelFlags(_fractions(mean, "--mean"), _fractions(std, "--std"), pixel_range, bgr)
    if 0 in (flags.std or ()):
        raise UsageError("the values are divided by --std, so it cannot be 0.")
    return flags


def _fractions(given: Numbers, flag: str) -> tuple[float, ...] | None:
    if given is None:
        return None
    parts = re.split(r"\s*[,;]\s*|\s+", given.strip(" ()[],")) if isinstance(given, str) else np.ravel(given).tolist()
    try:
        numbers = tuple(map(float, parts))
    except ValueError:
        numbers = ()
    if len(numbers) not in CHANNELS:
        raise UsageError(f"{flag} takes one number, or one for each channel, such as 0.485,0.456,0.406; not {given!r}.")
    if not all(0 <= number <= 1 for number in numbers):
        raise UsageError(f"{flag} is on a scale from 0 to 1, even with --pixel-range 255. Divide {given} by 255.")
    return numbers


class _Layout(NamedTuple):
    order: str  # 'chw', 'hwc', 'hw', or 'flat' for a grey square in one row
    channels: int
    size: tuple[int | None, int | None]  # where the model fixes it


class Images:
    """Makes samples of image files, once `fit` has seen the model."""

    def __init__(self, checkpoint: Checkpoint, flags: LevelFlags, notes: list[str]) -> None:
        self._recipe, self._flags, self._notes = read_recipe(checkpoint.contents, notes), flags, notes
        self._framing = self._recipe.framing if self._recipe else Framing()
        root = checkpoint.stored_module
        self._own_range = pixel_range(root)
        self.levels = flags.over(self._recipe.levels if self._recipe else Levels(gain=self._own_range or 1))
        self._layout = _Layout("chw", 3, (None, None))
        declared = root.inputs if root else ()
        self._declared = [each.shape[1:] for each in declared if each.shape]  # the size that the net is meant for

    @property
    def channels(self) -> int:
        return self._layout.channels

    def shape_of(self, path: Path) -> Shape:
        """That of a batch of this image, for a model that suggests none."""
        return (1, *self._sample(path).shape)

    def fit(self, ports: Sequence[Port], typed: Shape | None, can_change_size: bool) -> None:
        """Settles the layout and the size, and says what will be done."""
        if len(ports) != 1:
            raise UsageError(f"the model has {len(ports)} inputs, and an image is one. Save each sample as an .npz.")
        self._layout = _layout(typed or (ports[0].shape if ports[0].shape[1:] in self._declared else ports[0].axes))
        height, width = self._layout.size
        is_settled = self._recipe and can_change_size and not typed
        if height and width and not is_settled and self._framing.result != (height, width):
            self._framing = self._framing.ending_at((height, width))
        if ports[0].dtype.kind in ("int", "uint") and not any(self._flags[:3]):
            self.levels = Levels(gain=255, is_bgr=self.levels.is_bgr)
        self._describe()

    def _describe(self) -> None:
        colours = "grey" if self.channels == 1 else ("BGRA" if self.levels.is_bgr else "RGBA")[: self.channels]
        steps = f"{self._framing}, {colours}{' last' * (self._layout.order == 'hwc')}, {self.levels}"
        if self._recipe:
            origin = f"{self._recipe.origin} and the flags say" if any(self._flags) else f"{self._recipe.origin} says"
            self._notes += filter(None, [f"images prepared as {origin}: {steps}", self._recipe.doubt])
        elif any(self._flags):
            self._notes.append(f"images prepared: {steps}")
        elif self._own_range:
            self._notes.append(f"images prepared: {steps}, which the model's first layers scale")
        else:
            advice = "No config says what the model expects: see --mean, --std, --pixel-range and --bgr"
            self._notes.append(f"images prepared: {steps}. {advice}")

    def block(self, path: Path) -> Block:
        tensor = from_array(self._sample(path)[None])
        return Block(str(path), path.stem, [tensor], 1, [tensor.shape[1:]])

    def _sample(self, path: Path) -> Array:
        order, channels, (height, width) = self._layout
        with blaming(path):
            image = decoded(path, channels, self._notes)
            framing = self._framing
            if not self._recipe and bool(height) != bool(width):  # as for a line of text
                scale = height / image.height if height else (width or 0) / image.width
                size: Size = (max(round(image.height * scale), 1), max(round(image.width * scale), 1))
                framing = framing.ending_at(size)
            pixels = framed(image, framing)
        if pixels.shape[2] < channels:  # a grey image of 16 bits
            pixels = np.dstack([*[pixels] * 3, np.full_like(pixels, 255)])[..., :channels]
        values = self.levels.applied(pixels).astype(np.float32)
        return {"chw": values.transpose(2, 0, 1), "hwc": values, "hw": values[..., 0]}.get(order, values.reshape(-1))


def _layout(axes: Sequence[int | str | None]) -> _Layout:
    match [size if isinstance(size, int) else None for size in axes]:
        case [_, int(channels), height, width] if channels in CHANNELS:
            return _Layout("chw", channels, (height, width))
        case [_, height, width, int(channels)] if channels in CHANNELS:
            return _Layout("hwc", channels, (height, width))
        case [_, None, height, width]:
            return _Layout("chw", 3, (height, width))
        case [batch, int(height), int(width)] if batch != 3 and min(height, width) > max(CHANNELS):
            return _Layout("hw", 1, (height, width))
        case [_, int(length)] if math.isqrt(length) ** 2 == length:
            return _Layout("flat", 1, (math.isqrt(length), math.isqrt(length)))
    raise UsageError(
        f"the model takes {axes_text(axes)}, which is no batch of images with 1, 3 or 4 channels. "
        "Give a .npy, or the right shape with --input-shape."
    )
