"""The settings of a pickled module. Defaults are for those that older releases lack."""

from collections.abc import Callable

from nnconvert._frontends.pytorch.hooks import current_tensor
from nnconvert._frontends.settings import LARGEST, Settings
from nnconvert._layers.value import Data, Value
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
