"""Writes a model's output as an image."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._formats.write.output import Stage
from nnconvert._forward.batches import Batch
from nnconvert._forward.images import CHANNELS, Images, LevelFlags
from nnconvert._forward.images.preparation import Levels
from nnconvert._model.arrays import Array, to_array
from nnconvert._ops.run.outputs import sample_of
from nnconvert._ops.run.sample_axis import Output
from nnconvert._wording import shape_text

# A value may pass black or white by this much before it counts as cut off.
_ROUNDING = 1
_JPEG_QUALITY = 95


class Pictures:
    """The file at `path` for one sample. Several get its name with their number and their input's name."""

    def __init__(self, stage: Stage, path: Path, notes: list[str]) -> None:
        self._stage, self._path, self._notes = stage, path, notes
        self._levels, self._input_channels, self._samples = Levels(), 0, 1
        self._count = self._values = self._cut_off = 0

    def expect(self, samples: int, images: Images | None, flags: LevelFlags) -> None:
        """The output is taken to be on the scale of the input images, or else on that of the flags."""
        self._samples = samples
        self._levels, self._input_channels = (images.levels, images.channels) if images else (flags.over(Levels()), 0)

    @property
    def name(self) -> Path:
        return self._path if self._samples == 1 else self._path.with_stem(f"{self._path.stem}-*")

    def add(self, batch: Batch, outputs: list[Output]) -> None:
        if len(outputs) > 1:
            self._notes.append(f"the picture is the first of {len(outputs)} outputs; --take-output picks another")
        for sample, block in enumerate(batch.blocks):
            self._write(block.stem, to_array(sample_of(outputs[0], sample, len(batch.blocks))))

    def _write(self, stem: str, values: Array) -> None:
        from PIL import Image

        pixels = self._pixels(_channels_last(values))
        self._values += pixels.size
        self._cut_off += pixels.size - int(((pixels >= -_ROUNDING) & (pixels <= 255 + _ROUNDING)).sum())
        rounded = np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)
        number = f"-{self._count:06}-{stem}" if self._samples > 1 else ""
        path = self._stage.path(f"{self._path.stem}{number}{self._path.suffix}")
        image = Image.fromarray(rounded[..., 0] if rounded.shape[2] == 1 else rounded)
        if image.mode == "RGBA" and path.suffix.lower() in (".jpg", ".jpeg", ".jfif", ".ppm", ".pgm"):
            raise UsageError(f"the output has four channels, which {path.suffix} cannot hold. Name a .png with -o.")
        options: dict[str, Any] = {"quality": _JPEG_QUALITY} if path.suffix.lower() in (".jpg", ".jpeg") else {}
        image.save(path, **options)
        self._count += 1

    def _pixels(self, values: Array) -> Array:
        if values.dtype.kind in "iu":
            self._notes.append("the picture holds the output's whole numbers as they are")
            return Levels(gain=255, is_bgr=self._levels.is_bgr).undone(values)
        levels = self._levels
        if self._input_channels not in (0, values.shape[2]):  # a mask or a depth map is not in the input's colours
            levels = replace(levels, mean=(0,), std=(1,), gain=1)
        self._notes.append(f"the picture takes the output for {levels}")
        return levels.undone(values)

    def finish(self) -> None:
        if self._cut_off:
            self._notes.append(
                f"{self._cut_off / self._values:.1%} of the picture's values lay past black or white, or were NaN. "
                "For the values themselves, write a .npy"
            )


def _channels_last(values: Array) -> Array:
    match values.shape:
        case (1, _, _, _):
            return _channels_last(values[0])
        case (height, width) if min(height, width) > 1:
            return values[..., None]
        case (channels, _, _) if channels in CHANNELS:
            return values.transpose(1, 2, 0)
        case (_, _, channels) if channels in CHANNELS:
            return values
    raise UsageError(
        f"a sample's output is {shape_text(values.shape)}, which is no picture of 1, 3 or 4 channels. Write a .npy."
    )
