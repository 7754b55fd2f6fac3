"""The protobuf that `saveModule` writes: one BigDLModule message, whose tensors point to storages by id."""

from collections import Counter
from dataclasses import replace
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UsageError, damaged, truncated
from nnconvert._formats.bigdl.modules import BUFFER_NAMES, Edge, Wiring, build_module, in_holding_order, notes_on
from nnconvert._formats.bigdl.weight_file import find_weight_file, open_weight_file
from nnconvert._formats.parsing.wire import Message, Wire
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import FLOAT32, FLOAT64
from nnconvert._model.module import Module
from nnconvert._model.risks import unknown_classes
from nnconvert._model.source import Source
from nnconvert._model.storage import MissingStorage, Storage
from nnconvert._model.tensor import Tensor

# Field numbers from bigdl.proto, grouped by message.
_NAME, _CHILDREN, _WEIGHT, _BIAS, _SOURCES, _CLASS, _ATTRIBUTES, _VERSION = 1, 2, 3, 4, 5, 7, 8, 9
_NAME_POSTFIX, _MODULE_ID, _PARAMETERS = 11, 12, 16
_KEY, _VALUE = 1, 2
_DATA_TYPE, _SIZES, _STRIDES, _OFFSET, _IS_SCALAR, _STORAGE, _IS_QUANTIZED = 1, 2, 3, 4, 7, 8, 10
_FLOATS, _DOUBLES, _STORAGE_ID = 2, 3, 9
_INT32, _INT64, _FLOAT, _DOUBLE, _TEXT, _BOOL = 3, 4, 5, 6, 7, 8
_TENSOR, _MODULE, _TABLE, _ARRAY, _FORMAT = 10, 13, 14, 15, 16
_ARRAY_MODULES = 13
_TABLE_ENTRIES = 2

_DTYPES = {2: FLOAT32, 3: FLOAT64}
_PARAMETER_NAMES = {
    "Add": ["bias"],
    "CAdd": ["bias"],
    "SpatialSeparableConvolution": ["depthWeight", "pointWeight", "bias"],
}
_FULL_CONVOLUTION = ("nInputPlane", "nOutputPlane", "kW", "kH", "dW", "dH", "padW", "padH", "adjW", "adjH", "nGroup")
_BATCH_MODES = {0: None, 1: False, 2: True}
_UNKNOWN_BYTES = 1 << 62


def read_protobuf(source: Source, weight_file: Source | None) -> Contents:
    top = Wire(source, "the BigDL model").root()
    if _CLASS not in top or _VERSION not in top:  # they follow the children and the data
        raise truncated("the BigDL model")
    reader = _Reader(source)
    root = reader.module(top, 0)
    contents = Contents(
        "bigdl",
        root,
        [source.shown_as],
        writer=f"BigDL {top.text(_VERSION)}",
        references=sorted({module.class_name for module in reader.modules.values()}),
        notes=notes_on(reader.left_out),
        why_no_rates="BigDL's protobuf format does not record scaleW and scaleB; only Java streams do",
    )
    foreign = [name for name in contents.references if not name.startswith("com.intel.analytics.")]
    contents.read_risks = lambda: unknown_classes(foreign)  # BigDL calls each class's constructor
    inline = _entries(top, _ATTRIBUTES).get("global_storage")
    if inline is not None and weight_file is not None:
        raise UsageError("this BigDL model holds its own weights. Leave out --weights.")
    if inline is not None:
        reader.attach(_inline_storages(inline), big_endian=False)
    elif reader.unread or weight_file is not None:
        _attach_weight_file(reader, contents, source, weight_file)
    return contents


def _inline_storages(attribute: Message) -> dict[int, Storage]:
    """The entries are keyed by some tensor's id and have that view's size. Only their storages count."""
    entries = _entries(attribute.message(_TABLE), _TABLE_ENTRIES).values()
    storages = (entry.message(_TENSOR).message(_STORAGE) for entry in entries)
    return {s.integer(_STORAGE_ID): s.storage(field) for s in storages for field in (_FLOATS, _DOUBLES) if field in s}


def _attach_weight_file(reader: "_Reader", contents: Contents, model: Source, named: Source | None) -> None:
    ids = reader.unread.keys()
    found = open_weight_file(named, ids) if named else find_weight_file(model, ids)
    if isinstance(found, str):
        contents.notes.append(f"The values cannot be read: {found}")
        for storage in reader.unread.values():
            storage.problem = found
    else:
        contents.files.append(found.source.shown_as)
        reader.attach(dict(found.storages), big_endian=True)


class _Reader:
    """Builds the tree first, on stand-in storages, since their ids are what identifies a weight file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.modules: dict[object, Module] = {}
        self.unread: dict[int, MissingStorage] = {}
        self.left_out = 0
        self._tensors: list[tuple[Tensor, int]] = []

    def attach(self, storages: dict[int, Storage], big_endian: bool) -> None:
        for tensor, storage_id in self._tensors:
            if storage_id not in storages:
                raise damaged("a tensor points to a storage that the file does not hold")
            checked = replace(tensor, storage=storages[storage_id])
            tensor.storage, tensor.big_endian = checked.storage, big_endian

    def module(self, message: Message, depth: int) -> Module:
        _limits.TREE_DEPTH.check(depth)
        identity = _identity(message)
        if identity not in self.modules:
            self.modules[identity] = self._new_module(message, depth)
        return self.modules[identity]

    def _new_module(self, message: Message, depth: int) -> Module:
        class_name, attributes = message.text(_CLASS), _entries(message, _ATTRIBUTES)
        if not class_name:
            raise damaged("a layer has no class")
        kind = class_name.rpartition(".")[2]
        nodes = list(message.messages(_CHILDREN))
        children = [self.module(node, depth + 1) for node in nodes]
        for held in _held_modules(attributes):
            if _identity(held) not in self.modules:
                children.append(self.module(held, depth + 1))
        stored = {} if nodes else _parameters(message, kind)  # a container repeats those of all its layers
        stored |= {name: attributes[name].message(_TENSOR) for name in BUFFER_NAMES if name in attributes}
        tensors = {name: tensor for name, value in stored.items() if (tensor := self._tensor(value))}
        settings = _settings(kind, attributes) | {"name": message.text(_NAME) or None}
        return build_module(class_name, settings, tensors, children, _wiring(nodes, attributes))

    def _tensor(self, message: Message) -> Tensor | None:
        shape, dtype = tuple(message.integers(_SIZES)), _DTYPES.get(message.integer(_DATA_TYPE))
        if not shape and not message.integer(_IS_SCALAR):
            return None
        if dtype is None or message.integer(_IS_QUANTIZED):
            self.left_out += 1
            return None
        storage_id = message.message(_STORAGE).integer(_STORAGE_ID)
        storage = self.unread.setdefault(storage_id, MissingStorage(self._source, _UNKNOWN_BYTES, ""))
        tensor = Tensor(dtype, shape, storage, message.integer(_OFFSET) - 1, tuple(message.integers(_STRIDES)))
        self._tensors.append((tensor, storage_id))
        return tensor


def _identity(message: Message) -> object:
    """A layer that was added twice is written twice, with one id. Ids are hashes, so they alone prove nothing."""
    module_id = message.integer(_MODULE_ID)
    return (module_id, _node_name(message), message.text(_CLASS)) if module_id else message


def _node_name(message: Message) -> str:
    return message.text(_NAME) or message.text(_CLASS).rpartition(".")[2] + message.text(_NAME_POSTFIX)


def _entries(message: Message, number: int) -> dict[str, Message]:
    return {entry.text(_KEY): entry.message(_VALUE) for entry in message.messages(number)}


def _held_modules(attributes: dict[str, Message]) -> list[Message]:
    held = [(name, value.message(_MODULE)) for name, value in attributes.items() if _MODULE in value]
    arrays = [(name, value.message(_ARRAY)) for name, value in attributes.items() if _ARRAY in value]
    return in_holding_order(held + [(name, item) for name, array in arrays for item in array.messages(_ARRAY_MODULES)])


def _parameters(message: Message, kind: str) -> dict[str, Message]:
    """Old releases have a field each for weight and bias, and later ones a list without names."""
    if _PARAMETERS not in message:
        return {"weight": message.message(_WEIGHT), "bias": message.message(_BIAS)}
    listed = list(message.messages(_PARAMETERS))
    names = _PARAMETER_NAMES.get(kind, ["weight", "bias"])
    if len(listed) > len(names):
        names = [f"weight{index}" for index in range(len(listed))]
    return dict(zip(names, listed, strict=False))


def _settings(kind: str, attributes: dict[str, Message]) -> dict[str, Any]:
    """Undoes the encodings that single classes have, to give what a Java stream holds."""
    settings = {name: value for name, stored in attributes.items() if (value := _plain(stored)) is not None}
    if kind == "Reshape":
        settings["batchMode"] = _BATCH_MODES[settings.get("batchMode", 0)]
    elif kind == "Transpose":
        settings["permutations"] = [settings.pop(f"permutation_{index}") for index in range(settings.pop("size"))]
    elif kind == "SpatialFullConvolution" and "intParams" in settings:
        settings |= zip(_FULL_CONVOLUTION, settings.pop("intParams"), strict=True)
    return settings


def _plain(value: Message) -> Any:
    """Goes by the field that is there, since the stated type is often left unset."""
    if _ARRAY in value:
        return _plain_list(value.message(_ARRAY))
    if _FORMAT in value:
        return ("NCHW", "NHWC")[value.integer(_FORMAT)]
    items = _plain_list(value)
    return items[-1] if items else None


def _plain_list(message: Message) -> list[Any]:
    """An AttrValue and an ArrayValue have the same field numbers for these types."""
    integers = message.integers(_INT32) or message.integers(_INT64) or list(map(bool, message.integers(_BOOL)))
    return integers or message.floats(_DOUBLE, "d") or message.floats(_FLOAT, "f") or message.texts(_TEXT)


def _wiring(nodes: list[Message], attributes: dict[str, Message]) -> Wiring | None:
    """None for a container that is no graph, and for a graph whose edges the file does not determine."""
    if "inputNames" not in attributes or "outputNames" not in attributes:
        return None
    positions = {_node_name(node): position for position, node in enumerate(nodes)}
    if len(positions) < len(nodes):
        return None
    edges = {}
    for name, position in positions.items():
        sources, table = nodes[position].texts(_SOURCES), attributes.get(f"{name}_edges")
        stated = _entries(table.message(_TABLE), _TABLE_ENTRIES) if table else {}
        items = {source: item for source, value in stated.items() if (item := value.integer(_INT32)) != -1}
        uses = Counter(sources)
        # Items are keyed by their source's name, so of two items from one table only one is kept.
        if any(uses[source] > 1 for source in items) or not uses.keys() <= positions.keys():
            return None
        edges[position] = [Edge(positions[source], items.get(source)) for source in sources]
    inputs, outputs = ([positions[name] for name in _plain(attributes[side])] for side in ("inputNames", "outputNames"))
    return Wiring(inputs, outputs, edges)
