"""Finds the layers, tensors and graphs in the Scala objects that `save` and training checkpoints write."""

import re
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnreadableError, damaged
from nnconvert._formats.bigdl.java_stream import parse
from nnconvert._formats.bigdl.modules import BUFFER_NAMES, Edge, Wiring, build_module, in_holding_order, notes_on
from nnconvert._formats.parsing.budget import Budget
from nnconvert._formats.parsing.layer_names import with_gradients
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module
from nnconvert._model.rates import Rates, number
from nnconvert._model.record import Record
from nnconvert._model.risks import Risk
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import plural

# Scala adds this to a class or a field that it compiles anew for one type of number.
_SPECIALISED = re.compile(r"\$mc[A-Z]+\$sp$")
_MODULE_FIELDS = ("output", "gradInput", "train")
_DATA_FORMAT = re.compile(r"\.DataFormat\$(N[CHW]{3})\$$")
_LONGEST_SETTING = 64
_DESERIALISATION = Risk("unknown", "is a Java object stream, whose loading runs code of each class that it names")
# Fields that look like a child or a setting and are neither. The protobuf does not hold them.
_HELPERS = ("tanh",)
_WORKING_VALUES = {
    "Concat": ("size",),
    "Reshape": ("inplace",),
    **dict.fromkeys(("ReLU6", "HardSigmoid"), ("minValue", "maxValue")),
}


def read_java(source: Source) -> Contents:
    top = parse(source)
    if not _is_module(top):
        held = top.class_name if isinstance(top, Record) else "a plain value"
        raise UnreadableError(
            f"this is a Java object stream that holds {held}, not a BigDL model. "
            "Of a training checkpoint, name the file that starts with `model`."
        )
    reader = _Reader(Budget(source.size))
    root = reader.module(top, 0)
    writer = "BigDL 2" if ".dllib." in root.class_name else "BigDL 0.x"
    references = sorted({module.class_name for module in reader.modules.values()})
    notes = notes_on(reader.left_out)
    return Contents(
        "bigdl-java",
        root,
        [source.shown_as],
        writer,
        references=references,
        notes=notes,
        read_rates=read_rates,
        read_risks=lambda: [_DESERIALISATION],
    )


class _Reader:
    def __init__(self, budget: Budget) -> None:
        self.modules: dict[Record, Module] = {}
        self.left_out = 0
        self._started: set[Record] = set()
        self._budget = budget

    def module(self, record: Record, depth: int) -> Module:
        _limits.TREE_DEPTH.check(depth)  # which also ends a container that holds itself
        if record not in self.modules:
            self._started.add(record)
            self.modules[record] = self._new_module(record, depth)
        return self.modules[record]

    def _new_module(self, record: Record, depth: int) -> Module:
        class_name, fields = _SPECIALISED.sub("", record.class_name), self._fields(record)
        nodes = self._items(fields.get("modules"))
        if not all(map(_is_module, nodes)):
            raise damaged(f"a {class_name} holds something that is no layer")
        children = [self.module(node, depth + 1) for node in nodes]
        held = ((name, value) for name, value in fields.items() if _is_module(value) and name not in _HELPERS)
        children += [self.module(layer, depth + 1) for layer in in_holding_order(held) if layer not in self._started]
        state = self._state(class_name, fields)
        tensors = {name: tensor for name, value in state.items() if (tensor := self._tensor(value))}
        working = _WORKING_VALUES.get(class_name.rpartition(".")[2], ())
        settings = {
            n: plain for n, value in fields.items() if n not in working and (plain := _plain(value)) is not None
        }
        wiring = self._wiring(nodes, fields) if "inputs" in fields and "outputs" in fields else None
        return build_module(class_name, settings, tensors, children, wiring)

    def _fields(self, value: object) -> dict[str, Any]:
        """Under the names in the source: Scala puts the class before a private field that a closure uses."""
        stored = value.fields if isinstance(value, Record) else {}
        self._budget.spend(1 + len(stored))
        return {
            _SPECIALISED.sub("", name).rpartition("$$")[2]: item for name, item in stored.items() if item is not None
        }

    def _items(self, sequence: object) -> list[Any]:
        """Of an array, an ArrayBuffer, a WrappedArray or a List."""
        if isinstance(sequence, Record):
            array = sequence.fields.get("array")
            is_list = sequence.class_name.endswith("List$SerializationProxy")
            sequence = sequence.elements[:-1] if is_list else array and array[: sequence.fields.get("size0")]
        items = sequence if isinstance(sequence, list) else []
        self._budget.spend(len(items))
        return items

    def _state(self, class_name: str, fields: dict[str, Any]) -> dict[str, Any]:
        trained = [] if class_name.startswith("com.intel.analytics.bigdl.") else with_gradients(fields)
        listed = {f"weight{index}": value for index, value in enumerate(self._items(fields.get("weights")))}
        return {name: fields[name] for name in ("weight", "bias", *trained, *BUFFER_NAMES) if name in fields} | listed

    def _tensor(self, value: object) -> Tensor | None:
        fields = self._fields(value)
        rank = fields.get("nDimension")
        if not rank:
            return None
        values = self._fields(fields.get("_storage")).get("values")
        if not isinstance(values, Tensor) or values.dtype.kind != "float":
            self.left_out += 1
            return None
        shape, strides = tuple(fields["_size"][:rank]), tuple(fields["_stride"][:rank])
        return Tensor(values.dtype, shape, values.storage, fields["_storageOffset"], strides, big_endian=True)

    def _wiring(self, nodes: list[Record], fields: dict[str, Any]) -> Wiring | None:
        """Follows the edges back from the outputs. None where they do not lead to each layer at most once."""
        positions = {node: position for position, node in enumerate(nodes)}
        inputs, outputs = self._items(fields["inputs"]), self._items(fields["outputs"])
        places: dict[Record, int] = {}
        incoming: dict[Record, list[tuple[Record, Any]]] = {}
        pending = [*inputs, *outputs]
        while pending:
            if (node := pending.pop()) not in places:
                stored = self._fields(node)
                if stored.get("element") not in positions:
                    return None
                places[node] = positions.pop(stored["element"])
                incoming[node] = [self._source(edge) for edge in self._items(stored.get("prevs"))]
                pending += [source for source, _ in incoming[node]]
        edges = {places[node]: [Edge(places[source], item) for source, item in into] for node, into in incoming.items()}
        return Wiring([places[node] for node in inputs], [places[node] for node in outputs], edges)

    def _source(self, edge: Record) -> tuple[Record, Any]:
        """A pair of node and edge, or in the first releases the bare node."""
        pair = self._fields(edge)
        return (pair["_1"], _plain(self._fields(pair["_2"]).get("fromIndex"))) if "_1" in pair else (edge, None)


def _is_module(value: object) -> bool:
    return isinstance(value, Record) and all(name in value.fields for name in _MODULE_FIELDS)


def _plain(value: object, levels: int = 2) -> Any:
    """A setting as a JSON value, out of its Option, box or pair. None for all else."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, list) and levels and len(value) <= _LONGEST_SETTING:
        items = [_plain(item, levels - 1) for item in value]
        return None if None in items else items
    if not isinstance(value, Record) or not levels:
        return None
    name, fields = value.class_name, value.fields
    if name == "scala.Tuple2$mcII$sp":
        return _plain([fields.get("_1$mcI$sp"), fields.get("_2$mcI$sp")], 1)
    if name.startswith(("scala.Some", "java.lang.")):
        return _plain(fields.get("value", fields.get("x")), levels - 1)
    return found[1] if (found := _DATA_FORMAT.search(name)) else None


def read_rates(checkpoint: Checkpoint) -> list[Rates]:
    """The `scaleW` and `scaleB` of each layer, which only Java streams record."""
    """Only leaves count: a scale that is set on a container is stored in its leaves."""
    scales = {
        name: (number(module.attributes.get("scaleW", 1)), number(module.attributes.get("scaleB", 1)))
        for name, module in checkpoint.named_modules()
        if not module.children
    }
    scaled = sum(pair != (1, 1) for pair in scales.values())
    reason = "scaleW and scaleB are 1 in every layer"
    if scaled:
        reason = f"scaleW or scaleB is not 1 in {scaled:,} of {plural(len(scales), 'layer')}"
    return [Rates(scaled > 0, reason, layers=scales)]
