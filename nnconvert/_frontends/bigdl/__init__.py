"""BigDL's classes, as they compute in evaluation mode. Its dimensions count from 1 and include the batch."""

from nnconvert._frontends.bigdl import aliasing, axes, containers, pointwise, windows
from nnconvert._frontends.bigdl.settings import BigDLSettings
from nnconvert._frontends.kernels import stored_layouts as stored_layouts
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module, join

_PACKAGES = ("com.intel.analytics.bigdl.nn", "com.intel.analytics.bigdl.dllib.nn")
_LAYERS = pointwise.LAYERS | windows.LAYERS | axes.LAYERS
CLASS_NAMES = frozenset({*_LAYERS, *containers.CONTAINERS})
LAYER_ROLES = {"LookupTable": "embedding"}
# These only hand on what they or their children were given.
_WITHOUT_OUTPUT = ("Sequential", "Identity", "Input", "SelectTable")


def check_supported(module: Module, name: str) -> None:
    checked = set()
    for path, part in module.named_modules():
        if part not in checked and (reason := _obstacle(part)):
            raise NeedsCodeError(join(name, path), part, reason)
        checked.add(part)


def _obstacle(module: Module) -> str | None:
    if module.class_name.rpartition(".")[0] not in _PACKAGES or module.type not in CLASS_NAMES:
        return f"is a {module.class_name}, whose forward pass nnconvert does not know"
    if module.type in containers.GRAPHS and module.steps is None:
        return "is a graph whose edges the file does not record beyond doubt"
    if writer := aliasing.unordered_writer(module):
        return f"is a graph whose result depends on when its node {writer} runs, which works in place"
    return None


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    layer = BigDLSettings(walk, module)
    if module.type in _LAYERS:
        result: Data = _LAYERS[module.type](layer, expect.tensor(walk.b, data))
    else:
        result = containers.CONTAINERS[module.type](layer, data)
    if isinstance(result, Value) and module.type not in aliasing.PASSING_ON:
        inputs = walk.values(data)
        result = (
            _in_place(walk, inputs, result)
            if aliasing.is_in_place(module)
            else walk.outputs.in_own_buffer(result, inputs)
        )
    return result if module.type in _WITHOUT_OUTPUT else walk.outputs.give(result)


def _in_place(walk: Walk, inputs: tuple[Value, ...], result: Value) -> Value:
    if inputs[0] in inputs[2:]:
        raise walk.b.unsupported("it works in place on a tensor that it reads again afterwards")
    return walk.memory.overwrite(inputs[0], result)
