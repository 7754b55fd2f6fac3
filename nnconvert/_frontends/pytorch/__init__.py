"""PyTorch's modules in evaluation mode, as every release since 0.1 stored them."""

from nnconvert._frontends.pytorch.classes import CONTAINERS, LAYERS, SELF_CONTAINED, check_supported
from nnconvert._frontends.pytorch.settings import PyTorchSettings
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.errors import label
from nnconvert._layers.value import Data
from nnconvert._model.module import Module
from nnconvert._wording import listing

__all__ = ["CLASS_NAMES", "check_supported", "lower_module"]

CLASS_NAMES = {name.rpartition(".")[2] for name in SELF_CONTAINED} - {
    "_LinearWithBias",
    "NonDynamicallyQuantizableLinear",
}

# Settings that bear only on training, or that repeat what the weights or other settings show.
_NO_EFFECT = frozenset({
    "training", "inplace", "init", "p", "momentum", "dropout", "scale_grad_by_freq", "sparse", "process_group",
    "affine", "elementwise_affine", "track_running_stats", "num_batches_tracked", "running_mean", "running_var",
    "in_channels", "out_channels", "in_features", "out_features", "num_features", "num_channels", "num_parameters",
    "num_embeddings", "embedding_dim", "padding_idx", "include_last_offset", "input_size", "hidden_size",
    "nonlinearity", "transposed", "threshold", "value", "name", "size", "scale_factor",
    "kdim", "vdim", "head_dim", "q_proj_weight", "k_proj_weight", "v_proj_weight",
})  # fmt: skip


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    b = walk.b
    layer = PyTorchSettings(walk, module)
    if module.class_name in CONTAINERS:
        return CONTAINERS[module.class_name](layer, data)
    if isinstance(data, tuple) and len(b.inputs) == 1:
        raise b.unsupported("the layer before it gives several results, so it would fail in PyTorch too")
    result = LAYERS[module.class_name](layer, expect.tensor(b, data))
    # A user's tag is harmless, but an option of a later release would look just the same.
    if unknown := sorted(name for name in module.attributes.keys() - layer.was_read - _NO_EFFECT if name[:1] != "_"):
        b.notes.append(f"{label(*b.place)}: left out {listing(unknown)}, which PyTorch 2.14 does not read either.")
    return result
