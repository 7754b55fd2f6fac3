"""Linear, embedding and recurrent layers."""

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._layers import dense, expect, layout
from nnconvert._layers.arithmetic import Reduction
from nnconvert._layers.recurrent import Direction, Kind, recur
from nnconvert._layers.value import Data, Value
from nnconvert._model.dtype import INT64

_BAG_MODES: dict[str, Reduction] = {"sum": "Sum", "mean": "Mean", "max": "Max"}
_KINDS: dict[str, tuple[Kind, ...]] = {"RNN": ("RNN_TANH", "RNN_RELU"), "GRU": ("GRU",), "LSTM": ("LSTM",)}
_CELL_KINDS: dict[str, Kind] = {"tanh": "RNN_TANH", "relu": "RNN_RELU", "GRUCell": "GRU", "LSTMCell": "LSTM"}


def _linear(layer: PyTorchSettings, x: Value) -> Value:
    return dense.linear(layer.b, x, layer.tensor("weight"), layer.optional_tensor("bias"))


def _embedding(layer: PyTorchSettings, x: Value) -> Value:
    if x.element.dtype not in (None, INT64):
        raise layer.b.unsupported("it needs indices, but an earlier layer computes floats")
    max_norm = None if layer.get("max_norm") is None else layer.number("max_norm")
    return dense.lookup(layer.b, x, layer.tensor("weight"), 0, max_norm, layer.number("norm_type", 2))


def _embedding_bag(layer: PyTorchSettings, x: Value) -> Value:
    expect.rank(layer.b, x, 2)
    rows, padding = _embedding(layer, x), layer.optional_integer("padding_idx")
    if padding is not None:
        padding %= layer.tensor("weight").shape[0]
    return dense.pool_bags(layer.b, x, rows, _BAG_MODES[layer.choice("mode", _BAG_MODES)], padding)


def _direction(layer: PyTorchSettings, suffix: str) -> Direction:
    biases = tuple(layer.tensor(f"bias_{part}{suffix}") for part in ("ih", "hh") if layer.flag("bias"))
    projection = layer.tensor(f"weight_hr{suffix}") if layer.integer("proj_size", 0) else None
    return Direction(layer.tensor(f"weight_ih{suffix}"), layer.tensor(f"weight_hh{suffix}"), biases, projection)


def _recurrent(layer: PyTorchSettings, x: Value) -> Data:
    b = layer.b
    expect.rank(b, x, 3, 2)
    kind = layer.choice("mode", _KINDS[layer.module.type])
    is_batched, batch_first = x.rank == 3, layer.flag("batch_first")
    x = layout.swap_axes(b, x, 0, int(batch_first)) if is_batched else layout.unsqueeze(b, x, 1)
    expect.name_axes(x.shape[:2], ("sequence", "batch"))
    ends = ("", "_reverse") if layer.flag("bidirectional") else ("",)
    by_layer = []
    for index in range(layer.count("num_layers")):
        x, *last = recur(b, x, kind, [_direction(layer, f"_l{index}{end}") for end in ends], f"_l{index}")
        by_layer.append(last)
    states = [layout.concat(b, parts, 0) for parts in zip(*by_layer, strict=True)]
    if not is_batched:
        return layout.squeeze(b, x, 1), _bare_if_one([layout.squeeze(b, state, 1) for state in states])
    return layout.swap_axes(b, x, 0, int(batch_first)), _bare_if_one(states)


def _cell(layer: PyTorchSettings, x: Value) -> Data:
    b = layer.b
    expect.rank(b, x, 2, 1)
    name = layer.module.type
    kind = _CELL_KINDS[layer.choice("nonlinearity", ("tanh", "relu")) if name == "RNNCell" else name]
    expect.size(b, x, -1, layer.integer("input_size"))
    step = layout.reshape(b, x, (1,) * (3 - x.rank) + x.shape)
    _, *states = recur(b, step, kind, [_direction(layer, "")])
    return _bare_if_one([layout.reshape(b, state, (*x.shape[:-1], state.shape[-1])) for state in states])


def _bare_if_one(states: list[Value]) -> Data:
    return states[0] if len(states) == 1 else tuple(states)


LAYERS: dict[str, Rule] = {
    **{f"linear.{name}": _linear for name in ("Linear", "NonDynamicallyQuantizableLinear", "_LinearWithBias")},
    "sparse.Embedding": _embedding,
    "sparse.EmbeddingBag": _embedding_bag,
    **{f"rnn.{name}": _recurrent for name in _KINDS},
    **{f"rnn.{name}Cell": _cell for name in _KINDS},
}
