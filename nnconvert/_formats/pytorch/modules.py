"""Pickled `nn.Module` objects as Modules."""

from collections.abc import Iterator
from typing import Any

from nnconvert import _limits
from nnconvert._formats.parsing.budget import Budget
from nnconvert._model.module import Module
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import members, walk

_TABLES = ("_parameters", "_buffers", "_modules")
_DEEPEST = 8
# Where a module keeps them; "state" stands for a whole module that pickles itself as a tuple.
_PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "param", "state")
_LONGEST_TEXT, _LONGEST_LIST = 80, 8
_NOISE = frozenset({"training", "inplace", "transposed", "output_device", "head_dim", "activation_relu_or_gelu"})
_DEFAULTS: dict[str, object] = {
    "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros",
    "ceil_mode": False, "return_indices": False, "count_include_pad": True,
    "eps": 1e-5, "momentum": 0.1, "affine": True, "elementwise_affine": True, "track_running_stats": True,
    "scale_grad_by_freq": False, "sparse": False, "approximate": "none", "start_dim": 1, "end_dim": -1,
    "bias": True, "batch_first": False, "bidirectional": False, "dropout": 0, "proj_size": 0, "num_layers": 1,
    "add_zero_attn": False, "norm_first": False,
}  # fmt: skip
# Where one kind of layer differs, by a part of its class name.
_DEFAULTS_BY_KIND: dict[str, dict[str, object]] = {
    "Conv": {"stride": 1},
    "Embedding": {"norm_type": 2},
    "InstanceNorm": {"affine": False, "track_running_stats": False},
    "ReLU": {"threshold": 0, "value": 0},
    "LSTM": {"mode": "LSTM"},
    "GRU": {"mode": "GRU"},
}


class ModuleMaker:
    """Modules are filled after the whole pickle is read, since a child may be completed later than its parent."""

    def __init__(self, budget: Budget) -> None:
        self._sources: dict[GlobalName, str] = {}
        self._budget = budget
        self._by_record: dict[Record, Module] = {}
        self._unfilled: dict[Module, dict[Any, Any]] = {}
        self._ancestors: set[Module] = set()

    def with_source(self, kind: Any, _path: Any, source: Any) -> Any:
        """Legacy and tar files wrap a module's class with its source text, the first time that they name it."""
        if type(kind) is GlobalName and isinstance(source, str):
            self._sources[kind] = source
        return kind

    def begin(self, record: Record, state: Any) -> Module | None:
        """The Module that `record` turns out to be. References made before now keep the empty record."""
        if type(state) is tuple and _is_quantized(record.class_name) and "Conv" in record.class_name:
            record.state = state
            return self._opaque(record)
        if not isinstance(state, dict) or not all(table in state for table in _TABLES):
            return None
        source = self._sources.get(record.maker) if isinstance(record.maker, GlobalName) else None
        return self.add(record, Module(_class_name(record), "pytorch", source=source), state)

    def graph_module(self, state: dict[str, Any], _imports: str) -> Module | None:
        """torch.fx passes a traced module's attributes, its generated code among them, to a function."""
        module = self.begin(Record(GlobalName("torch.fx.graph_module", "GraphModule")), state)
        if module and isinstance(code := state.get("_code"), str):
            module.source = code
        return module

    def add(self, record: Record, module: Module, state: dict[Any, Any]) -> Module:
        self._by_record[record] = module
        self._unfilled[module] = state
        return module

    def finish(self) -> None:
        for module in reversed(list(self._unfilled)):  # the outermost first, so that a cycle is cut at its far end
            self._fill(module)

    def _fill(self, module: Module) -> None:
        state = self._unfilled.pop(module, None)
        if state is None:
            return
        self._ancestors.add(module)
        _limits.TREE_DEPTH.check(len(self._ancestors))
        parameters, buffers, children = (_table(state[table]) for table in _TABLES)
        transient = state.get("_non_persistent_buffers_set", ())
        self._budget.spend(len(state) + len(parameters) + len(buffers) + len(children) + len(transient))
        transient = {name for name in transient if isinstance(name, str)}
        module.attributes = {
            name: value for name, value in state.items() if isinstance(name, str) and name not in _TABLES
        }
        for name, value in parameters.items():
            (module.parameters if isinstance(value, Tensor) else module.attributes)[name] = value
        for name, value in buffers.items():
            (module.buffers if isinstance(value, Tensor) and name not in transient else module.attributes)[name] = value
        for name, value in children.items():
            self._adopt(module, name, value)
        if _is_quantized(module.class_name):
            module.parameters |= _packed_weights(module.attributes, self._budget)
        module.options = _shown_options(module)
        self._ancestors.remove(module)

    def _adopt(self, parent: Module, name: str, child: Any) -> None:
        if isinstance(child, Record):
            child = self._by_record.get(child) or self._opaque(child)
        if not isinstance(child, Module):
            parent.attributes[name] = child
        elif child in self._ancestors:
            package, _, class_name = child.class_name.rpartition(".")
            parent.attributes[name] = Record(GlobalName(package, class_name))
        else:
            self._fill(child)
            parent.children[name] = child

    def _opaque(self, record: Record) -> Module:
        """A module that pickles itself in a way of its own. What it holds is named by its place in that."""
        state: dict[str, Any] = {"state": record.state, **{table: {} for table in _TABLES}}
        for place in () if _is_quantized(record.class_name) else walk(record):
            self._budget.spend(1 + len(members(place.value)))
            if isinstance(place.value, Tensor | Module):
                state["_buffers" if isinstance(place.value, Tensor) else "_modules"][place.key] = place.value
        return self.add(record, Module(_class_name(record), "pytorch"), state)


def _is_quantized(class_name: str) -> bool:
    return class_name.startswith("torch.") and ".quantized." in class_name


def _table(table: Any) -> dict[str, Any]:
    entries = table.items if isinstance(table, Record) else table
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise TypeError("a module's parameters, buffers and children are dicts with names for keys")
    return entries


def _class_name(record: Record) -> str:
    """dill stores a class of the main script by value, as a call that makes the type."""
    maker = record.maker
    if isinstance(maker, Record) and len(maker.args) == 4 and isinstance(name := maker.args[1], str):
        return f"__main__.{name[: _limits.IDENTIFIER.most]}"
    match maker:  # how protocol 2 names a nested class
        case Record(GlobalName("builtins", "getattr"), (GlobalName() as outer, str(inner))):
            return f"{outer}.{inner[: _limits.IDENTIFIER.most]}"
    return record.class_name


def _packed_weights(attributes: dict[str, Any], budget: Budget) -> dict[str, Tensor]:
    """A layer has one weight and perhaps a bias; a recurrent cell has more, which are numbered."""
    packed = [attributes.get(name) for name in _PACKED_ATTRIBUTES]
    tensors = [
        tensor for tensor in _tensors(packed, budget, 0) if tensor.dtype.kind in ("quantized", "packed", "float")
    ]
    if len(tensors) > 2:
        return {f"packed{index}": tensor for index, tensor in enumerate(tensors)}
    return dict(zip(("weight", "bias"), tensors, strict=False))


def _tensors(value: object, budget: Budget, depth: int) -> Iterator[Tensor]:
    budget.spend(1)
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEEPEST:
        parts = (value.state,) if isinstance(value, Record) else value if isinstance(value, tuple | list) else ()
        for part in parts:
            yield from _tensors(part, budget, depth + 1)


def _shown_options(module: Module) -> dict[str, Any]:
    defaults = _defaults(module)
    options = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in module.attributes.items()
        if not name.startswith("_")
        and name not in _NOISE
        and _is_plain(value)
        and not _is_default(value, name, defaults)
    }
    if "weight" in module.parameters and module.attributes.get("bias", True) is None:
        options["bias"] = False
    return options


def _defaults(module: Module) -> dict[str, object]:
    if not module.class_name.startswith("torch.nn."):
        return {}
    return next((_DEFAULTS | own for kind, own in _DEFAULTS_BY_KIND.items() if kind in module.type), _DEFAULTS)


def _is_default(value: Any, name: str, defaults: dict[str, object]) -> bool:
    return name in defaults and all(part == defaults[name] for part in _parts(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    parts = _parts(value)
    is_short = 0 < len(parts) <= _LONGEST_LIST
    return is_short and all(isinstance(x, int | float | None) for x in parts) and any(x is not None for x in parts)


def _parts(value: Any) -> Any:
    return value if type(value) in (tuple, list) else (value,)
