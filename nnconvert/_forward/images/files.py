"""Image files: finding them in a folder, and decoding them to what a viewer shows."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnconvert._errors import UnreadableError, UsageError, blaming
from nnconvert._formats.damage import MALFORMED
from nnconvert._model.source import Source
from nnconvert._wording import listing

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
# Pillow knows many more, and hands some of those to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
_MARKS = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|BM....\0{4}|GIF8[79]a|II[*+]\0|MM\0[*+]|....ftypavi|P[1-6]\s+[#\d]", re.DOTALL
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE_16 = 0xFFFF


def is_image(path: Path) -> bool:
    """By its content; or by its name, so that a broken one is reported as an image."""
    head = Source(path).head
    return bool(_MARKS.match(head)) or (path.suffix.lower() in SUFFIXES and not head.startswith((b"\x93NUMPY", b"PK")))


def images_in(folder: Path, notes: list[str]) -> list[Path]:
    """A folder's images by name or, if it has none itself, those of all folders below it."""
    for pattern in ("*", "**/*"):
        entries = [path for path in sorted(folder.glob(pattern)) if not _is_hidden(path.relative_to(folder))]
        images = [path for path in entries if path.suffix.lower() in SUFFIXES and path.is_file()]
        if images:
            used = {place for path in images for place in (path, *path.parents)}
            if others := [str(path.relative_to(folder)) for path in entries if path not in used]:
                notes.append(f"{folder} also holds {listing(others, 3)}; only its images were taken")
            return images
    with blaming(folder):
        raise UsageError(f"this folder holds no image ({listing(SUFFIXES[:4])}..). Name other inputs one by one.")


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def decoded(path: Path, channels: int, notes: list[str]) -> "Image":
    """The image upright, with values from 0 to 255: in the mode of `channels`, or as floats where it has more bits."""
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

    with blaming(path), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_FORMATS) as stored:
                if getattr(stored, "is_animated", False) and stored.format != "MPO":  # a camera's JPEG with a preview
                    notes.append("of an image with several frames, the first was taken")
                if stored.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
                    notes.append("turned upright as the EXIF orientation says")
                return _in_mode(ImageOps.exif_transpose(stored), channels, notes)
        except Image.DecompressionBombError:
            raise UnreadableError("this image has more pixels than Pillow's limit. Scale it down first.") from None
        except UnidentifiedImageError:
            raise UnreadableError(f"this is no image that nnconvert reads: {', '.join(_FORMATS)}.") from None
        except (OSError, SyntaxError, EOFError, RuntimeError, *MALFORMED) as error:  # each decoder has its own
            raise UnreadableError(f"this image cannot be decoded: {error}. Save or copy it again.") from None


def _in_mode(image: "Image", channels: int, notes: list[str]) -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # `convert` would cut these off at 255
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else _WHITE_16
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableError(f"its values do not lie between 0 and {white:,}. Prepare it as a .npy instead.")
        notes.append(f"of an image with more than 8 bits, {white:,} was taken for white")
        return Image.fromarray(values * np.float32(255 / white))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if channels != len("RGBA") and image.getchannel("A").getextrema()[0] != 255:
            notes.append("transparent parts were laid over white")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(_MODES[channels])
