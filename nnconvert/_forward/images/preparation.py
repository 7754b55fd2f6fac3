"""The steps from a decoded image to a model's input, with the roundings of transformers and timm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._model.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # height, width
# By Pillow's number for each.
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_MOST_PIXELS = 1 << 27


@dataclass(frozen=True)
class Framing:
    """How an image gets its size: a resize, then a crop of its centre."""

    # 'exact' stretches. 'shortest' sets the shorter side, 'cover' and 'inside' fit a box; these keep the proportions.
    fit: Literal["none", "exact", "shortest", "cover", "inside"] = "none"
    size: Size = (0, 0)
    longest: int | None = None  # a limit on the longer side, for 'shortest'
    filter: str = "bilinear"
    crop: Size | None = None
    rounds_crop: bool = False  # torchvision rounds an odd margin to the even side, and transformers rounds it down
    fill: tuple[float, ...] = (0,)  # of a border, from 0 to 255

    @property
    def result(self) -> Size | None:
        """The size of every image, if they all get the same."""
        return self.crop or (self.size if self.fit == "exact" else None)

    def ending_at(self, size: Size) -> "Framing":
        """The same view of the image, at another size."""
        if not self.crop or self.fit == "none":
            return replace(self, fit="exact", size=size, crop=None)
        height, width = (-(-resized * new // old) for resized, new, old in zip(self.size, size, self.crop, strict=True))
        fit = "cover" if self.fit == "shortest" and height != width else self.fit
        return replace(self, fit=fit, size=(height, width), longest=None, crop=size)

    def resized(self, height: int, width: int) -> Size:
        if self.fit in ("none", "exact"):
            return self.size if self.fit == "exact" else (height, width)
        if self.fit != "shortest":
            ratio = (max if self.fit == "inside" else min)(height / self.size[0], width / self.size[1])
            return round(height / ratio), round(width / ratio)
        short, long = sorted((height, width))
        goal: float = self.size[0]
        if self.longest and long / short * goal > self.longest:
            goal = self.longest * short / long
        if round(goal) != short:
            short, long = round(goal), int(goal * long / short)
        return (long, short) if width < height else (short, long)

    def __str__(self) -> str:
        box = f"{self.size[0]}x{self.size[1]}"
        limit = f", the longer at most {self.longest}" if self.longest else ""
        resize = {
            "none": "not resized",
            "exact": f"resized to {box} ({self.filter})",
            "shortest": f"shorter side to {self.size[0]}{limit} ({self.filter})",
            "cover": f"resized to cover {box} ({self.filter})",
            "inside": f"resized to fit {box} ({self.filter})",
        }[self.fit]
        return f"{resize}, centre {self.crop[0]}x{self.crop[1]}" if self.crop else resize


@dataclass(frozen=True)
class Levels:
    """A value x from 0 to 1 becomes (x - mean) / std * gain. `mean` and `std` are in the model's channel order."""

    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    gain: float = 1
    is_bgr: bool = False

    def applied(self, pixels: Array) -> Array:
        """`pixels` are from 0 to 255, with their channels last."""
        self._require_channels(pixels.shape[-1])
        values = self._reordered(pixels).astype(np.float64)
        return (values * self.gain / 255 - np.multiply(self.mean, self.gain)) / self.std

    def undone(self, values: Array) -> Array:
        self._require_channels(values.shape[-1])
        return self._reordered((values.astype(np.float64) / self.gain * self.std + self.mean) * 255)

    def _reordered(self, pixels: Array) -> Array:
        return pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]] if self.is_bgr and pixels.shape[-1] > 1 else pixels

    def _require_channels(self, channels: int) -> None:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise UsageError(f"the model's images have {channels} channel(s). Give --mean and --std one number each.")

    def __str__(self) -> str:
        if not any(self.mean) and set(self.std) == {1}:
            return f"values from 0 to {self.gain:g}"
        gain = "" if self.gain == 1 else f" * {self.gain:g}"
        return f"(x - {_numbers(self.mean)}) / {_numbers(self.std)}{gain} for x from 0 to 1"


def framed(image: "Image", framing: Framing) -> Array:
    """The pixels at their new size, with their channels last."""
    height, width = (max(side, 1) for side in framing.resized(image.height, image.width))
    if max(height * width, math.prod(framing.crop or ())) > max(_MOST_PIXELS, image.height * image.width):
        raise UsageError(f"it would have too many pixels once prepared ({framing}). Give a size with --input-shape.")
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), FILTERS.index(framing.filter))))
    if image.mode == "F":  # a filter overshoots, which 8 bits cut off by themselves
        pixels = pixels.clip(0, 255)
    return pixels if framing.crop is None else _centre(pixels, framing.crop, framing)


def _centre(pixels: Array, size: Size, framing: Framing) -> Array:
    """A crop, or a border on a side that is too short."""
    canvas = np.empty((*size, max(pixels.shape[2], len(framing.fill))), np.float32)
    canvas[...] = framing.fill
    sources, targets = [], []
    for has, wants in zip(pixels.shape, size, strict=False):
        margin, length = (has - wants) / 2, min(has, wants)
        start = math.floor(margin) if not framing.rounds_crop else round(margin) if margin > 0 else math.ceil(margin)
        sources.append(slice(max(start, 0), max(start, 0) + length))
        targets.append(slice(max(-start, 0), max(-start, 0) + length))
    canvas[tuple(targets)] = pixels[tuple(sources)]
    return canvas


def _numbers(values: Sequence[float]) -> str:
    texts = [f"{value:.4g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
