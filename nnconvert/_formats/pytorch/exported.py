"""torch.export's .pt2 archives: the weights, in the module tree that the graph's nodes name."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, damaged
from nnconvert._formats.pytorch.archive import Archive
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.module import Module
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import Tensor

_OLD_PROGRAM = "serialized_exported_program.json"
_WEIGHTS = "data/weights/"
_CONSTANTS = "data/constants/"
_OLD_CONSTANTS = "serialized_constants.json"
_DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16",
    29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu",
    34: "uint32", 35: "uint64",
}  # fmt: skip
# One entry of a node's module stack: a key, the module's path and its class. Older releases add parentheses.
_STACK_ENTRY = re.compile(r"[^,]*,\(?([\w.]*),([\w.<>]+)\)?")


def read_exported(archive: Archive) -> Contents:
    programs = {
        name.removeprefix("models/").removesuffix(".json"): archive.read_json(name)
        for name in archive.records
        if name == _OLD_PROGRAM or (name.startswith("models/") and name.endswith(".json"))
    }
    if not programs:
        raise UnsupportedError("this .pt2 holds compiled code and no exported model. Save one with torch.export.save.")
    models = {name: _tree(archive, program, _weights(archive, name)) for name, program in programs.items()}
    archive.objects.log.doubt("holds a graph, which loading turns into Python code, and expressions that it evaluates")
    archive.objects.unread |= {archive.records[name]: name for name in _pickled_constants(archive)}
    release = next(iter(programs.values())).get("torch_version")
    writer = f"PyTorch {release}" if isinstance(release, str) else "PyTorch 2.1 to 2.7"
    contents = archive.objects.contents("pt2", next(iter(models.values())) if len(models) == 1 else models, writer)
    classes = {module.class_name for model in models.values() for _, module in model.named_modules()}
    contents.references = sorted({*contents.references, *classes} - {""})
    return contents


def _pickled_constants(archive: Archive) -> Iterator[str]:
    """The records that torch unpickles although their names do not show it."""
    for name in archive.records:
        if name == _OLD_CONSTANTS:
            yield name
        elif name.startswith(_CONSTANTS) and name.endswith("_constants_config.json"):
            entries = archive.read_json(name)["config"].values()
            pickled = (_CONSTANTS + entry["path_name"] for entry in entries if entry["use_pickle"])
            yield from filter(archive.records.__contains__, pickled)


def _weights(archive: Archive, model: str) -> Any:
    for name in ("serialized_state_dict.pt", "serialized_state_dict.json", f"{_WEIGHTS}{model}.pt"):
        if name in archive.records:
            return _load_nested(archive, name)
    load = cache(partial(_load_nested, archive))
    config = archive.read_json(f"{_WEIGHTS}{model}_weights_config.json")["config"]
    return {
        name: load(_WEIGHTS + entry["path_name"]) if entry["use_pickle"] else _raw_tensor(archive, entry)
        for name, entry in config.items()
    }


def _load_nested(archive: Archive, name: str) -> Any:
    """A record that is itself a file of torch.save."""
    storage = archive.record(name)
    archive.objects.unread.pop(storage, None)
    if not isinstance(storage, FileStorage):
        raise UnsupportedError(f"its record {name} was compressed again. Unzip the file, and name the folder.")
    return Archive.inside(storage.source, storage.start, storage.nbytes, archive.objects).unpickle()


def _raw_tensor(archive: Archive, entry: dict[str, Any]) -> Tensor:
    meta = entry["tensor_meta"]
    if meta["dtype"] not in _DTYPE_NAMES:
        raise UnsupportedError(f"a weight has the type numbered {meta['dtype']}, which nnconvert does not know.")
    shape, strides = (tuple(number["as_int"] for number in meta[name]) for name in ("sizes", "strides"))
    device = ":".join(str(part) for part in (meta["device"]["type"], meta["device"]["index"]) if part is not None)
    tensor = Tensor(
        BY_NAME[_DTYPE_NAMES[meta["dtype"]]], shape, None, meta["storage_offset"]["as_int"], strides, device
    )
    record = _WEIGHTS + entry["path_name"]
    if tensor.numel and record in archive.records and not archive.records[record].nbytes:
        tensor = replace(tensor, device="meta")  # a fake tensor, for which torch writes an empty record
    elif device != "meta":
        tensor = archive.placed(tensor, record, device)
    return replace(tensor, requires_grad=bool(meta["requires_grad"]) if entry["is_param"] else None)


def _tree(archive: Archive, program: dict[str, Any], weights: dict[str, Any]) -> Module:
    root = Module("", "torchscript")

    def module_at(path: str) -> Module:
        _limits.TREE_DEPTH.check(path.count("."))
        archive.objects.budget.spend(1 + path.count("."))
        module = root
        for step in path.split(".") if path else ():
            module = module.children.setdefault(step, Module("", "torchscript"))
        return module

    for path, class_name in _called_modules(program):
        module_at(path).class_name = class_name
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            raise damaged(f"its weight {name} is no tensor")
        path, _, leaf = name.rpartition(".")
        module = module_at(path)
        (module.buffers if tensor.requires_grad is None else module.parameters)[leaf] = tensor
    return root


def _called_modules(program: dict[str, Any]) -> Iterator[tuple[str, str]]:
    stacks = (node["metadata"].get("nn_module_stack", "") for node in program["graph_module"]["graph"]["nodes"])
    for entry in dict.fromkeys(entry for stack in stacks for entry in stack.split(";")):
        if found := _STACK_ENTRY.fullmatch(entry):
            yield found[1], found[2]
