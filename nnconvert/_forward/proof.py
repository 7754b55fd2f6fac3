"""What a verification established."""

from dataclasses import dataclass

from nnconvert._model.tensor import Shape

MATCHES_PYTORCH = "matches PyTorch"
MATCHES_REFERENCE = "matches your reference"
RUNS = "runs with the predicted shapes; numbers not compared"


@dataclass(frozen=True)
class Proof:
    wording: str
    input_shapes: list[list[Shape]]  # for each run on random values
    layers_compared: int
    error: float | None  # the outputs' largest, as a share of their largest value
    device: str
