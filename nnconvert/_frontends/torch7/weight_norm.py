"""nn.WeightNorm saves a direction `v` and a length `g` for each output, in place of its child's weight."""

import math
from collections.abc import Iterator

from nnconvert._frontends.torch7.settings import Torch7Settings
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

_EPS = 1e-4  # under the root


def normalized_weight(layer: Torch7Settings) -> Tensor:
    directions, lengths = layer.tensor("v"), layer.tensor("g")
    shape, output_axis = layer.sizes("viewOut"), layer.count("outputDim") - 1  # viewOut has the outputs first
    if math.prod(shape) != directions.numel or shape[:1] != (lengths.numel,) or output_axis >= len(shape):
        raise layer.b.unsupported("its v, g and viewOut do not fit together")

    def produce() -> Iterator[Bytes]:
        from nnconvert._model.arrays import array_bytes, to_array

        rows = to_array(directions).astype("float32", copy=False).reshape(lengths.numel, -1)
        norms = ((rows * rows).sum(axis=1) + _EPS) ** 0.5
        rows *= (to_array(lengths).reshape(-1) / norms)[:, None]
        yield array_bytes(rows)

    order = list(range(1, len(shape)))
    order.insert(output_axis, 0)
    return Tensor.computed(FLOAT32, shape, produce).permute(order)
