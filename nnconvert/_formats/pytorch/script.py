"""TorchScript archives as Module trees. Their code is searched for declarations, and never compiled."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._formats.pytorch.archive import Archive
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import BY_NAME, FLOAT32, FLOAT64, UINT8
from nnconvert._model.module import Module
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.tensor import Tensor

_CODE = "holds TorchScript code, of which loading runs each __setstate__"
_CLASS = re.compile(r"^class (\w+)\(Module\):\n(?: .*\n?)*+", re.MULTILINE)
_NAME_LIST = re.compile(r"^  __(parameters|buffers)__ = \[(.*)", re.MULTILINE)
_CONSTANT = re.compile(r"^  (\w+) : Final\[[^=\n]*= ([\w .,'\"()\[\]+-]{1,80})$", re.MULTILINE)


class _Class(NamedTuple):
    source: str | None = None
    parameters: frozenset[str] = frozenset()
    buffers: frozenset[str] | None = None  # torch 1.4 does not tell them from other tensors
    constants: tuple[tuple[str, Any], ...] = ()


def read_script(archive: Archive) -> Contents:
    root = _ModuleReader(archive).read(archive.unpickle())
    constants = archive.unpickle("constants")
    archive.objects.log.doubt(_CODE)
    contents = archive.objects.contents("torchscript", root, archive.writer)
    contents.references = sorted({_demangled(name) for name in contents.references})
    archive.objects.log.forget("__torch__")  # the classes of that code
    if not any(module.own_tensors() for _, module in root.named_modules()):
        root.buffers = {f"c{index}": value for index, value in enumerate(constants) if isinstance(value, Tensor)}
        if root.buffers:
            contents.notes.append(
                "this model is frozen: its weights are nameless constants, listed as c0, c1 and so on."
            )
    return contents


class _ModuleReader:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.files: dict[str, dict[str, _Class]] = {}

    def read(self, top: Any) -> Module:
        if self._class_of(top) is None:
            raise damaged("its data.pkl holds no TorchScript module")
        modules: dict[Record, Module] = {}
        pending = [top]
        for record in pending:
            if record not in modules and (declared := self._class_of(record)):
                state = self._as_module_state(record, declared)
                module = Module(_demangled(record.class_name), "torchscript", source=declared.source)
                modules[record] = self.archive.objects.modules.add(record, module, state)
                pending += state["_modules"].values()
        return modules[top]

    def _as_module_state(self, record: Record, declared: _Class) -> dict[str, Any]:
        """Sorts the flat attributes into the tables that an `nn.Module` has."""
        fields = record.state if isinstance(record.state, dict) else {"state": record.state}
        self.archive.objects.budget.spend(len(fields) + len(declared.constants))
        state: dict[str, Any] = {**dict(declared.constants), "_parameters": {}, "_buffers": {}, "_modules": {}}
        for name, value in fields.items():
            if name in declared.parameters:
                state["_parameters"][name] = value
            elif isinstance(value, Tensor) and (declared.buffers is None or name in declared.buffers):
                state["_buffers"][name] = value
            elif self._class_of(value):
                state["_modules"][name] = value
            else:
                state.setdefault(name, value)
        return state

    def _class_of(self, value: object) -> _Class | None:
        """The declared class of `value`; None for anything but a module."""
        if not isinstance(value, Record) or not isinstance(value.maker, GlobalName):
            return None
        file = f"code/{value.maker.module.replace('.', '/')}.py"
        if file not in self.archive.records:  # archives for mobile may leave the code out
            return _Class() if "training" in value.fields else None
        if file not in self.files:
            code = self.archive.read(file).decode(errors="replace")
            self.archive.objects.budget.spend(code.count("\n"))
            self.files[file] = {found[1]: _declared(found[0]) for found in _CLASS.finditer(code)}
        return self.files[file].get(value.maker.name)


def _declared(source: str) -> _Class:
    names = {kind: frozenset(re.findall(r'"([^"]*)"', listed)) for kind, listed in _NAME_LIST.findall(source)}
    return _Class(source, names.get("parameters", frozenset()), names.get("buffers"), tuple(_constants(source)))


def _constants(source: str) -> Iterator[tuple[str, Any]]:
    for name, literal in _CONSTANT.findall(source):
        with suppress(SyntaxError, ValueError):  # such as `inf`
            yield name, ast.literal_eval(literal)


def _demangled(name: str) -> str:
    if not name.startswith("__torch__."):
        return name
    plain = re.sub(r"___torch_mangle_\d+\.", "", name.removeprefix("__torch__."))
    return plain if "." in plain else f"__main__.{plain}"


_DTYPES = BY_NAME | {"float": FLOAT32, "double": FLOAT64, "byte": UINT8}


def read_script_json(archive: Archive) -> Contents:
    """TorchScript until 1.2, where model.json holds the module tree and a table of tensors."""
    model = archive.read_json("model.json")
    tensors = [_tensor(archive, entry) for entry in model.get("tensors", ())]
    attributes = archive.unpickle("attributes") if "attributes.pkl" in archive.records else ()
    root = _module(model["mainModule"], tensors, attributes, 0)
    archive.objects.log.doubt(_CODE)
    return archive.objects.contents("torchscript", root, "PyTorch 1.0 to 1.2")


def _tensor(archive: Archive, entry: dict[str, Any]) -> Tensor:
    shape, strides = (tuple(map(int, entry.get(name, ()))) for name in ("dims", "strides"))
    placeless = Tensor(_DTYPES[entry["dataType"].lower()], shape, None, int(entry.get("offset", 0)), strides)
    tensor = archive.placed(placeless, entry["data"]["key"], str(entry.get("device", "cpu")))
    return replace(tensor, requires_grad=bool(entry.get("requiresGrad")))


def _module(entry: dict[str, Any], tensors: list[Tensor], attributes: Any, depth: int) -> Module:
    _limits.TREE_DEPTH.check(depth)
    module = Module("torch.jit.ScriptModule", "torchscript")
    for parameter in entry.get("parameters", ()):
        name, tensor = str(parameter["name"]), tensors[int(parameter["tensorId"])]
        if parameter.get("isBuffer"):
            module.buffers[name] = replace(tensor, requires_grad=None)
        else:
            module.parameters[name] = tensor
    for attribute in entry.get("attributes", ()):
        name, value = str(attribute["name"]), attributes[int(attribute["id"])]
        if attribute["type"] == "Tensor" and isinstance(value, Record):
            index = value.args[0] if value.args else value.state
            module.buffers[name] = replace(tensors[index], requires_grad=None)
        else:
            module.attributes[name] = value
    for child in entry.get("submodules", ()):
        module.children[str(child["name"])] = _module(child, tensors, attributes, depth + 1)
    return module
