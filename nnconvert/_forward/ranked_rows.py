"""Outputs that list findings by their score, as a detector's do. Rounding may swap two whose scores nearly tie."""

from collections.abc import Sequence

import numpy as np

from nnconvert._model.arrays import Array
from nnconvert._model.graph import Port

_MOST_ROWS, _MOST_COLUMNS, _FURTHEST_MOVE = 5000, 64, 8


def in_order_of(wanted: Sequence[Array], found: Sequence[Array], ports: Sequence[Port]) -> list[Array]:
    """`found`, with each row moved to the nearby place of its like in `wanted`, provided that both are ranked."""
    listed = [position for position, port in enumerate(ports) if port.axes[:1] == (None,) and found[position].ndim]
    if [x.shape for x in found] != [x.shape for x in wanted] or len({found[n].shape[:1] for n in listed}) != 1:
        return list(found)
    count = len(found[listed[0]])
    narrow = [n for n in listed if 0 < found[n].size <= count * _MOST_COLUMNS]  # masks follow their boxes
    if not narrow or not 2 < count <= _MOST_ROWS:
        return list(found)
    ours, theirs = (np.hstack([side[n].reshape(count, -1) for n in narrow], dtype=float) for side in (found, wanted))
    if not (_is_ranked(ours) & _is_ranked(theirs)).any():
        return list(found)
    near = (np.arange(count)[:, None] + np.arange(-_FURTHEST_MOVE, _FURTHEST_MOVE + 1)).clip(0, count - 1)
    distances = (np.abs(ours[near] - theirs[:, None]) / (np.abs(theirs).max(0) + 1e-30)).max(2)
    order = near[np.arange(count), distances.argmin(1)]
    if len(set(order)) < count:
        return list(found)
    return [array[order] if position in listed else array for position, array in enumerate(found)]


def _is_ranked(rows: Array) -> Array:
    """For each column, whether it falls from the first row to the last."""
    falling: Array = (np.diff(rows, axis=0) <= 0).all(0) & (rows[0] > rows[-1])
    return falling
