"""Picks the settings that are worth showing from a module's fields."""

from typing import Any

from nnconvert._formats.parsing.layer_names import pop_window

_CHANNELS = ("nInputPlane", "nOutputPlane", "inputFrameSize", "outputFrameSize")
_NOT_SETTINGS = frozenset(
    {
        "train", "name", "output", "gradInput", "numElements", "nelement", "batchsize", "iSize", "iwidth", "iheight",
        "itime", "inputSize", "outputSize", "outSize", "offsets", "verbose", "fastest_mode", "input_offset",
        "output_offset", "weight_offset", "bias_offset", "extraBufferSizeInBytes", "prev_batch_size", "prev_N",
    }
)  # fmt: skip
_GOES_WITHOUT_SAYING = {
    "inplace": False, "ceil_mode": False, "stochastic_inference": False, "sizeAverage": False, "groups": 1,
    "affine": True, "divide": True, "count_include_pad": True, "squeeze": True, "v2": True, "threshold": 0, "val": 0,
}  # fmt: skip
_LONGEST_LIST = 8
_LONGEST_TEXT = 80


def options_of(fields: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in sorted(fields.items())
        if not name.startswith("_")
        and name not in _NOT_SETTINGS
        and _is_plain(value)
        and value != _GOES_WITHOUT_SAYING.get(name)
    }
    if "modules" in fields:
        settings.pop("size", None)  # Concat's last output size
    channels = {name: settings.pop(name) for name in _CHANNELS if name in settings}
    window = pop_window(settings)
    return channels | window | settings


def _is_plain(value: object, levels: int = 2) -> bool:
    if isinstance(value, list):
        return levels > 0 and 0 < len(value) <= _LONGEST_LIST and all(_is_plain(item, levels - 1) for item in value)
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT)
