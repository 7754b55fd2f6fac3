"""The settings of a pickled module, and its weights as the stock forward pre-hooks would work them out anew.

Defaults are for settings that older releases lack. The copy of a weight that a hook leaves behind may be stale.
"""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nnconvert._frontends.settings import LARGEST, Settings
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Data, Value
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.module import Module
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor


class PyTorchSettings(Settings):
    @property
    def axes(self) -> int:
        """The 2 of Conv2d."""
        return int(self.module.type[-2])

    @property
    def is_before_1_6(self) -> bool:
        return not self.has("_non_persistent_buffers_set")

    def optional_integer(self, name: str) -> int | None:
        return None if self.get(name) is None else self.integer(name)

    def optional_integers(self, name: str, count: int) -> list[int | None]:
        return [None if item is None else self._integer(name, item, 1) for item in self.items(name, count)]

    def nonzero(self, name: str) -> float:
        if (number := self.number(name)) == 0:
            raise self.bad_setting(name)
        return number

    def factors(self, name: str, count: int) -> list[float]:
        numbers = [self._number(name, item) for item in self.items(name, count)]
        if not all(1 / LARGEST < number < LARGEST for number in numbers):
            raise self.bad_setting(name)
        return numbers

    def optional_tensor(self, name: str) -> Tensor | None:
        """The tensor as the module's hooks would set it."""
        self.was_read.add(name)
        return current_tensor(self.b, self.module, name)


Rule = Callable[[PyTorchSettings, Value], Data]


if TYPE_CHECKING:
    from nnconvert._model.arrays import Array

_WEIGHT_NORM = "torch.nn.utils.weight_norm.WeightNorm"
_SPECTRAL_NORM = "torch.nn.utils.spectral_norm.SpectralNorm"
_PRUNERS = frozenset(
    f"torch.nn.utils.prune.{name}"
    for name in (
        *("PruningContainer", "Identity", "CustomFromMask"),
        *("RandomUnstructured", "L1Unstructured", "RandomStructured", "LnStructured"),
    )
)
_LONGEST_NAME = 100  # a hook's sources have longer names than its target, so this bounds a chain of them


def stored_hooks(module: Module, table: str) -> list[Any]:
    hooks = module.attributes.get(table)
    if isinstance(hooks, Record):
        hooks = hooks.items or hooks.args
    if not hooks:
        return []
    return list(hooks.values()) if isinstance(hooks, dict) else [hooks]


def target_of(hook: Any) -> str | None:
    """The weight that a stock hook works out; None for any other hook."""
    if not isinstance(hook, Record) or hook.class_name not in (_WEIGHT_NORM, _SPECTRAL_NORM, *_PRUNERS):
        return None
    if any(isinstance(value, Record | GlobalName) for value in hook.fields.values()):
        return None
    name = hook.fields.get("_tensor_name" if hook.class_name in _PRUNERS else "name")
    return name if isinstance(name, str) and len(name) <= _LONGEST_NAME else None


def current_tensor(b: Builder, module: Module, name: str) -> Tensor | None:
    """What the module's forward pass would find under `name`."""
    hooks = [hook for hook in stored_hooks(module, "_forward_pre_hooks") if target_of(hook) == name]
    if not hooks:
        tensor = module.parameters.get(name) or module.buffers.get(name) or module.attributes.get(name)
        if tensor is not None and not isinstance(tensor, Tensor):
            raise b.unsupported(f"its {name} is no tensor")
        return tensor

    def source(suffix: str) -> Tensor:
        tensor = current_tensor(b, module, name + suffix)
        if tensor is None or not tensor.numel or tensor.dtype.kind in ("complex", "packed"):
            raise b.unsupported(f"its hook needs a real-valued {name}{suffix}")
        return tensor

    hook = hooks[-1]
    if hook.class_name == _WEIGHT_NORM:
        result = _weight_norm(source("_v"), source("_g"), hook.fields.get("dim"))
    elif hook.class_name == _SPECTRAL_NORM:
        result = _spectral_norm(source("_orig"), source("_u"), source("_v"), hook.fields.get("dim", 0))
    else:
        result = _pruned(source("_orig"), source("_mask"))
    if result is None:
        raise b.unsupported(f"the tensors that its hook makes {name} of do not fit each other")
    return result


def _weight_norm(direction: Tensor, length: Tensor, dim: Any) -> Tensor | None:
    """A `dim` of -1 or None takes one norm of the whole."""
    rank = len(direction.shape)
    if dim is not None and not (isinstance(dim, int) and -rank <= dim < rank):
        return None
    others = tuple(axis for axis in range(rank) if dim in (None, -1) or axis != dim % rank)
    if length.numel != math.prod(size for axis, size in enumerate(direction.shape) if axis not in others):
        return None

    def compute(v: "Array", g: "Array") -> "Array":
        norms = (v * v).sum(others, keepdims=True) ** 0.5
        weight: Array = v * (g.reshape(norms.shape) / norms)
        return weight

    return _computed(compute, direction, length)


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor, dim: Any) -> Tensor | None:
    if not isinstance(dim, int) or not 0 <= dim < len(weight.shape):
        return None
    if left.shape != (weight.shape[dim],) or right.shape != (weight.numel // left.numel,):
        return None
    order = [dim, *(axis for axis in range(len(weight.shape)) if axis != dim)]
    return _computed(lambda w, u, v: w / (u @ w.transpose(order).reshape(len(u), -1) @ v), weight, left, right)


def _pruned(weight: Tensor, mask: Tensor) -> Tensor | None:
    return _computed(operator.mul, weight, mask) if weight.shape == mask.shape else None


def _computed(compute: Callable[..., "Array"], *tensors: Tensor) -> Tensor:
    """Has the shape of the first of `tensors`. Numpy is imported only once it is read."""

    def produce() -> list[Bytes]:
        import numpy as np

        from nnconvert._model.arrays import array_bytes, to_array
        from nnconvert._model.cast import cast

        with np.errstate(all="ignore"):
            return [array_bytes(np.asarray(compute(*(to_array(cast(t, FLOAT32)) for t in tensors)), np.float32))]

    return Tensor.computed(FLOAT32, tensors[0].shape, produce)
