"""Transformer encoders."""

from collections.abc import Callable

from nnconvert._frontends.pytorch.settings import PyTorchSettings
from nnconvert._layers import activation, attention, dense, expect, layout
from nnconvert._layers.arithmetic import combine
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import Data, Value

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
