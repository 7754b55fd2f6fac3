"""A Caffe layer's settings and blobs."""

from collections.abc import Callable, Sequence

from nnconvert._frontends.settings import Settings
from nnconvert._frontends.walk import Walk
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor
from nnconvert._wording import shape_text


class CaffeSettings(Settings):
    def __init__(self, walk: Walk, module: Module) -> None:
        super().__init__(walk, module)
        self.unused_blobs = dict(module.own_tensors())

    def blob(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """The blob with the `shape` that the settings call for. Old files pad that to four axes with leading ones."""
        tensor = self.optional_tensor(name)
        if tensor is None:
            raise self.b.unsupported(
                f"the caffemodel holds no {name} for it, where Caffe would silently run with the layer's filler. "
                "Name the files that belong together, or save the net again once that layer is filled"
            )
        self.unused_blobs.pop(name, None)
        if shape is None or tensor.shape == tuple(shape):
            return tensor
        if tensor.shape != (*[1] * (len(tensor.shape) - len(shape)), *shape):
            wanted = shape_text(shape)
            raise self.b.unsupported(f"its {name} is {shape_text(tensor.shape)}, where its options call for {wanted}")
        return tensor.reshape(shape)

    def bias(self) -> Tensor | None:
        return self.blob("bias", [self.count("num_output")]) if self.flag("bias_term", True) else None

    def numbers(self, name: str) -> list[float]:
        return [self._number(name, item) for item in self.items(name, None, [])]

    def per_axis(self, name: str, count: int, default: int | None, least: int = 1) -> tuple[int, ...]:
        """One number for each spatial axis, from a setting such as stride, or from stride_h and stride_w."""
        pair = [f"{name.removesuffix('_size')}_{axis}" for axis in "hw"]
        if not any(map(self.has, pair)):
            return self.integers(name, count, default, least)
        if self.has(name) or count != 2:
            raise self.b.unsupported(f"its {pair[0]} and {pair[1]} need two spatial axes, and no {name} beside them")
        return tuple(self.integer(each, 0 if least == 0 else None, least) for each in pair)


Rule = Callable[[CaffeSettings, Value], Data]
TableRule = Callable[[CaffeSettings, Sequence[Value]], Data]
