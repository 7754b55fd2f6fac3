"""Refusals that say in their fields what went wrong, for callers that work out a shape or a way forward."""

from dataclasses import dataclass

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape


@dataclass(frozen=True)
class Wanted:
    """What a layer needs of its input, as far as that is known."""

    ranks: tuple[int, ...] = ()  # the usual one first
    axis: int | None = None  # of the layer's input, from 0
    size: int | None = None  # of `axis`; with no axis, a count of elements
    multiple_of: int | None = None  # in place of `size`
    found: int | None = None  # what there was in place of `size` or `multiple_of`
    too_small: bool = False
    inputs: int | None = None  # a table of at least so many; 1 for a bare tensor
    input_axes: tuple[tuple[int, int], ...] = ()  # (model input, its axis) for each axis that `found` follows from


class ShapeError(UsageError):
    """The input does not fit `layer`, which received `shape`. `layers_passed` tells how far the input came."""

    nodes_made = 0  # on the way there

    def __init__(self, message: str, layer: str, shape: Shape, wanted: Wanted, layers_passed: int) -> None:
        super().__init__(message)
        self.layer, self.shape, self.wanted, self.layers_passed = layer, shape, wanted, layers_passed


class NeedsCodeError(UnsupportedError):
    """The file does not determine what the module `name` computes. `reason` follows its label in a sentence."""

    def __init__(self, name: str, module: Module, reason: str) -> None:
        super().__init__(f"{label(name, module)} {reason}.")
        self.name, self.class_name = name, module.class_name


def label(name: str, module: Module) -> str:
    """'layer 3.conv (Conv2d)', or 'the model (Sequential)'."""
    place = f"layer {name}" if name else "the model"
    return f"{place} ({module.type})" if module.type else place
