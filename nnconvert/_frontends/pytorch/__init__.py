"""PyTorch's modules in evaluation mode, as every release since 0.1 stored them."""

from nnconvert._frontends.pytorch.classes import ATTENTION, CONTAINERS, LAYERS
from nnconvert._frontends.pytorch.stored import Stored
from nnconvert._frontends.pytorch.support import check_supported
from nnconvert._frontends.walk import Walk
from nnconvert._layers import expect
from nnconvert._layers.errors import label
from nnconvert._layers.value import Data
from nnconvert._model.module import Module
from nnconvert._wording import listing

__all__ = ["CLASS_NAMES", "check_supported", "lower_module"]

CLASS_NAMES = {
    name.rpartition(".")[2]
    for name in (*LAYERS, *CONTAINERS)
    if name != ATTENTION and not name.endswith(("._LinearWithBias", ".NonDynamicallyQuantizableLinear"))
}

# Settings that bear only on training, or that repeat what the weights show.
_NO_EFFECT = frozenset(
    """training inplace init nonlinearity p momentum dropout affine elementwise_affine track_running_stats num_batches_tracked
    running_mean running_var in_channels out_channels in_features out_features num_features num_channels num_parameters
    num_embeddings embedding_dim input_size hidden_size transposed padding_idx scale_grad_by_freq sparse
    include_last_offset threshold value name size scale_factor process_group kdim vdim head_dim
    q_proj_weight k_proj_weight v_proj_weight""".split()  # noqa: SIM905 - as a list it would fill a screen
)


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    b = walk.b
    layer = Stored(b, module)
    if module.class_name in CONTAINERS:
        return CONTAINERS[module.class_name](walk, layer, data)
    result = LAYERS[module.class_name](b, layer, expect.tensor(b, data))
    # A user's tag is harmless, but an option of a later release would look just the same.
    if unknown := sorted(name for name in module.attributes.keys() - layer.was_read - _NO_EFFECT if name[:1] != "_"):
        b.notes.append(
            f"{label(*b.place)} has attributes that PyTorch 2.14 ignores, as does the export: {listing(unknown)}."
        )
    return result
