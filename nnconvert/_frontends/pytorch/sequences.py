"""Linear, embedding and recurrent layers, and transformer encoders."""

from collections.abc import Callable

from nnconvert._frontends.pytorch.settings import PyTorchSettings, Rule
from nnconvert._layers import activation, attention, dense, expect, layout
from nnconvert._layers.arithmetic import Reduction, combine
from nnconvert._layers.builder import Builder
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


FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "torch.nn.functional.relu": lambda b, x: b.emit("Relu", x),
    "torch.nn.functional.gelu": activation.gelu,
    "torch._C._nn.gelu": activation.gelu,
}


def encoder(layer: PyTorchSettings, data: Data) -> Data:
    for step, child in layer.child("layers").children.items():
        data = layer.walk.run(f"layers.{step}", child, data)
    return layer.walk.run("norm", layer.child("norm"), data) if "norm" in layer.module.children else data


def encoder_layer(layer: PyTorchSettings, data: Data) -> Data:
    b = layer.b

    def run(name: str, x: Value) -> Value:
        return expect.tensor(b, layer.walk.run(name, layer.child(name), x))

    def feed_forward(x: Value) -> Value:
        x = run("linear1", x)
        if "activation" in layer.module.children:
            x = run("activation", x)
        else:
            x = FUNCTIONS[str(layer.get("activation", "torch.nn.functional.relu"))](b, x)
        return run("dropout2", run("linear2", run("dropout", x)))

    x = expect.tensor(b, data)
    expect.rank(b, x, 3, 2)
    for norm, block in (("norm1", lambda y: run("dropout1", run("self_attn", y))), ("norm2", feed_forward)):
        if layer.flag("norm_first"):
            x = combine(b, "Add", [x, block(run(norm, x))])
        else:
            x = run(norm, combine(b, "Add", [x, block(x)]))
    if layer.flag("norm_first"):  # it ends in an addition, which no child makes
        layer.walk.record(data, x)
    return x


def self_attention(layer: PyTorchSettings, x: Value) -> Value:
    """MultiheadAttention, as an encoder layer calls it."""
    b = layer.b
    if layer.optional_tensor("bias_k") or layer.optional_tensor("bias_v") or layer.flag("add_zero_attn"):
        raise b.unsupported("it has add_bias_kv or add_zero_attn")
    width, heads = layer.count("embed_dim"), layer.count("num_heads")
    if width % heads:
        raise layer.bad_setting("num_heads")
    weight, output = layer.tensor("in_proj_weight"), PyTorchSettings(layer.walk, layer.child("out_proj"))
    expect.weight_shape(b, weight, "in_proj_weight", (3 * width, width))
    expect.weight_shape(b, output.tensor("weight"), "out_proj.weight", (width, width))
    batch_axis = int(not layer.flag("batch_first") and x.rank == 3)

    def mix(packed: Value) -> Value:
        expect.name_axes(packed.shape[:2], ("batch", "sequence"))
        return attention.attend(b, packed, heads, width // heads)

    packed = dense.linear(b, x, weight, layer.optional_tensor("in_proj_bias"), "in_proj_")
    mixed = layout.batched(b, layout.swap_axes(b, packed, 0, batch_axis), 3, mix)
    # The axes go back last: onnxruntime crashes as it fuses that Transpose into a float16 MatMul.
    projected = dense.linear(b, mixed, output.tensor("weight"), output.optional_tensor("bias"), "out_proj.")
    return layout.swap_axes(b, projected, 0, batch_axis)
