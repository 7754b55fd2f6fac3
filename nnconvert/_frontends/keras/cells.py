"""One forward run of a recurrent cell: as ONNX's own operator where that can compute it, and otherwise step by step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnconvert._frontends.keras import windows
from nnconvert._frontends.keras.activations import ELEMENTWISE, activate, hard_sigmoid_slope, name_of
from nnconvert._frontends.keras.settings import KerasSettings
from nnconvert._layers import channels_last, dense, expect, layout, masked_steps, recurrent
from nnconvert._layers.arithmetic import add, filled, multiply, reduce, subtract
from nnconvert._layers.size import Dims
from nnconvert._layers.value import Value
from nnconvert._layers.window import Axis
from nnconvert._model.storage import MemoryStorage
from nnconvert._model.tensor import Tensor

CLASS_NAMES = ("SimpleRNNCell", "GRUCell", "LSTMCell")
# Each class's kind, and for each of ONNX's gates its place in Keras's order: z, r, h, or i, f, c, o.
_KINDS: dict[str, tuple[recurrent.Kind, list[int]]] = {
    "SimpleRNN": ("RNN_TANH", [0]),
    "GRU": ("GRU", [0, 1, 2]),
    "LSTM": ("LSTM", [0, 3, 1, 2]),
}
_OPERATOR_ACTIVATIONS = ("tanh", "sigmoid", "relu", "hard_sigmoid", "linear", "softsign")
Run = tuple[Value, list[Value]]  # every step's output, and the last states
Step = Callable[[Value, list[Value]], list[Value]]  # from a step's projected input and the states to the next states


class _Weights(NamedTuple):
    kernel: Tensor
    recurrent_kernel: Tensor
    bias: Tensor | None
    recurrent_bias: Tensor | None


def run(cell: KerasSettings, x: Value, states: list[Value], mask: Value | None) -> Run:
    """A masked step keeps the states, and repeats the last output."""
    if cell.module.type.startswith("ConvLSTM"):
        return _convolutional(cell, x, states, mask)
    b, kind = cell.b, cell.module.type.removesuffix("Cell")
    if kind not in _KINDS:
        raise b.unsupported(f"its cell is a {cell.module.type}")
    expect.rank(b, x, 3)
    weights, shape = _weights(cell, kind), (x.shape[0], cell.count("units"))
    names = [name_of(cell, "activation", "tanh") if "activation" not in cell.module.children else "a layer"]
    if kind != "SimpleRNN":
        names = [name_of(cell, "recurrent_activation", "sigmoid"), *names * (2 if kind == "LSTM" else 1)]
    start = _initial(cell, states, shape, 2 if kind == "LSTM" else 1)
    if not set(names) <= set(_OPERATOR_ACTIVATIONS):
        projected = dense.project(b, x, weights.kernel, weights.bias)
        return _unrolled(cell, projected, start, mask, _dense_step(cell, kind, weights))
    x, lengths = masked_steps.pack(b, x, mask) if mask else (x, None)
    variant = recurrent.Variant(_KINDS[kind][1], _options(cell, kind, names), [*start] if states else [], lengths)
    outputs, *ends = recurrent.recur(
        b, layout.swap_axes(b, x, 0, 1), _KINDS[kind][0], [_direction(weights)], "", variant
    )
    outputs, ends = layout.swap_axes(b, outputs, 0, 1), [layout.squeeze(b, end, 0) for end in ends]
    if mask is None:
        return outputs, ends
    has_steps = reduce(b, "Max", mask, [1])
    ends = [masked_steps.blend(b, has_steps, end, first) for end, first in zip(ends, start, strict=True)]
    return masked_steps.unpack(b, outputs, mask, _output_before(cell, start)), ends


def _initial(cell: KerasSettings, states: list[Value], shape: Dims, count: int) -> list[Value]:
    if len(states) not in (0, count):
        raise cell.b.unsupported(f"it has {count} states, and is given {len(states)}")
    for state in states:
        expect.same_shape(cell.b, state, shape)
    return states or [filled(cell.b, shape, 0)] * count


def _output_before(cell: KerasSettings, start: list[Value]) -> Value:
    """What masked steps give until the first that counts."""
    return start[0] if cell.is_before(2, 2, 5) and cell.is_standalone else filled(cell.b, start[0].shape, 0)


def _weights(cell: KerasSettings, kind: str) -> _Weights:
    units, kernel = cell.count("units"), cell.weight("kernel")
    width = units * len(_KINDS[kind][1])
    kernels = cell.weight("kernel", (*kernel.shape[:1], width)), cell.weight("recurrent_kernel", (units, width))
    if kind == "GRU" and cell.flag("reset_after") and (rows := cell.bias(2, width)):
        return _Weights(*kernels, *(recurrent.gate(rows, row, 2).reshape((width,)) for row in (0, 1)))
    return _Weights(*kernels, cell.bias(width), None)


def _direction(weights: _Weights) -> recurrent.Direction:
    biases: tuple[Tensor, ...] = ()
    if bias := weights.bias:
        biases = bias, weights.recurrent_bias or Tensor(bias.dtype, bias.shape, MemoryStorage(bytes(bias.nbytes)))
    return recurrent.Direction(weights.kernel.permute((1, 0)), weights.recurrent_kernel.permute((1, 0)), biases)


def _options(cell: KerasSettings, kind: str, names: list[str]) -> dict[str, Any]:
    lines = {"linear": (1.0, 0.0), "hard_sigmoid": (hard_sigmoid_slope(cell), 0.5)}
    titles = ["Affine" if name == "linear" else name.title().replace("_", "") for name in names]
    options: dict[str, Any] = {"activations": titles}
    if pairs := [lines[name] for name in names if name in lines]:
        options["activation_alpha"], options["activation_beta"] = map(list, zip(*pairs, strict=True))
    return options | {"linear_before_reset": int(cell.flag("reset_after"))} if kind == "GRU" else options


def _gates(cell: KerasSettings, x: Value, count: int) -> list[Value]:
    size = x.shape[1] // count
    return [layout.narrow(cell.b, x, 1, size * index, size) for index in range(count)]


def _gated(cell: KerasSettings, x: Value) -> Value:
    return activate(cell, x, "recurrent_activation", "sigmoid")


def _lstm_step(cell: KerasSettings, total: Value, memory: Value) -> list[Value]:
    b, (admit, keep, new, show) = cell.b, _gates(cell, total, 4)
    kept, admitted = multiply(b, _gated(cell, keep), memory), multiply(b, _gated(cell, admit), activate(cell, new))
    memory = add(b, kept, admitted)
    return [multiply(b, _gated(cell, show), activate(cell, memory)), memory]


def _dense_step(cell: KerasSettings, kind: str, weights: _Weights) -> Step:
    b = cell.b

    def recurred(state: Value) -> Value:
        return dense.project(b, state, weights.recurrent_kernel, weights.recurrent_bias, "recurrent_")

    def gru(x: Value, states: list[Value]) -> list[Value]:
        (state,), inputs, own = states, _gates(cell, x, 3), _gates(cell, recurred(states[0]), 3)
        update, reset = (_gated(cell, add(b, inputs[gate], own[gate])) for gate in (0, 1))
        if cell.flag("reset_after"):
            new = activate(cell, add(b, inputs[2], multiply(b, reset, own[2])))
        else:
            new = activate(cell, add(b, inputs[2], _gates(cell, recurred(multiply(b, reset, state)), 3)[2]))
        return [add(b, multiply(b, update, state), multiply(b, subtract(b, 1, update), new))]

    if kind == "LSTM":
        return lambda x, states: _lstm_step(cell, add(b, x, recurred(states[0])), states[1])
    return gru if kind == "GRU" else lambda x, states: [activate(cell, add(b, x, recurred(states[0])))]


def _unrolled(cell: KerasSettings, projected: Value, states: list[Value], mask: Value | None, step: Step) -> Run:
    b, output, outputs = cell.b, _output_before(cell, states), []
    for index, x in enumerate(layout.unstack(b, projected, 1)):
        following = step(x, states)
        results = [following[0], *following]
        if mask:
            counts = layout.select(b, mask, 1, index)
            results = [masked_steps.blend(b, counts, *pair) for pair in zip(results, [output, *states], strict=True)]
        output, *states = results
        outputs.append(layout.unsqueeze(b, output, 1))
    return layout.concat(b, outputs, 1), states


def _convolutional(cell: KerasSettings, x: Value, states: list[Value], mask: Value | None) -> Run:
    """The steps are computed with their channels first."""
    b, count, filters = cell.b, int(cell.module.type[-2]), cell.count("filters")
    expect.rank(b, x, count + 3)
    if name_of(cell, "activation", "tanh") not in ELEMENTWISE:
        raise cell.bad_setting("activation")
    axes, is_last = windows.window_axes(cell, count), cell.is_channels_last
    kernel = windows.stored_kernel(cell, "kernel", axes, (None, 4 * filters))
    own_kernel = windows.stored_kernel(cell, "recurrent_kernel", axes, (filters, 4 * filters))
    own_axes = [Axis(axis.kernel, padding="same") for axis in axes]
    frames = layout.flatten(b, layout.move_axis(b, x, -1, 2) if is_last else x, 0, 1)
    maps = windows.convolve(cell, frames, kernel, cell.bias(4 * filters), axes)
    states = [channels_last.first(b, state) for state in states] if is_last else states

    def step(x: Value, states: list[Value]) -> list[Value]:
        return _lstm_step(cell, add(b, x, windows.convolve(cell, states[0], own_kernel, None, own_axes)), states[1])

    start = _initial(cell, states, (x.shape[0], filters, *maps.shape[2:]), 2)
    outputs, states = _unrolled(cell, layout.reshape(b, maps, (*x.shape[:2], *maps.shape[1:])), start, mask, step)
    b.window = None
    if is_last:
        return layout.move_axis(b, outputs, 2, -1), [channels_last.last(b, state) for state in states]
    return outputs, states
