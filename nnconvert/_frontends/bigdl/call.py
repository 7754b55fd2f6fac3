"""One run of a layer: its input, and its stored settings with their types checked."""

import math
from collections.abc import Callable
from typing import Any

from nnconvert._errors import UnsupportedError
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect, layout
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor


class Call:
    """A setting without a default must be stored. The defaults are for settings that early releases lack."""

    def __init__(self, walk: Walk, module: Module, data: Data) -> None:
        self.walk, self.b, self.module, self.data = walk, walk.b, module, data

    @property
    def x(self) -> Value:
        return expect.tensor(self.b, self.data)

    def setting(self, name: str, default: Any = None) -> Any:
        value = self.module.attributes.get(name)
        return default if value is None else value

    def refusal(self, name: str) -> UnsupportedError:
        value = self.setting(name)
        return self.b.unsupported(f"its {name} is {'missing' if value is None else str(value)[:40]}")

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.setting(name, default)
        if type(value) is not int:
            raise self.refusal(name)
        return value

    def integers(self, name: str) -> list[int]:
        values = self.setting(name)
        values = [values] if type(values) is int else values
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.refusal(name)
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = self.setting(name, default)
        if type(value) not in (int, float) or math.isnan(value):
            raise self.refusal(name)
        return float(value)

    def flag(self, name: str, default: bool | None = None) -> bool:
        value = self.setting(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name)
        return value

    def only(self, name: str, supported: object) -> None:
        if self.setting(name, supported) != supported:
            raise self.refusal(name)

    def tensor(self, name: str) -> Tensor:
        tensor = self.module.own_tensors().get(name)
        if tensor is None or not tensor.numel:
            raise self.b.unsupported(f"the file holds no {name} for it")
        return tensor

    def bias(self) -> Tensor | None:
        return self.tensor("bias") if self.flag("withBias", True) and not self.flag("noBias", False) else None

    def axis(self, name: str, x: Value, sample_rank: str | None = None) -> int:
        """A stored dimension, from 0. `sample_rank` names the setting that tells a batch from a single sample."""
        dimension = self.integer(name)
        if dimension == 0:
            raise self.refusal(name)
        is_batch = sample_rank is not None and 0 < self.integer(sample_rank, 0) == x.rank - 1
        return expect.axis(self.b, x, dimension if dimension < 0 or is_batch else dimension - 1)

    @property
    def is_channels_last(self) -> bool:
        return bool(self.setting("format") == "NHWC")

    def on_maps(self, spatial_axes: int, layer: Callable[[Value], Value]) -> Value:
        """Applies a `layer` for channels-first batches, whatever the format and with or without a batch axis."""
        if self.is_channels_last:
            return layout.batched(self.b, self.x, spatial_axes + 2, lambda x: layout.channels_last(self.b, x, layer))
        return layout.batched(self.b, self.x, spatial_axes + 2, layer)


Classes = dict[str, Callable[[Call], Data]]
