"""The grid of cells over which a detector lays its boxes. It is right at every input size."""

from nnconvert._layers import layout
from nnconvert._layers.arithmetic import positions
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import Dim
from nnconvert._layers.value import Value


def cell_positions(b: Builder, height: Dim, width: Dim) -> Value:
    """[height, width, 1, 2]: each cell's column and row, as floats."""
    columns = layout.repeat(b, b.floats(positions(b, width)), 0, height)
    rows = layout.repeat(b, b.floats(positions(b, height)), 1, width)
    return layout.unsqueeze(b, layout.concat(b, [layout.unsqueeze(b, part, 2) for part in (columns, rows)], 2), 2)


def extent(b: Builder, height: Dim, width: Dim) -> Value:
    """The width and the height, as two floats."""
    return b.floats(b.sizes([width, height]))
