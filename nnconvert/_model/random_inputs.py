"""The seeded values that a model is tried on."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape

# Standard normal, or even between 0 and 1, or between 0 and 255.
Spread = Literal["normal", "unit", "pixel"]
SPREADS: tuple[Spread, ...] = ("normal", "unit", "pixel")


def random_inputs(
    ports: Sequence[Port], shapes: Sequence[Shape] | None = None, seed: int = 0, spread: Spread = "normal"
) -> list[Array]:
    """Floats, and indices within their range. By default at the ports' own shapes."""
    generator = np.random.default_rng(seed)

    def values(port: Port, shape: Shape) -> Array:
        if port.draw:
            return np.asarray(port.draw(generator, shape))
        if port.index_range or port.dtype.kind != "float":
            lowest, highest = port.index_range or (0, 1)
            indices = generator.integers(lowest, highest, shape, endpoint=True)
            return np.sort(indices)[::-1] if len(shape) == 1 else indices  # lengths are packed longest first
        if spread == "normal":
            return generator.standard_normal(shape, np.float32)
        return generator.random(shape, np.float32) * (255 if spread == "pixel" else 1)

    pairs = zip(ports, shapes or [port.shape for port in ports], strict=True)
    return [np.array(values(port, shape), numpy_dtype(port.dtype), order="C") for port, shape in pairs]
