"""Torch7's classes, as they run in evaluation mode. A class that no table here names is refused."""

from nnconvert._frontends.kernels import stored_layouts as stored_layouts
from nnconvert._frontends.torch7 import containers, norms, pointwise, shaping, windows
from nnconvert._frontends.torch7.settings import Torch7Settings
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data
from nnconvert._model.module import Module, join

# One tensor to one tensor, which the layer computes into a buffer of its own or else in place.
_LAYERS = pointwise.LAYERS | norms.LAYERS | shaping.LAYERS | windows.LAYERS
CLASS_NAMES = frozenset(_LAYERS | shaping.VIEWS | containers.CONTAINERS)
LAYER_ROLES = {"LookupTable": "embedding"}
# These only hand on what they or their children were given.
_WITHOUT_OUTPUT = ("nn.Sequential", "nn.Identity", "nn.SelectTable")
_READ_BEFORE_WRITING = frozenset({*pointwise.LAYERS, "nn.SpatialConvolution", "nn.SpatialConvolutionMM"})
# A field of one of these names hides the class's method.
_FORWARD_METHODS = ("updateOutput", "forward", "runForwardFunction")


def check_supported(module: Module, name: str) -> None:
    for path, part in module.named_modules():
        if reason := _why_unsupported(part):
            raise NeedsCodeError(join(name, path), part, reason)


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    result = _result(Torch7Settings(walk, module), data)
    return result if module.class_name in _WITHOUT_OUTPUT else walk.outputs.give(result)


def _result(layer: Torch7Settings, data: Data) -> Data:
    name = layer.module.class_name
    if name in containers.CONTAINERS:
        return containers.CONTAINERS[name](layer, data)
    x = expect.tensor(layer.b, data)
    if name in shaping.VIEWS:
        return shaping.VIEWS[name](layer, x)
    y = _LAYERS[name](layer, x)
    if pointwise.works_in_place(layer):
        return layer.in_place(x, y)
    return layer.walk.outputs.in_own_buffer(y, [] if name in _READ_BEFORE_WRITING else [x])


def _why_unsupported(module: Module) -> str | None:
    fields = module.attributes
    if module.class_name not in CLASS_NAMES:
        return f"is a {module.class_name}, whose forward pass is Lua code that the file lacks"
    if method := next((name for name in _FORWARD_METHODS if name in fields), None):
        return f"has its own {method} function in place of its class's"
    if "modules" in fields:
        return "holds something other than a list of modules"
    if module.class_name == "nn.gModule" and module.steps is None:
        return "is a graph of a kind that nnconvert cannot follow, such as nngraph wrote in 2013"
    if fields.get("stochastic_inference"):
        return "stays random at evaluation (stochastic_inference)"
    return None
