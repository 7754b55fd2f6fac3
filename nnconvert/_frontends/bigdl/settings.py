"""The settings of a BigDL layer. Defaults are for those that early releases lack."""

from collections.abc import Callable

from nnconvert._errors import UnsupportedError
from nnconvert._frontends.settings import SHOWN_CHARACTERS, Settings
from nnconvert._layers import expect, layout
from nnconvert._layers.value import Value
from nnconvert._model.tensor import Tensor


class BigDLSettings(Settings):
    _integer_types = (int,)

    def flag(self, name: str, default: bool | None = None) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.bad_setting(name)
        return value

    def tensor(self, name: str) -> Tensor:
        tensor = self.optional_tensor(name)
        if tensor is None or not tensor.numel:
            raise self.b.unsupported(f"the file holds no {name} for it")
        return tensor

    def bias(self) -> Tensor | None:
        return self.tensor("bias") if self.flag("withBias", True) and not self.flag("noBias", False) else None

    def axis(self, name: str, x: Value, sample_rank: str | None = None) -> int:
        """A stored dimension, from 0. `sample_rank` names the setting that tells a batch from a single sample."""
        dimension = self.integer(name)
        if dimension == 0:
            raise self.bad_setting(name)
        is_batch = sample_rank is not None and 0 < self.integer(sample_rank, 0) == x.rank - 1
        return expect.axis(self.b, x, dimension if dimension < 0 or is_batch else dimension - 1)

    @property
    def is_channels_last(self) -> bool:
        return bool(self.get("format") == "NHWC")

    def on_maps(self, x: Value, spatial_axes: int, apply: Callable[[Value], Value]) -> Value:
        """Runs `apply`, made for channels-first batches, whatever the format and with or without a batch axis."""
        if self.is_channels_last:
            return layout.batched(self.b, x, spatial_axes + 2, lambda maps: layout.channels_last(self.b, maps, apply))
        return layout.batched(self.b, x, spatial_axes + 2, apply)

    def _missing(self, name: str) -> UnsupportedError:
        return self.b.unsupported(f"its {name} is missing")

    def _describe(self, value: object, wanted: str) -> str:
        return str(value)[:SHOWN_CHARACTERS]


Rule = Callable[[BigDLSettings, Value], Value]
