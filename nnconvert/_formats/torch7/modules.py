"""Turns parsed Lua objects into the data model: tables keyed 1..n into lists, and layers into Modules."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._formats.parsing.layer_names import named_children, pop_window, with_gradients
from nnconvert._formats.torch7.objects import Parsed
from nnconvert._model.module import Module, Step
from nnconvert._model.record import Record
from nnconvert._model.storage import Bytes
from nnconvert._model.tensor import Tensor

_WEIGHT_NORM_PARAMETERS = ("v", "g")
DEFAULT_EPS = 1e-5
_CHANNELS = ("nInputPlane", "nOutputPlane", "inputFrameSize", "outputFrameSize")
_NOT_SETTINGS = frozenset(
    {
        "train", "name", "output", "gradInput", "numElements", "nelement", "batchsize", "iSize", "iwidth", "iheight",
        "itime", "inputSize", "outputSize", "outSize", "offsets", "verbose", "fastest_mode", "input_offset",
        "output_offset", "weight_offset", "bias_offset", "extraBufferSizeInBytes", "prev_batch_size", "prev_N",
    }
)  # fmt: skip
_GOES_WITHOUT_SAYING = {
    "inplace": False, "ceil_mode": False, "stochastic_inference": False, "sizeAverage": False, "groups": 1,
    "affine": True, "divide": True, "count_include_pad": True, "squeeze": True, "v2": True, "threshold": 0, "val": 0,
}  # fmt: skip
_LONGEST_LIST = 8
_LONGEST_TEXT = 80
# The fields that hold the nodes. They nest thousands deep, and `steps` says all that they say.
_NODE_FIELDS = ("fg", "bg", "forwardnodes", "backwardnodes", "innode", "outnode")


def build_tree(parsed: Parsed) -> Any:
    """Objects refer to each other in cycles, so all replacements are made empty first, and then filled."""
    modules = {record: Module(record.class_name, "torch7") for record in _module_records(parsed)}
    lists: dict[int, list[Any]] = {id(table): [] for table in parsed.tables if _is_list(table)}
    replacements = lists | {id(record): module for record, module in modules.items()}

    def replaced(value: Any) -> Any:
        return replacements.get(id(value), value)

    for table in (*parsed.tables, *(record.items for record in parsed.records)):
        if id(table) in lists:
            lists[id(table)] += [replaced(table[key + 1]) for key in range(len(table))]
        else:
            table.update({key: replaced(value) for key, value in table.items()})
    for record in parsed.records:
        record.state, record.elements = replaced(record.state), [replaced(element) for element in record.elements]
    names = {module: record.fields.get("name") for record, module in modules.items()}
    for record, module in modules.items():
        _fill(module, {str(name): value for name, value in record.fields.items()}, names)
    heights: dict[Module, int] = {}
    for module in modules.values():
        _check_depth(module, 0, heights)
    return replaced(parsed.root)


def _is_list(table: dict[Any, Any]) -> bool:
    return all(key + 1 in table for key in range(len(table)))


def _module_records(parsed: Parsed) -> list[Record]:
    """The file names no parent classes. A module shows by its fields, or by its place in a container or graph."""
    work = 0
    found = set()
    for record in parsed.records:
        fields = record.fields
        children, node = fields.get("modules"), fields.get("data")
        children = children if isinstance(children, dict) else {}
        nodes = fields.get("forwardnodes")
        work += len(fields) + len(children) + (len(nodes) if isinstance(nodes, dict) else 0)
        _limits.RECORDS.check(work)  # records may share these tables
        if _looks_like_module(record):
            found.add(id(record))
            found.update(map(id, children.values()))
        elif record.class_name == "nngraph.Node" and isinstance(node, dict):
            found.add(id(node.get("module")))
    return [record for record in parsed.records if id(record) in found]


def _looks_like_module(record: Record) -> bool:
    is_criterion = record.class_name.endswith("Criterion") or isinstance(record.fields.get("output"), int | float)
    return not is_criterion and any(name in record.fields for name in ("output", "gradInput", "modules", "weight"))


def _fill(module: Module, fields: dict[str, Any], names: dict[Module, Any]) -> None:
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor) and value.numel}
    if "running_std" in tensors and "running_var" not in tensors:
        tensors["running_var"] = _variance(tensors["running_std"], fields.get("eps", DEFAULT_EPS))
    module.parameters = {name: tensors[name] for name in _parameter_names(module, tensors) if name in tensors}
    module.buffers = {name: tensors[name] for name in ("running_mean", "running_var") if name in tensors}
    module.options = _options_of(fields)
    taken = set(module.own_tensors())
    children = fields.get("modules")
    if module.class_name == "nn.gModule" or "forwardnodes" in fields:
        module.children = named_children([(name or names[child], child) for name, child in _graph_children(fields)])
        module.steps = _graph_steps(fields, list(module.children))
        taken |= {"modules", *_NODE_FIELDS}
    elif isinstance(children, list) and all(isinstance(child, Module) for child in children):
        module.children = named_children([(names[child], child) for child in children])
        taken.add("modules")
    module.attributes = {name: value for name, value in fields.items() if name not in taken}


def _parameter_names(module: Module, tensors: dict[str, Tensor]) -> list[str]:
    trained = with_gradients(tensors)
    return [*(_WEIGHT_NORM_PARAMETERS if module.class_name == "nn.WeightNorm" else ()), "weight", "bias", *trained]


def _check_depth(module: Module, depth: int, heights: dict[Module, int]) -> int:
    """The tree's height. It refuses one too deep, and a module inside itself, whose depth has no end."""
    _limits.TREE_DEPTH.check(depth + heights.get(module, 0))
    if module not in heights:
        heights[module] = max((1 + _check_depth(c, depth + 1, heights) for c in module.children.values()), default=0)
    return heights[module]


def _variance(inverse_deviation: Tensor, eps: object) -> Tensor:
    """Before 2016, batch normalisation stored 1 / sqrt(variance + eps) as `running_std`."""
    if not isinstance(eps, int | float) or inverse_deviation.dtype.kind != "float":
        raise damaged("a batch normalisation's eps or running_std is no real number")

    def produce() -> Iterator[Bytes]:
        import numpy as np

        from nnconvert._model.arrays import array_bytes, array_chunks

        for values in array_chunks(inverse_deviation):
            with np.errstate(all="ignore"):
                # The power is rounded once, alike on every processor, which `**` in float32 is not.
                variance = np.float_power(values, -2).astype(values.dtype) - values.dtype.type(eps)
            yield array_bytes(variance)

    computed = Tensor.computed(inverse_deviation.dtype, inverse_deviation.shape, produce)
    return replace(computed, device=inverse_deviation.device)


def _options_of(fields: dict[str, Any]) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in sorted(fields.items())
        if not name.startswith("_")
        and name not in _NOT_SETTINGS
        and _is_plain(value)
        and value != _GOES_WITHOUT_SAYING.get(name)
    }
    if "modules" in fields:
        settings.pop("size", None)  # Concat's last output size
    channels = {name: settings.pop(name) for name in _CHANNELS if name in settings}
    window = pop_window(settings)
    return channels | window | settings


def _is_plain(value: object, levels: int = 2) -> bool:
    if isinstance(value, list):
        return levels > 0 and 0 < len(value) <= _LONGEST_LIST and all(_is_plain(item, levels - 1) for item in value)
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_TEXT)


def _graph_children(fields: dict[str, Any]) -> list[tuple[Any, Module]]:
    """Each node's module with the node's name, in running order. Old files have no `modules` list."""
    return [(_name(data), data["module"]) for data in _nodes(fields) if isinstance(data.get("module"), Module)]


def _graph_steps(fields: dict[str, Any], child_names: list[str]) -> tuple[Step, ...] | None:
    """The dataflow; None for a graph that runs in another way: those of 2013 have dispatching nodes and criteria."""
    first, last = _data(fields.get("innode")), _data(fields.get("outnode"))
    names = iter(child_names)
    positions: dict[int, int] = {}
    steps: list[Step] = []
    for data in _nodes(fields):
        sources = [id(source) for source in _list_part(data.get("mapindex"))]
        module, item = data.get("module"), data.get("selectindex")
        is_plain = isinstance(module, Module | None) and (item is None or (type(item) is int and item > 0))
        if not is_plain or "criterion" in data or not all(source in positions for source in sources):
            return None
        inputs = (-1,) if data is first else tuple(positions[source] for source in sources)
        positions[id(data)] = len(steps)
        steps.append(Step(next(names) if module else None, inputs, None if item is None else item - 1))
    return tuple(steps) if id(first) in positions and positions.get(id(last)) == len(steps) - 1 else None


def _nodes(fields: dict[str, Any]) -> list[dict[Any, Any]]:
    nodes = fields.get("forwardnodes")
    if not isinstance(nodes, list):
        raise damaged("a gModule has no list of nodes")
    return [_data(node) for node in nodes]


def _data(node: object) -> dict[Any, Any]:
    data = node.fields.get("data") if isinstance(node, Record) else None
    return data if isinstance(data, dict) else {}


def _name(data: dict[Any, Any]) -> Any:
    annotations = data.get("annotations")
    return annotations.get("name") if isinstance(annotations, dict) else None


def _list_part(table: Any) -> list[Any]:
    if isinstance(table, dict):
        return [table[key] for key in takewhile(table.__contains__, count(1))]
    return table if isinstance(table, list) else []
