"""The names that torchvision's detectors have today, for tensors saved before 0.13, as its COCO weights were."""

import re
from collections.abc import Collection

_WRAPPED = r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$"
_PROPOSALS = r"(rpn\.head\.conv)\.(weight|bias)$"
_MASKS = r"mask_head\.mask_fcn(\d)\.(weight|bias)$"
_RETINA = r"((?:classification|regression)_head\.conv)\.([0246])\.(weight|bias)$"


def current_names(names: Collection[str]) -> dict[str, str]:
    """Each name's spelling of today, which for most is the same."""
    if not any("fpn." in name and re.search(_WRAPPED, name) for name in names):
        return {name: name for name in names}
    is_retina = not any(name.endswith("classification_head.conv.1.weight") for name in names)  # FCOS has a norm there

    def current(name: str) -> str:
        name = re.sub(_PROPOSALS, r"\1.0.0.\2", re.sub(_WRAPPED, r"\1.0.\2", name))
        name = re.sub(_MASKS, lambda found: f"mask_head.{int(found[1]) - 1}.0.{found[2]}", name)
        return (
            re.sub(_RETINA, lambda found: f"{found[1]}.{int(found[2]) // 2}.0.{found[3]}", name) if is_retina else name
        )

    return {name: current(name) for name in names}
