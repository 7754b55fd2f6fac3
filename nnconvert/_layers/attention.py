"""Attention of a sequence to itself, with no mask."""

from nnconvert._layers import activation, layout
from nnconvert._layers.arithmetic import multiply
from nnconvert._layers.builder import Builder
from nnconvert._layers.size import product, sample
from nnconvert._layers.value import Value


def attend(b: Builder, packed: Value, heads: int, head_size: int) -> Value:
    """`packed` is [batch, steps, features], and its features are the queries, the keys and the values in turn."""
    parts = layout.transpose(b, layout.unflatten(b, packed, 2, (3, heads, head_size)), (2, 0, 3, 1, 4))
    queries, keys, values = layout.unstack(b, parts, 0)
    shape = (*queries.shape[:3], queries.shape[2])
    scores = b.emit("MatMul", multiply(b, queries, head_size**-0.5), layout.swap_axes(b, keys, 2, 3), shape=shape)
    mixed = b.emit("MatMul", activation.softmax(b, scores, -1), values, shape=values.shape)
    b.multiply_adds += 2 * sample(product(shape)) * head_size
    return layout.flatten(b, layout.swap_axes(b, mixed, 1, 2), 2)
