"""What a frontend may state about its tensors, beside lowering them. One that states nothing is like torch.nn.

stored_layouts(root) -> dict[str, Layout]   by dotted name, each tensor that is stored otherwise than in torch.nn
TORCH_NAMES: dict[str, str]                 torch.nn's name for a layer's tensor, as {"kernel": "weight"}
torch_forms(root) -> dict[str, TorchForm]   by dotted name, each tensor that torch.nn holds in another layer or unit,
                                            and any that only torch.nn has, such as a second bias of zeros
LAYER_ROLES: dict[str, LayerRole]           by `Module.type`, where torch.nn's class names do not show the role
pixel_range(root) -> int | None             255 if the model itself scales pictures down from that
"""

from typing import Any, Literal, NamedTuple

from nnconvert._model.layout import Layout
from nnconvert._model.module import Module, join
from nnconvert._model.tensor import Tensor

LayerRole = Literal["norm", "embedding", "other"]


class TorchForm(NamedTuple):
    """The dotted name and the values that torch.nn has for a stored tensor."""

    name: str
    tensor: Tensor


def torch_forms(root: Module | None) -> dict[str, TorchForm]:
    find = _stated(root, "torch_forms")
    return find(root) if find else {}


def stored_layouts(root: Module | None) -> dict[str, Layout]:
    find = _stated(root, "stored_layouts")
    return find(root) if find else {}


def torch_names(root: Module | None) -> dict[str, str]:
    """The name that torch.nn would give each tensor, where that is another."""
    names = _stated(root, "TORCH_NAMES")
    if not (root and names):
        return {}
    leaves = ((path, leaf) for path, module in root.named_modules() for leaf in module.own_tensors())
    return {join(path, leaf): join(path, names[leaf]) for path, leaf in leaves if leaf in names}


def pixel_range(root: Module | None) -> int | None:
    find = _stated(root, "pixel_range")
    return find(root) if find else None


def layer_role(layer: Module) -> LayerRole | None:
    """The part that a layer plays, or None if it has no class."""
    roles: dict[str, LayerRole] = _stated(layer, "LAYER_ROLES") or {}
    return roles.get(layer.type) or _role_in_torch(layer.type)


def _role_in_torch(class_name: str) -> LayerRole | None:
    if class_name in ("Embedding", "EmbeddingBag"):
        return "embedding"
    return "norm" if "Norm" in class_name else "other" if class_name else None


def _stated(module: Module | None, name: str) -> Any:
    if module is None or module.framework is None:
        return None
    from nnconvert._frontends.lower import find_frontend  # a state dict need not wait for the lowering to load

    return getattr(find_frontend(module), name, None)
