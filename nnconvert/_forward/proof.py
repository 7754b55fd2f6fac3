"""What a verification established."""

from dataclasses import dataclass
from typing import Literal

from nnconvert._model.brief import brief
from nnconvert._model.tensor import Shape

Level = Literal["torch", "keras", "reference", "original", "shapes"]
WORDINGS: dict[Level, str] = {
    "torch": "matches PyTorch",
    "keras": "matches Keras",
    "reference": "matches your reference",
    "original": "matches the original",
    "shapes": "runs with the predicted shapes; numbers not compared",
}


@brief
@dataclass(frozen=True)
class Proof:
    wording: str
    input_shapes: list[list[Shape]]  # for each run on random values
    layers_compared: int
    error: float | None  # the outputs' largest, as a share of their largest value
    device: str
    level: Level = "shapes"


@brief
@dataclass(frozen=True)
class Changes:
    """What the passes did. The errors are against the model before them, and None if it was not compared."""

    passes: list[str]
    nodes_before: int
    nodes: int
    bytes_before: int
    error: float | None = None  # the outputs' largest, as a share of their largest value
    rms_error: float | None = None  # as a share of their root mean square
    top_agreement: float | None = None  # the share of the samples that keep their top class
    samples: int = 0
