"""TorchScript until 1.2, where model.json holds the module tree and a table of tensors."""

from dataclasses import replace
from typing import Any

from nnconvert import _limits
from nnconvert._formats.pytorch.archive import Archive
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import BY_NAME, FLOAT32, FLOAT64, UINT8
from nnconvert._model.module import Module
from nnconvert._model.record import Record
from nnconvert._model.tensor import Tensor

_DTYPES = BY_NAME | {"float": FLOAT32, "double": FLOAT64, "byte": UINT8}


def read_script_json(archive: Archive) -> Contents:
    model = archive.read_json("model.json")
    tensors = [_tensor(archive, entry) for entry in model.get("tensors", ())]
    attributes = archive.unpickle("attributes") if "attributes.pkl" in archive.records else ()
    root = _module(model["mainModule"], tensors, attributes, 0)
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
