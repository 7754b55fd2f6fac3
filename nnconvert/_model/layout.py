"""How a stored tensor differs from the form that torch.nn gives it."""

from typing import NamedTuple

from nnconvert._model.tensor import Shape, Tensor


class Layout(NamedTuple):
    """Viewed as `split`, permuted by `axes` and viewed as `shape`, the stored tensor is in torch.nn's form."""

    split: Shape
    axes: Shape
    shape: Shape
    doubt: str | None = None

    @property
    def moves_values(self) -> bool:
        moved = [axis for axis in self.axes if self.split[axis] != 1]
        return moved != sorted(moved)

    def to_standard(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.split).permute(self.axes) if self.moves_values else tensor

    def to_stored(self, tensor: Tensor) -> Tensor:
        if not self.moves_values:
            return tensor
        return tensor.reshape([self.split[axis] for axis in self.axes]).permute(inverse(self.axes))


def inverse(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def unmoved(shape: Shape) -> Layout:
    """The layout of a weight whose values lie in torch.nn's order for `shape`."""
    return permuted(shape, tuple(range(len(shape))))


def permuted(split: Shape, axes: Shape) -> Layout:
    """The layout of a weight whose axes lie in another order. A 1x1 kernel counts as a matrix."""
    shape = tuple(split[axis] for axis in axes)
    return Layout(split, axes, shape[:2] if all(size == 1 for size in shape[2:]) else shape)
