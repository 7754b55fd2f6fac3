"""The names that torchvision's detectors have today, for tensors saved before 0.13, as its COCO weights were."""

import re
from collections.abc import Collection

_WRAPPED = re.compile(r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$")
_PROPOSALS = re.compile(r"(rpn\.head\.conv)\.(weight|bias)$")
_MASKS = re.compile(r"mask_head\.mask_fcn(\d)\.(weight|bias)$")
_RETINA = re.compile(r"((?:classification|regression)_head\.conv)\.([0246])\.(weight|bias)$")


def current_names(names: Collection[str]) -> dict[str, str]:
    """Each name's spelling of today, which for most is the same."""
    if not any("fpn." in name and _WRAPPED.search(name) for name in names):
        return {name: name for name in names}
    is_retina = not any(name.endswith("classification_head.conv.1.weight") for name in names)  # FCOS has a norm there

    def current(name: str) -> str:
        name = _PROPOSALS.sub(r"\1.0.0.\2", _WRAPPED.sub(r"\1.0.\2", name))
        name = _MASKS.sub(lambda found: f"mask_head.{int(found[1]) - 1}.0.{found[2]}", name)
        return _RETINA.sub(lambda found: f"{found[1]}.{int(found[2]) // 2}.0.{found[3]}", name) if is_retina else name

    return {name: current(name) for name in names}
