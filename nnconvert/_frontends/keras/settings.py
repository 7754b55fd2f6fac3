"""The settings of a Keras layer: its config, and the arguments of the call that is being lowered."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nnconvert._frontends.keras.arguments import Arguments, decoded, flattened
from nnconvert._frontends.settings import Settings
from nnconvert._frontends.walk import Walk
from nnconvert._layers import channels_last, expect
from nnconvert._layers.value import Data, Value
from nnconvert._model.dtype import FLOAT64
from nnconvert._model.module import Module
from nnconvert._model.tensor import Shape, Tensor

# What the reader adds to a config. `_formats/keras/config.py` explains each.
_FACTS = ("keras_version", "backend", "kind", "inbound_nodes", "stored_at", "problem", "saved")
# These bear on training, on speed or on how the layer was built, and never on a result.
_WITHOUT_EFFECT = re.compile(
    r"name|trainable|dtype|seed|autocast|dynamic|training|__passive_serialization__|.*(initializer|regularizer|constraint)"
    r"|(batch_|build_)?input_(shape|dim|length|dtype)|batch_size|(recurrent_)?dropout|lora_(rank|alpha)"
    r"|implementation|unroll|use_cudnn|unit_forget_bias|enable_caching_device|flash_attention"
    r"|(renorm_)?momentum|synchronized|fused|(query|key|value)_shape|robust_masking|rng_type"
)
_NEWEST = (3, 16)
_MOST_CONSTANTS = 1 << 24


def release_of(module: Module) -> tuple[int, ...] | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", module.attributes.get("keras_version") or "")
    return tuple(int(number or 0) for number in found.groups()) if found else None


class KerasSettings(Settings):
    """A positional argument goes by its position: "0" is the input."""

    def __init__(self, walk: Walk, module: Module, arguments: Arguments) -> None:
        super().__init__(walk, module)
        config = (key for key in module.attributes if key not in _FACTS and not key.endswith("initializer"))
        self.values = {key: decoded(module.attributes[key]) for key in config}  # an initializer may hold a whole table
        self.values |= {str(position): value for position, value in enumerate(arguments.positional)} | arguments.named

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        self.was_read.add(name)
        value = self.values.get(name)
        return default if value is None else value

    def named(self, *names: str) -> str:
        """Of several names for one setting, the one that is stored."""
        return next(filter(self.has, names), names[0])

    def ignore(self, *names: str) -> None:
        self.was_read.update(names)

    def refuse_unread(self) -> None:
        """A setting that is on, and that no rule has read, may change the result."""
        for name, value in self.values.items():
            is_on = value is not None and value is not False
            if is_on and name not in self.was_read and not _WITHOUT_EFFECT.fullmatch(name):
                raise self.bad_setting(name)

    def is_before(self, *release: int) -> bool:
        """Whether an older Keras wrote the file. Only Keras 3's JSON names no release."""
        written = release_of(self.module)
        if written is None and release[0] == 3 and release[1:]:
            note = "The file names no Keras release, and releases differ on what it computes. It is read as 3.16 does."
            self.b.notes += [] if note in self.b.notes else [note]
        return (written or _NEWEST) < release

    @property
    def is_standalone(self) -> bool:
        """Whether the multi-backend Keras of 2019 or before wrote the file, and not TensorFlow's copy of it."""
        return self.is_before(2, 4) and not self.module.attributes["keras_version"].endswith("-tf")

    def inputs(self, *names: str) -> list[Value]:
        """The tensors of an argument, by default the first, each with the mask that the call gives it."""
        found = list(flattened(self.get(self.named(*names or ("0", "inputs", "x", "sequences")))))
        if not all(isinstance(item, Value) for item in found) or not found:
            raise self.b.unsupported("its input is no tensor")
        masks = list(flattened(self.get("mask"))) if not names else []
        for position, mask in enumerate(masks[: len(found)]):
            if mask is not None:
                found[position] = replace(found[position], mask=self.as_value(mask))
        return found

    def input(self, *names: str) -> Value:
        found = self.inputs(*names)
        return expect.tensor(self.b, found[0] if len(found) == 1 else tuple(found))

    def operand(self, *names: str) -> Value:
        """An argument or a setting that is a tensor or an array of numbers, in floats."""
        if not self.has(name := self.named(*names)):
            raise self.bad_setting(name)
        return self.as_value(self.get(name))

    def as_value(self, item: Any) -> Value:
        if isinstance(item, Value):
            return self.floats(item)
        numbers, shape = list(flattened(item)), _shape_of(item)
        is_sound = all(isinstance(n, float) or (isinstance(n, int) and n.bit_length() < 64) for n in numbers)
        if shape is None or not is_sound or not 0 < len(numbers) <= _MOST_CONSTANTS:
            raise self.b.unsupported("one of its arguments is neither a tensor nor an array of numbers")
        if not shape:
            return self.b.scalar(numbers[0])
        return self.b.weight(self.b.literal_tensor(FLOAT64, shape, numbers), "constant")

    def floats(self, x: Value) -> Value:
        y = self.b.floats(x)
        return y if y is x else replace(y, mask=x.mask)

    def weight(self, role: str, shape: Shape | None = None, part: str | None = None) -> Tensor:
        """A variable of this layer or of one of its parts, which must be there and have this `shape`."""
        holder, name = (self.child(part), f"{part}.{role}") if part else (self.module, role)
        tensor = holder.own_tensors().get(role)
        if tensor is None or not tensor.numel:
            raise self.b.unsupported(f"the file holds no {name} for it")
        if tensor.dtype.kind != "float":
            raise self.b.unsupported(f"its {name} is {tensor.dtype}")
        expect.weight_shape(self.b, tensor, name, tensor.shape if shape is None else shape)
        return tensor

    def bias(self, *shape: int) -> Tensor | None:
        return self.weight("bias", shape) if self.flag("use_bias", True) else None

    @property
    def is_channels_last(self) -> bool:
        return self.choice("data_format", ("channels_last", "channels_first"), "channels_last") == "channels_last"

    def on_maps(self, x: Value, spatial_axes: int, apply: Callable[[Value], Value]) -> Value:
        """Runs `apply`, made for channels-first batches, whatever the layer's data format."""
        expect.rank(self.b, x, spatial_axes + 2)
        return channels_last.apply(self.b, x, apply) if self.is_channels_last else apply(x)

    def refuse_training(self) -> None:
        """For a layer that computes otherwise in training. From 3.0 to 3.15, predicting overruled the call's word."""
        if self.get("training") and (self.is_before(3) or not self.is_before(3, 16)):
            raise self.b.unsupported("it is called with training=True, so it is random or uses the batch's statistics")


def _shape_of(item: Any) -> Shape | None:
    """None for what is no array."""
    if not isinstance(item, list):
        return None if isinstance(item, dict) else ()
    inner = {_shape_of(part) for part in item}
    shape = inner.pop() if len(inner) == 1 else None
    return None if shape is None else (len(item), *shape)


# A layer of one input, which it gets in floats; and any other, which takes its inputs from its settings.
Rule = Callable[[KerasSettings, Value], Value]
CallRule = Callable[[KerasSettings], Data]
