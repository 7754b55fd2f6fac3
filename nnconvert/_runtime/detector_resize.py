"""Has a trace of torchvision's detectors resize a picture as PyTorch does.

Traced, they work out the new size in float32, so that 800 pixels scaled to 320 become 319.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nnconvert._runtime.replacing import replacing

_MODULE, _FUNCTION = "torchvision.models.detection.transform", "_resize_image_and_masks"


def exact_resizing() -> AbstractContextManager[None]:
    original = getattr(sys.modules.get(_MODULE), _FUNCTION, None)
    if original is None:
        return nullcontext()

    def resize(image: torch.Tensor, shortest: int, longest: int, target: Any = None, fixed_size: Any = None) -> Any:
        if fixed_size is None and target is None:
            sides = torch._shape_as_tensor(image)[-2:].double()
            limits = torch.tensor([shortest, longest], dtype=torch.float64)
            scales = limits / torch.cat([sides.min(0, keepdim=True)[0], sides.max(0, keepdim=True)[0]])
            new_sides = (sides * scales.min(0, keepdim=True)[0]).long()
            fixed_size = new_sides[1], new_sides[0]
        return original(image, shortest, longest, target, fixed_size)

    return replacing(sys.modules[_MODULE], _FUNCTION, resize)
