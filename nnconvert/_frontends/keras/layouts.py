"""How Keras's tensors differ from torch.nn's, for `copy`, `diff` and `scaling`."""

import math
from collections.abc import Iterator
from itertools import chain

from nnconvert._frontends.facts import LayerRole, TorchForm
from nnconvert._frontends.keras.feature_order import flattened_layouts
from nnconvert._frontends.keras.settings import release_of
from nnconvert._frontends.keras.windows import kernel_order
from nnconvert._layers.recurrent import gate
from nnconvert._model.layout import Layout, permuted, unmoved
from nnconvert._model.module import Module, join
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Shape, Tensor

TORCH_NAMES = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "embeddings", "gamma", "alpha", "scale"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
LAYER_ROLES: dict[str, LayerRole] = {"Normalization": "other"}
# By the number of gates: for each of torch.nn's, its place in Keras's order.
_TORCH_GATES = {1: [0], 3: [1, 0, 2], 4: [0, 1, 2, 3]}
_MAY_BE_FLIPPED = "Theano or Keras 1 saved it, so its windows may be flipped or lie in another order"
_RESET_BEFORE = "its GRU has reset_after=False, which torch.nn.GRU cannot compute"


def stored_layouts(root: Module) -> dict[str, Layout]:
    layouts = {
        join(path, role): layout
        for path, layer in root.named_modules()
        for role, tensor in layer.parameters.items()
        if (layout := _layout(layer, path.rpartition(".")[2], role, tensor.shape))
    }
    layouts |= flattened_layouts(root, layouts)
    if root.attributes.get("backend") == "theano" or (release_of(root) or (3,)) < (2,):
        windows = (name for name, layout in layouts.items() if len(layout.split) > 2)
        layouts |= {name: layouts[name]._replace(doubt=_MAY_BE_FLIPPED) for name in windows}
    return layouts


def _layout(layer: Module, name: str, role: str, shape: Shape) -> Layout | None:
    """By roles and shapes, which a file of weights alone has too."""
    if role == "bias" and name in ("query", "key", "value", "gate"):
        return unmoved((math.prod(shape),))
    if not role.endswith("kernel") or len(shape) < 2:
        return None
    if len(shape) == 2:
        is_odd_gru = _gate_count(layer) == 3 and not _resets_after(layer)
        return permuted(shape, (1, 0))._replace(doubt=_RESET_BEFORE if is_odd_gru else None)
    if len(shape) == 3 and name in ("query", "key", "value", "gate"):
        return permuted((shape[0], shape[1] * shape[2]), (1, 0))
    if len(shape) == 3 and name == "attention_output":
        return permuted((shape[0] * shape[1], shape[2]), (1, 0))
    if layer.type == "EinsumDense":
        return None
    grouped = (*shape[:-2], 1, shape[-2] * shape[-1]) if role == "depthwise_kernel" else shape
    return permuted(grouped, kernel_order(len(shape)))


def torch_forms(root: Module) -> dict[str, TorchForm]:
    forms: dict[str, TorchForm] = {}
    for path, layer in root.named_modules():
        if "pointwise_kernel" in layer.parameters:
            names = {
                "depthwise_kernel": "depthwise.weight",
                "pointwise_kernel": "pointwise.weight",
                "bias": "pointwise.bias",
            }
            found = [(role, names.get(role, role), tensor) for role, tensor in layer.parameters.items()]
            forms |= {join(path, role): TorchForm(join(path, name), tensor) for role, name, tensor in found}
        elif _gate_count(layer):
            owner, suffix = _recurrent_owner(path)
            found = list(_recurrent_forms(layer))
            forms |= {join(path, role): TorchForm(join(owner, name + suffix), tensor) for role, name, tensor in found}
    return forms


def _gate_count(layer: Module) -> int | None:
    """None for a layer that is no LSTM, GRU or SimpleRNN."""
    kernel, own = (layer.parameters.get(role) for role in ("kernel", "recurrent_kernel"))
    if not kernel or not own or len(own.shape) != 2 or not own.numel or layer.type.startswith("CuDNN"):
        return None
    gates, rest = divmod(own.shape[1], own.shape[0])
    bias = layer.parameters.get("bias")
    fits = kernel.shape[1:] == own.shape[1:] and (not bias or bias.shape in (own.shape[1:], (2, own.shape[1])))
    return gates if fits and not rest and gates in _TORCH_GATES else None


def _resets_after(layer: Module) -> bool:
    bias = layer.parameters.get("bias")
    return len(bias.shape) == 2 if bias else bool(layer.attributes.get("reset_after"))


def _recurrent_owner(path: str) -> tuple[str, str]:
    """The path of the layer that torch.nn would have, and the ending of this direction's names."""
    steps = [step for step in path.split(".") if step != "cell" and "_cell" not in step]
    if steps and steps[-1].startswith(("forward_", "backward_")):
        return ".".join(steps[:-1]), "_l0_reverse" if steps[-1].startswith("backward_") else "_l0"
    return ".".join(steps), "_l0"


def _recurrent_forms(layer: Module) -> Iterator[tuple[str, str, Tensor]]:
    """Each role, torch.nn's name for it, and its gates in torch.nn's order. A second bias is made of zeros."""
    order = _TORCH_GATES[_gate_count(layer) or 1]

    def reordered(tensor: Tensor) -> Tensor:
        """Along the last axis."""
        if order == sorted(order):
            return tensor
        backwards = range(len(tensor.shape) - 1, -1, -1)
        parts = [gate(tensor.permute(backwards), index, len(order)) for index in order]
        whole = Tensor.computed(tensor.dtype, tensor.shape[::-1], lambda: chain(*(part.chunks() for part in parts)))
        return whole.permute(backwards)

    yield "kernel", "weight_ih", reordered(layer.parameters["kernel"])
    yield "recurrent_kernel", "weight_hh", reordered(layer.parameters["recurrent_kernel"])
    if (bias := layer.parameters.get("bias")) and len(bias.shape) == 2:
        yield "bias", "bias_ih", reordered(gate(bias, 0, 2).reshape(bias.shape[1:]))
        yield "recurrent_bias", "bias_hh", reordered(gate(bias, 1, 2).reshape(bias.shape[1:]))
    elif bias:
        yield "bias", "bias_ih", reordered(bias)
        yield "recurrent_bias", "bias_hh", Tensor(bias.dtype, bias.shape, MemoryStorage(bytes(bias.nbytes)))
