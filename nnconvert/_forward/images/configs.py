"""How the config beside the weights wants images prepared: transformers' image processors, and timm's settings."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.folder_facts import read_json
from nnconvert._forward.images.preparation import FILTERS, Framing, Levels, Size
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

Config = dict[str, Any]
# The image processors that do nothing but the steps here; a test holds each to that.
KNOWN_PROCESSORS = (
    *("Beit", "Bit", "Blip", "CLIP", "ChineseCLIP", "ConditionalDetr", "ConvNext", "DeformableDetr", "DeiT", "Detr"),
    *("MobileNetV1", "MobileNetV2", "MobileViT", "OwlViT", "Pvt", "RTDetr", "Segformer", "Siglip", "ViT"),
)
# What old configs leave to their class: that one number is the shorter side, and that the filter is bicubic.
_BY_SHORTER_SIDE = re.compile(r"bit|convnext|.*clip|.*detr|yolos|mobilenet|mobilevit|dinov2|resnet|regnet")
_BICUBIC = re.compile(r"bit|convnext|.*clip|.*lip|[db]eit|dinov2|resnet|regnet")
_CONVNEXT_STRETCHES_FROM = 384


class Recipe(NamedTuple):
    framing: Framing
    levels: Levels
    origin: str  # the file's name
    doubt: str | None = None


def beside(contents: Contents, name: str, notes: list[str]) -> tuple[Source, Config]:
    """A JSON object in the model's folder, or above its onnx/ sub-folder; an empty one if there is none."""
    home = contents.home
    for folder in (home, home.parent) if home.name == "onnx" else (home,):
        if folder.find(name):
            config = read_json(folder / name, notes)
            return folder / name, config if isinstance(config, dict) else {}
    return home / name, {}


def read_recipe(contents: Contents, notes: list[str]) -> Recipe | None:
    model_file, model = beside(contents, "config.json", notes)
    file, config = beside(contents, "processor_config.json", notes)
    if "image_processor" in config:
        config = config["image_processor"]
    else:
        file, config = beside(contents, "preprocessor_config.json", notes)
    if not config and file.is_file() and not file.is_remote:
        with blaming(file.shown_as):
            raise UsageError("it says how images are prepared, and cannot be used. Mend it, or move it away.")
    try:
        if config and "data_config" not in config:  # transformers' wrapper around timm repeats timm's settings
            return _processor_recipe(config, str(model.get("model_type", "")), file.name)
        if timm := config.get("data_config"):
            return _timm_recipe(timm, file.name)
        file, timm = model_file, model.get("pretrained_cfg", model if "architecture" in model else {})
        return _timm_recipe(timm, file.name) if "input_size" in timm else None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        with blaming(file.shown_as):
            raise UsageError(
                f"nnconvert cannot prepare images as it says ({error}). Prepare them yourself, as a .npy."
            ) from None


def _timm_recipe(config: Config, origin: str) -> Recipe:
    """As `create_transform` for evaluation, at the size of the training."""
    crop = _size(config["input_size"][-2:])
    share, mode = config.get("crop_pct") or 0.875, config.get("crop_mode") or "center"
    size = _size([math.floor(side / share) for side in crop])
    mean, std = _levels(config["mean"]), _levels(config["std"], is_divisor=True)
    framing = Framing("cover", size, None, _filter(config.get("interpolation", "bicubic")), crop, rounds_crop=True)
    if mode == "border":
        framing = replace(framing, fit="inside", fill=tuple(round(255 * level) for level in mean))
    elif mode == "squash" or size[0] == size[1]:
        framing = replace(framing, fit="exact" if mode == "squash" else "shortest")
    return Recipe(framing, Levels(mean, std), origin)


def _processor_recipe(config: Config, model_type: str, origin: str) -> Recipe:
    named = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    kind = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named) or model_type
    kind = re.sub(r"[-_]", "", kind.lower())
    gain = 255 * float(config.get("rescale_factor") or 1 / 255) if config.get("do_rescale", True) else 255
    levels = Levels(gain=round(gain, 9), is_bgr=bool(config.get("do_flip_channel_order")))
    if config.get("do_normalize", "image_mean" in config and kind != "mobilevit"):
        mean = tuple(level / gain for level in _levels(config["image_mean"]))
        std = tuple(level / gain for level in _levels(config["image_std"], is_divisor=True))
        levels = replace(levels, mean=mean, std=std, gain=1)
    doubt = None
    if kind not in map(str.lower, KNOWN_PROCESSORS) or config.get("pad_size"):
        doubt = f"{named or 'its image processor'} may take further steps, which nnconvert does not know"
    return Recipe(_processor_framing(config, kind), levels, origin, doubt)


def _processor_framing(config: Config, kind: str) -> Framing:
    resample = config.get("resample")
    framing = Framing(filter=_filter((3 if _BICUBIC.match(kind) else 2) if resample is None else resample))
    if config.get("crop_size") and config.get("do_center_crop", True):
        framing = replace(framing, crop=_size(config["crop_size"]))
    if not config.get("do_resize", True):
        return framing
    size = config["size"]
    if isinstance(size, int) and (_BY_SHORTER_SIDE.match(kind) or config.get("max_size")):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or not size.get("shortest_edge"):
        return replace(framing, fit="exact", size=_size(size))
    side = _size(size["shortest_edge"])
    if config.get("crop_pct") and side[0] >= _CONVNEXT_STRETCHES_FROM:
        return replace(framing, fit="exact", size=side)
    if config.get("crop_pct"):
        return replace(framing, fit="shortest", size=_size(int(side[0] / config["crop_pct"])), crop=side)
    longest = _size(size["longest_edge"])[0] if size.get("longest_edge") else None
    return replace(framing, fit="shortest", size=side, longest=longest)


def _size(value: Any) -> Size:
    sides: Any = [value.get("height"), value.get("width")] if isinstance(value, dict) else value
    height, width = [sides] * 2 if isinstance(sides, int) else sides
    if not all(isinstance(side, int) and side > 0 for side in (height, width)):
        raise ValueError(f"the size {str(value)[:60]}")
    return height, width


def _filter(value: object) -> str:
    name = FILTERS[value] if isinstance(value, int) and value in range(len(FILTERS)) else value
    if name not in FILTERS:
        raise ValueError(f"the filter {str(value)[:60]}")
    return str(name)


def _levels(value: Any, *, is_divisor: bool = False) -> tuple[float, ...]:
    levels = tuple(map(float, value if isinstance(value, list) else [value]))
    if not levels or not all(map(math.isfinite, levels)) or (is_divisor and 0 in levels):
        raise ValueError(f"the mean or std {str(value)[:60]}")
    return levels
