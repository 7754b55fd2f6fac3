"""What a cfg says of its weights file: each layer's sources and sizes, and from those the tensors that it stores."""

import math
from typing import NamedTuple

from nnconvert._formats.darknet.cfg import Section
from nnconvert._model.tensor import Shape

NET_INPUT = -1
HEADS = ("yolo", "region")
_STATISTICS = ("weight", "running_mean", "running_var")
_KEEPING_THE_SHAPE = (
    *HEADS, "Gaussian_yolo", "detection", "contrastive", "shortcut", "sam", "softmax", "cost", "dropout",
    "activation", "batchnorm", "normalization", "lrn", "empty",
)  # fmt: skip


class Maps(NamedTuple):
    channels: int
    height: int
    width: int


class Layer(NamedTuple):
    section: Section
    sources: tuple[int, ...]  # the layers whose outputs it reads
    output: Maps
    tensors: dict[str, Shape]  # in the file's order; those of its batch normalisation start with 'bn.'
    shares_with: int | None = None  # the layer whose tensors it uses too

    @property
    def floats(self) -> int:
        return sum(map(math.prod, self.tensors.values()))


def input_maps(net: Section) -> Maps:
    if "inputs" in net.options and "channels" not in net.options:
        return Maps(net.integer("inputs", 0), 1, 1)
    return Maps(*(net.integer(name, 0) for name in Maps._fields))


def plan_layers(sections: list[Section]) -> list[Layer]:
    layers: list[Layer] = []
    first = input_maps(sections[0])
    for index, section in enumerate(sections[1:]):
        sources = _sources(section, index)
        inputs = [first if source == NET_INPUT else layers[source].output for source in sources]
        output = _output(section, inputs)
        if min(output) < 1 or max(output) >> 31:
            raise section.problem("leaves no output" if min(output) < 1 else "has an output too large for Darknet")
        if "share_index" in section.options:
            layers.append(Layer(section, sources, output, {}, _references(section, "share_index", index)[0]))
        else:
            layers.append(Layer(section, sources, output, _tensors(section, inputs, output)))
    return layers


def _sources(section: Section, index: int) -> tuple[int, ...]:
    if section.type == "route":
        return _references(section, "layers", index)
    if section.type in ("shortcut", "sam", "scale_channels"):
        return index - 1, *_references(section, "from", index)
    return (index - 1,)


def _references(section: Section, name: str, index: int) -> tuple[int, ...]:
    """Earlier layers, by their position or by how far back they lie."""
    value = section.options.get(name, "")
    numbers = value if isinstance(value, list) else [value]
    if not all(type(number) is int and -index <= number < index for number in numbers):
        raise section.bad_option(name, "the numbers of layers before it")
    return tuple(number % index for number in numbers)


def _output(section: Section, inputs: list[Maps]) -> Maps:
    x, kind = inputs[0], section.type
    if kind == "convolutional":
        size = section.integer("size", 1)
        padding = size // 2 if section.integer("pad", 0, least=0) else section.integer("padding", 0, least=0)
        return _slid(section, x._replace(channels=section.integer("filters", 1)), 2 * padding - size)
    if kind in ("maxpool", "local_avgpool"):
        if section.options.get("maxpool_depth"):
            return x._replace(channels=section.integer("out_channels", 1))
        size = section.integer("size", section.integer("stride", 1))
        return _slid(section, x, section.integer("padding", size - 1, least=0) - size)
    if kind == "local":
        reach = 1 if section.integer("pad", 0, least=0) else section.integer("size", 1)
        return _slid(section, x._replace(channels=section.integer("filters", 1)), -reach)
    if kind in ("upsample", "reorg", "reorg3d"):
        return _resampled(section, x)
    if kind == "route":
        return x._replace(channels=sum(maps.channels for maps in inputs) // section.integer("groups", 1))
    if kind in ("connected", "avgpool"):
        return Maps(section.integer("output", 1) if kind == "connected" else x.channels, 1, 1)
    if kind == "crop":
        return Maps(x.channels, section.integer("crop_height", 1), section.integer("crop_width", 1))
    if kind == "scale_channels":
        return inputs[1]
    if kind in _KEEPING_THE_SHAPE:
        return x
    raise section.problem("is a layer that nnconvert does not know, so it cannot tell where the weights lie")


def _slid(section: Section, x: Maps, growth: int) -> Maps:
    stride = section.integer("stride", 1)
    down, across = section.integer("stride_y", stride), section.integer("stride_x", stride)
    return Maps(x.channels, (x.height + growth) // down + 1, (x.width + growth) // across + 1)


def _resampled(section: Section, x: Maps) -> Maps:
    if section.type == "upsample":
        stride = section.integer("stride", 2)
        return Maps(x.channels, x.height * stride, x.width * stride)
    stride = section.integer("stride", 1)
    if section.options.get("extra"):
        return Maps(math.prod(x) + section.integer("extra", 0), 1, 1)
    if section.options.get("reverse"):
        return Maps(x.channels // stride**2, x.height * stride, x.width * stride)
    return Maps(x.channels * stride**2, x.height // stride, x.width // stride)


def _tensors(section: Section, inputs: list[Maps], output: Maps) -> dict[str, Shape]:
    x, kind, vector = inputs[0], section.type, (output.channels,)
    for name in ("dontload", "dontloadscales"):
        if section.options.get(name):
            raise section.problem(f"sets {name}, so it would run with weights that the file does not hold")
    if kind == "batchnorm":
        return dict.fromkeys(("bias", *_STATISTICS), vector)
    if kind == "shortcut" and (weights_type := section.options.get("weights_type", "none")) != "none":
        return {"weight": (len(inputs), *(vector if weights_type == "per_channel" else ()))}
    if kind == "local":
        kernel = (x.channels, *[section.integer("size", 1)] * 2)
        return {"bias": output, "weight": (output.height * output.width, *vector, *kernel)}
    if kind not in ("convolutional", "connected"):
        return {}
    is_normalized = section.integer("batch_normalize", 0, least=0) or section.integer("cbn", 0, least=0)
    bias = {"bn.bias" if is_normalized else "bias": vector}
    statistics = {f"bn.{name}": vector for name in _STATISTICS if is_normalized}
    if kind == "connected":
        return {**bias, "weight": (*vector, math.prod(x)), **statistics}
    kernel = (x.channels // section.integer("groups", 1), *[section.integer("size", 1)] * 2)
    return {**bias, **statistics, "weight": (*vector, *kernel)}
