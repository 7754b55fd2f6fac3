"""A cfg's layers become a Module, and each takes its tensors from the weights file in turn."""

import math
from typing import Any

from nnconvert._formats.darknet.cfg import Section
from nnconvert._formats.darknet.plan import HEADS, NET_INPUT, Layer, input_maps
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.module import RUNNING_STATISTICS, DeclaredInput, Module, Step
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor

_TORCH_ORDER = ("weight", "bias", "running_mean", "running_var")
_SHOWN_OF_A_HEAD = ("classes", "mask", "num", "scale_x_y", "new_coords")


def build_net(net: Section, layers: list[Layer], weights: Source, start: int) -> Module:
    """`start` is where the header ends. The children go by their positions, as Darknet prints them."""
    modules: list[Module] = []
    for layer in layers:
        tensors = {}
        for name, shape in layer.tensors.items():
            storage = FileStorage(weights, start, math.prod(shape) * FLOAT32.itemsize)
            tensors[name] = Tensor(FLOAT32, tuple(shape), storage)
            start += storage.nbytes
        module = _module(layer.section, tensors)
        if layer.shares_with is not None:
            owner = modules[layer.shares_with]
            module.parameters, module.children = owner.parameters, owner.children
        modules.append(module)
    root = Module("net", "darknet", children={str(index): module for index, module in enumerate(modules)})
    maps = input_maps(net)
    root.options = maps._asdict()
    root.inputs = (DeclaredInput("input", (1, *maps) if "channels" in net.options else (1, maps.channels)),)
    outputs = [index for index, layer in enumerate(layers) if layer.section.type in HEADS] or [len(layers) - 1]
    root.output_names = tuple(_output_name(layers[index], index) for index in outputs)
    steps = [Step(str(index), _step_inputs(layer)) for index, layer in enumerate(layers)]
    root.steps = (*steps, Step(None, tuple(outputs)))
    return root


def _step_inputs(layer: Layer) -> tuple[int, ...]:
    """The anchors of [yolo] count pixels, so it needs the size of the net's input too."""
    return (*layer.sources, NET_INPUT) if layer.section.type == "yolo" else layer.sources


def _output_name(layer: Layer, index: int) -> str:
    return f"{layer.section.type}_{index}" if layer.section.type in HEADS else "output"


def _module(section: Section, tensors: dict[str, Tensor]) -> Module:
    """A batch normalisation inside a layer becomes its child, so that the tensors stand as in torch.nn."""
    shown: dict[str, Any] = section.options
    if section.type in HEADS:
        shown = {name: shown[name] for name in _SHOWN_OF_A_HEAD if name in shown}
    shown = {name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in shown.items()}
    module = _with_tensors(Module(section.type, "darknet", options=shown, attributes=section.options), tensors, "")
    if "bn.weight" in tensors:
        module.children["bn"] = _with_tensors(Module("batchnorm", "darknet"), tensors, "bn.")
    return module


def _with_tensors(module: Module, tensors: dict[str, Tensor], prefix: str) -> Module:
    for name in _TORCH_ORDER:
        if tensor := tensors.get(prefix + name):
            (module.buffers if name in RUNNING_STATISTICS else module.parameters)[name] = tensor
    return module
