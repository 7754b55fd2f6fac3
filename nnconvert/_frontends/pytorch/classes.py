"""The classes whose forward pass is known, by their full names."""

from collections.abc import Callable

from nnconvert._frontends.pytorch import activations, norms, reshaping, sequences, transformer, windows
from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._layers.value import Data
from nnconvert._model.sequentials import SEQUENTIALS, WRAPPERS

NN = "torch.nn.modules."
ENCODER = f"{NN}transformer.TransformerEncoder"
ENCODER_LAYER = f"{NN}transformer.TransformerEncoderLayer"
ATTENTION = f"{NN}activation.MultiheadAttention"

CONTAINERS: dict[str, Callable[[PyTorchSettings, Data], Data]] = {
    **dict.fromkeys(SEQUENTIALS, lambda layer, data: layer.walk.run_children(layer.module, data)),
    **dict.fromkeys(WRAPPERS, lambda layer, data: layer.walk.run("module", layer.child("module"), data)),
    f"{NN}linear.Identity": lambda layer, data: data,
    ENCODER: transformer.encoder,
    ENCODER_LAYER: transformer.encoder_layer,
}
LAYERS: dict[str, Rule] = {
    NN + name: rule
    for table in (activations.LAYERS, norms.LAYERS, reshaping.LAYERS, sequences.LAYERS, windows.LAYERS)
    for name, rule in table.items()
} | {ATTENTION: transformer.self_attention}
SELF_CONTAINED = {*CONTAINERS, *LAYERS} - {ATTENTION}  # attention takes one input only within an encoder layer
