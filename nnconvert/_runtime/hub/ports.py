"""Inputs of the kinds that tokenizers and processors give, with values like theirs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nnconvert._model.arrays import Array
from nnconvert._model.dtype import FLOAT32, INT64
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH
from nnconvert._model.tensor import Shape

SEQUENCE = "sequence_length"
EXAMPLE_LENGTH = 16
Axes = tuple[int | str, ...]


class Vocabulary(NamedTuple):
    size: int
    padding: int | None
    end: int | None


def image_port(channels: int, size: Sequence[int], leading: Shape = (), name: str = "pixel_values") -> Port:
    return Port(name, FLOAT32, (1, *leading, channels, *size), (BATCH, *leading, channels, "height", "width"))


def token_port(name: str, shape: Shape, axes: Axes, vocabulary: Vocabulary) -> Port:
    return Port(name, INT64, shape, axes, (0, vocabulary.size - 1), draw=partial(_tokens, vocabulary))


def mask_port(name: str, shape: Shape, axes: Axes) -> Port:
    return Port(name, INT64, shape, axes, (0, 1), draw=lambda _, shape: _is_token(shape))


def _is_token(shape: Shape) -> Array:
    """The last row is padded on the right, and of three or more rows the second on the left, as for generation."""
    mask = np.ones(shape, bool)
    rows, padding = mask.reshape(-1, shape[-1]), shape[-1] // 3
    rows[-1, shape[-1] - padding :] = False
    if len(rows) > 2:
        rows[1, :padding] = False
    return mask


def _tokens(vocabulary: Vocabulary, generator: np.random.Generator, shape: Shape) -> Array:
    """Classifiers look for the padding, or for the one token that ends each row."""
    size, padding, end = vocabulary
    tokens = generator.choice(np.setdiff1d(np.arange(size), [n for n in (padding, end) if n is not None]), shape)
    mask = _is_token(shape)
    from_last_on = mask.cumsum(-1) == mask.sum(-1, keepdims=True)
    if end is not None and mask.shape[-1] > 2:
        tokens[mask & from_last_on] = end
    if padding is not None:  # not on the left: there it may stay all zeros, on which a router's experts tie
        tokens[~mask & from_last_on] = padding
    return tokens
