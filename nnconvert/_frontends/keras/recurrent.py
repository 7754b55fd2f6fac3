"""Recurrent layers: their inputs, states, masks and directions. `cells.py` has what one run computes."""

from dataclasses import replace

from nnconvert._frontends.keras import cells
from nnconvert._frontends.keras.arguments import Arguments
from nnconvert._frontends.keras.merging import fold
from nnconvert._frontends.keras.settings import CallRule, KerasSettings
from nnconvert._layers import expect, indexing, layout
from nnconvert._layers.arithmetic import Binary, divide
from nnconvert._layers.masked_steps import blend
from nnconvert._layers.value import Data, Value, leaves

_MERGES: dict[str, Binary] = {"sum": "Add", "ave": "Add", "mul": "Mul"}


def _sequence_and_states(layer: KerasSettings) -> tuple[Value, list[Value], Value | None]:
    """Also the mask that is obeyed: Keras 3 passes none on by itself to a call that has an initial state."""
    x, *states = map(layer.floats, layer.inputs())
    if layer.has(name := layer.named("initial_state", "1")):
        states += map(layer.floats, layer.inputs(name))
    if layer.get("dropout") or layer.get("recurrent_dropout"):
        layer.refuse_training()
    is_lost = states and x.mask and not layer.has("mask") and not layer.is_before(3)
    return x, states, None if is_lost else x.mask


def _mask_after(layer: KerasSettings, x: Value, gives_sequence: bool) -> Value | None:
    """Keras 3.16's recurrent layers drop the mask."""
    return x.mask if x.mask and gives_sequence and layer.is_before(3, 16) else None


def _recurrent(layer: KerasSettings) -> Data:
    b, (given, states, mask) = layer.b, _sequence_and_states(layer)
    expect.rank_from(b, given, 3)
    expect.name_axes(given.shape[1:2], ["length"])
    if mask:
        expect.same_shape(b, mask, given.shape[:2])
    if layer.flag("stateful"):
        b.notes.append(f"{b.place.name} is stateful, but each run of the export starts from a state of zeros.")
    x = given
    if layer.flag("go_backwards"):
        x, mask = indexing.flip(b, x, 1), mask and indexing.flip(b, mask, 1)
    cell = KerasSettings(layer.walk, layer.child("cell"), Arguments([], {})) if layer.module.type == "RNN" else layer
    outputs, states = cells.run(cell, x, states, mask)
    if cell is not layer:
        cell.refuse_unread()
    if layer.flag("zero_output_for_mask") and mask:
        outputs = blend(b, mask, outputs, 0)
    gives_sequence = layer.flag("return_sequences")
    y = outputs if gives_sequence else layout.select(b, outputs, 1, -1)
    y = replace(y, mask=_mask_after(layer, given, gives_sequence))
    return (y, *states) if layer.flag("return_state") else y


def _bidirectional(layer: KerasSettings) -> Data:
    b, (x, states, mask) = layer.b, _sequence_and_states(layer)
    gives_sequence = bool(layer.child("forward_layer").attributes.get("return_sequences"))
    zeroes = gives_sequence and not (layer.is_standalone or layer.is_before(2, 2))
    results, half = [], len(states) // 2
    for name, own in (("forward_layer", states[:half]), ("backward_layer", states[half:])):
        named = {"mask": mask, "zero_output_for_mask": zeroes, "training": layer.get("training")}
        arguments = Arguments([[replace(x, mask=None), *own]], named)
        results.append(list(leaves(layer.walk.run(name, layer.child(name), (x, *own), arguments))))
    (forward, *forward_states), (backward, *backward_states) = results
    parts = [forward, indexing.flip(b, backward, 1) if gives_sequence else backward]
    if layer.has("merge_mode"):
        mode = layer.choice("merge_mode", ("concat", *_MERGES))
        merged = layout.concat(b, parts, -1) if mode == "concat" else fold(b, _MERGES[mode], parts)
        parts = [divide(b, merged, 2) if mode == "ave" else merged]
    outputs = (
        *(replace(y, mask=_mask_after(layer, x, gives_sequence)) for y in parts),
        *forward_states,
        *backward_states,
    )
    layer.walk.record((forward, backward), outputs)
    return outputs[0] if len(outputs) == 1 else outputs


CALLS: dict[str, CallRule] = {
    **dict.fromkeys(("SimpleRNN", "GRU", "LSTM", "RNN", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"), _recurrent),
    "Bidirectional": _bidirectional,
}
