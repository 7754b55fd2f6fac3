"""Layers that reshape, pad, crop and resize."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nnconvert._frontends.keras.core import unchanged
from nnconvert._frontends.keras.settings import KerasSettings, Rule
from nnconvert._layers import channels_last, expect, layout, pad, resize, sliding
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Value
from nnconvert._model.dtype import FLOAT32

_METHODS: dict[str, resize.Mode] = {"nearest": "nearest-exact", "bilinear": "linear"}


def _flatten(layer: KerasSettings, x: Value) -> Value:
    b, is_last = layer.b, layer.is_channels_last
    if x.rank == 1:
        return layout.unsqueeze(b, x, 1)
    return layout.flatten(b, x if is_last else channels_last.last(b, x), 1)


def _reshape(layer: KerasSettings, x: Value) -> Value:
    return layout.reshape(layer.b, x, (*x.shape[:1], *layer.integers("target_shape", least=-1)))


def permute(layer: KerasSettings, x: Value, order: Sequence[int], setting: str) -> Value:
    if sorted(order) != list(range(len(order))):
        raise layer.bad_setting(setting)
    return layout.transpose(layer.b, x, order)


def _repeat_vector(layer: KerasSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 2)
    return layout.repeat(layer.b, x, 1, layer.count("n"))


def margins(layer: KerasSettings, name: str, count: int) -> list[tuple[int, int]]:
    """(before, after) for each of `count` axes."""
    stored = layer.get(name)
    is_one_pair = count == 1 and isinstance(stored, list) and len(stored) == 2
    pairs = []
    for item in [stored] if is_one_pair else layer.items(name, count):
        match [item, item] if isinstance(item, int) else item:
            case [int(before), int(after)] if min(before, after) >= 0 and max(before, after) < 1 << 31:
                pairs.append((before, after))
            case _:
                raise layer.bad_setting(name)
    return pairs


def _zero_padding(count: int, layer: KerasSettings, x: Value) -> Value:
    return layer.on_maps(x, count, lambda x: pad.pad(layer.b, x, margins(layer, "padding", count)))


def _cropping(count: int, layer: KerasSettings, x: Value) -> Value:
    cuts = [(-before, -after) for before, after in margins(layer, "cropping", count)]
    return layer.on_maps(x, count, lambda x: pad.pad(layer.b, x, cuts))


def _up_sampling(count: int, layer: KerasSettings, x: Value) -> Value:
    b, factors = layer.b, layer.integers("size", count)
    options: dict[str, Any] = {
        "mode": "nearest",
        "nearest_mode": "floor",
        "coordinate_transformation_mode": "asymmetric",
    }
    if layer.choice("interpolation", _METHODS, "nearest") == "bilinear":
        if layer.module.attributes["keras_version"] == "2.2.4-tf":
            raise b.unsupported("TensorFlow 1 and 2 interpolate differently, and both call their Keras 2.2.4-tf")
        is_asymmetric = layer.is_standalone or layer.is_before(2, 2)
        options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric" if is_asymmetric else "half_pixel"}

    def apply(x: Value) -> Value:
        shape = (*x.shape[:2], *resize.scaled_sizes(b, x, factors))
        return b.emit("Resize", x, None, b.vector([1, 1, *factors], FLOAT32), shape=shape, **options)

    return layer.on_maps(x, count, apply)


def resized(layer: KerasSettings, maps: Value, sizes: Sequence[int], setting: str = "interpolation") -> Value:
    """Keras's backends agree on these two methods only."""
    return resize.resize_to(layer.b, maps, sizes, _METHODS[layer.choice(setting, _METHODS, "bilinear")])


def _target(layer: KerasSettings) -> tuple[int, int]:
    layer.ignore("bounding_box_format")
    return layer.count("height"), layer.count("width")


def _middle(b: Builder, maps: Value, sizes: Sequence[int]) -> Value:
    for axis, size in enumerate(sizes, 2):
        maps = layout.narrow(b, maps, axis, (maps.shape[axis] - size) // 2, size)
    return maps


def _cropped_and_resized(layer: KerasSettings, maps: Value) -> Value:
    """The largest middle part that has the target's aspect ratio, resized to the target."""
    b, (new_height, new_width) = layer.b, _target(layer)
    height, width = b.pin(*sliding.spatial_sizes(b, maps, 2))
    sizes = min(height, max(width * new_height // new_width, 1)), min(width, max(height * new_width // new_height, 1))
    return resized(layer, _middle(b, maps, sizes), (new_height, new_width))


def _resizing(layer: KerasSettings, x: Value) -> Value:
    layer.ignore("fill_mode", "fill_value")  # they serve pad_to_aspect_ratio, which is refused
    if layer.flag("crop_to_aspect_ratio"):
        return layer.on_maps(x, 2, partial(_cropped_and_resized, layer))
    return layer.on_maps(x, 2, lambda maps: resized(layer, maps, _target(layer)))


def _center_crop(layer: KerasSettings, x: Value) -> Value:
    def apply(maps: Value) -> Value:
        sizes = layer.b.pin(*sliding.spatial_sizes(layer.b, maps, 2))
        fits = all(size >= wanted for size, wanted in zip(sizes, _target(layer), strict=True))
        return _middle(layer.b, maps, _target(layer)) if fits else _cropped_and_resized(layer, maps)

    return layer.on_maps(x, 2, apply)


def _random_crop(layer: KerasSettings, x: Value) -> Value:
    if not layer.is_before(3, 8):
        return unchanged(layer, x)
    if layer.is_before(2, 15) or not layer.is_before(3):
        raise layer.b.unsupported("what it does outside training is known only for Keras 2.15 on, and 3.8 on")
    layer.refuse_training()
    return layer.on_maps(x, 2, partial(_cropped_and_resized, layer))


LAYERS: dict[str, Rule] = {
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": lambda layer, x: permute(layer, x, (0, *layer.integers("dims")), "dims"),
    "RepeatVector": _repeat_vector,
    **{f"ZeroPadding{count}D": partial(_zero_padding, count) for count in (1, 2, 3)},
    **{f"Cropping{count}D": partial(_cropping, count) for count in (1, 2, 3)},
    **{f"UpSampling{count}D": partial(_up_sampling, count) for count in (1, 2, 3)},
    "Resizing": _resizing,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
}
