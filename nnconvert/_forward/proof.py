"""What a verification established."""

from dataclasses import dataclass
from typing import Literal

from nnconvert._model.tensor import Shape

Level = Literal["torch", "keras", "reference", "shapes"]
WORDINGS: dict[Level, str] = {
    "torch": "matches PyTorch",
    "keras": "matches Keras",
    "reference": "matches your reference",
    "shapes": "runs with the predicted shapes; numbers not compared",
}


@dataclass(frozen=True)
class Proof:
    wording: str
    input_shapes: list[list[Shape]]  # for each run on random values
    layers_compared: int
    error: float | None  # the outputs' largest, as a share of their largest value
    device: str
    level: Level = "shapes"
