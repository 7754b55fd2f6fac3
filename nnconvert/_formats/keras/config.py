"""A model's JSON as a tree of modules, still without weights.

A module's `attributes` are its config, and these facts for the frontend:

    keras_version, backend    of the writer, as far as the file tells
    kind                      "layer", "operator", or "custom" where the file shows that the class is not Keras's
    inbound_nodes             for a graph: each child's calls, as stored
    stored_at                 for a layer whose weights lie at another place in the tree: that place
    problem                   why its weights could not be told apart
    saved                     for the whole model: its description, its weights' Source, and Keras's suffix for that
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.module import DeclaredInput, Module

MODELS = ("Sequential", "Functional", "Model")
_OWN_PACKAGE = re.compile(r"(tf_|tensorflow\.(python\.)?)?keras(\.|$)")
_OPERATOR_PACKAGE = re.compile(r"keras\.(src\.)?(ops|activations)")
_WRAPPED = ("layer", "backward_layer", "cell", "activation")
_FACTS = ("keras_version", "backend", "kind", "inbound_nodes", "stored_at", "problem", "saved")
_NOT_SHOWN = re.compile(r"name|dtype|seed|sparse|ragged|(input|output)_layers|.*(initializer|regularizer|constraint)")
_USUAL = {"trainable": True, "data_format": "channels_last", "activation": "linear", "use_bias": True, "groups": 1}


class Writer(NamedTuple):
    version: str | None
    backend: str | None


def read_module(entry: dict[str, Any], writer: Writer, depth: int = 0) -> Module:
    _limits.TREE_DEPTH.check(depth)
    if not _is_entry(entry):
        raise damaged("its description of the model lacks a class_name or a config")
    class_name, config = str(entry["class_name"]), entry["config"]
    _limits.IDENTIFIER.check(len(class_name))
    config = {"layers": config} if isinstance(config, list) else dict(config)  # Keras 2.0's Sequential
    for fact in _FACTS:
        config.pop(fact, None)
    package = entry.get("module")
    module = Module(f"{package}.{class_name}" if package else class_name, "keras")
    facts = {"keras_version": writer.version, "backend": writer.backend, "kind": _kind(entry, config, writer)}
    if _is_list_of_entries(config.get("layers")):
        facts["inbound_nodes"] = _add_layers(module, config.pop("layers"), writer, depth)
    for key in _WRAPPED:
        if _is_entry(config.get(key)):
            module.children[key] = read_module(config.pop(key), writer, depth + 1)
    if module.type == "Bidirectional" and "layer" in module.children:
        module.children = _directions(module.children, entry["config"]["layer"], writer, depth)
    module.options = {key: value for key, value in config.items() if _is_worth_showing(key, value)}
    module.attributes = config | facts
    if module.type in MODELS:
        _declare_ports(module, entry.get("build_config") or {})
    return module


def _kind(entry: dict[str, Any], config: dict[str, Any], writer: Writer) -> str:
    """An .h5 file names no packages. There, only an operator of Keras 3 lacks `trainable`."""
    if "module" in entry:
        package = entry["module"] or ""
        if not _OWN_PACKAGE.match(package):
            return "custom"
        return "operator" if _OPERATOR_PACKAGE.match(package) else "layer"
    is_layer = "trainable" in config or entry["class_name"] in ("InputLayer", "Pipeline", *MODELS)
    return "layer" if is_layer or (writer.version or "3")[0] < "3" else "operator"


def _is_entry(value: object) -> bool:
    return isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict | list)


def _is_list_of_entries(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_entry, value))


def _add_layers(model: Module, entries: list[dict[str, Any]], writer: Writer, depth: int) -> Any:
    """Makes the children, and returns their calls by name."""
    _limits.GRAPH_NODES.check(len(entries))
    calls = {}
    for position, entry in enumerate(entries):
        child = read_module(entry, writer, depth + 1)
        name = entry.get("name") or child.attributes.get("name") or str(position)
        if not isinstance(name, str) or (name in model.children and model.type != "Sequential"):
            raise damaged(f"its layers do not each have a name of their own ({str(name)[:40]})")
        if name in model.children:  # a Sequential can hold one layer twice
            name = f"{name}_{position}"
        model.children[name], calls[name] = child, entry.get("inbound_nodes") or []
    return calls


def _directions(stored: dict[str, Module], entry: dict[str, Any], writer: Writer, depth: int) -> dict[str, Module]:
    """Keras 2 stores the backward layer only if it is no mirror of the forward one."""
    backward = stored.get("backward_layer")
    if backward is None:
        mirrored = entry["config"] | {"go_backwards": not entry["config"].get("go_backwards")}
        backward = read_module(entry | {"config": mirrored}, writer, depth + 1)
    return {"forward_layer": stored["layer"], "backward_layer": backward}


def _is_worth_showing(key: str, value: object) -> bool:
    if key in _USUAL:
        return value != _USUAL[key]
    is_plain = not isinstance(value, dict) and len(str(value)) < 100
    is_undilated = key == "dilation_rate" and value in ([1], [1, 1], [1, 1, 1])
    return is_plain and value is not None and value is not False and not is_undilated and not _NOT_SHOWN.fullmatch(key)


def _declare_ports(model: Module, build_config: dict[str, Any]) -> None:
    """A graph's `input_layers` and `output_layers` become flat lists, in the order in which Keras flattens them."""
    settings, names = model.attributes, list(model.children)
    if "input_layers" in settings and "output_layers" in settings:
        inputs, outputs = (list(_ports(settings[side])) for side in ("input_layers", "output_layers"))
        settings["input_layers"], settings["output_layers"] = ([port for _, port in s] for s in (inputs, outputs))
        model.inputs = tuple(_declared(name, model.children[port[0]].attributes) for name, port in inputs)
        model.output_names = tuple(name for name, _ in outputs)
    elif model.type == "Sequential" and names:
        first = model.children[names[0]]
        built_for = settings.get("build_input_shape") or build_config.get("input_shape")
        name = names[0] if first.type == "InputLayer" else f"{names[0]}_input"
        declared = _declared(name, first.attributes, built_for, has_dtype=first.type == "InputLayer")
        model.inputs = (declared,) if declared.shape else first.inputs
        model.output_names = (names[-1],)


def _ports(stored: Any, key: str | None = None) -> Iterator[tuple[str, list[Any]]]:
    """Each [layer, call, output], with its key in a dict or else its layer's name."""
    if isinstance(stored, dict) and stored.get("class_name") == "__tuple__":
        yield from _ports(stored["items"] if "items" in stored else stored["config"]["value"], key)
    elif isinstance(stored, dict):
        for name in sorted(stored):
            yield from _ports(stored[name], name)
    elif stored and isinstance(stored[0], str):
        yield key or stored[0], stored
    else:
        for item in stored:
            yield from _ports(item, key)


def _declared(name: str, config: dict[str, Any], built_for: Any = None, has_dtype: bool = True) -> DeclaredInput:
    """The batch stays open, as Keras itself takes any."""
    shape = config.get("batch_shape") or config.get("batch_input_shape") or built_for
    if isinstance(shape, dict):
        shape = shape.get("items")
    is_sound = isinstance(shape, list) and all(n is None or (type(n) is int and 0 < n < 1 << 40) for n in shape)
    dtype = BY_NAME.get(str(config.get("dtype"))) if has_dtype else None
    is_whole = dtype is not None and dtype.kind in ("int", "uint", "bool")
    return DeclaredInput(name, (None, *shape[1:]) if is_sound else None, dtype if is_whole else None)
