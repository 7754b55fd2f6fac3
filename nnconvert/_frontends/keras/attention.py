"""Attention layers."""

from dataclasses import replace
from functools import partial

from nnconvert._frontends.keras.activations import masked_softmax
from nnconvert._frontends.keras.merging import drops_masks_of_lists, fold
from nnconvert._frontends.keras.settings import CallRule, KerasSettings
from nnconvert._layers import dense, expect, layout, products
from nnconvert._layers.arithmetic import add, compare, multiply, positions, reduce, subtract, where
from nnconvert._layers.builder import Builder
from nnconvert._layers.masked_steps import blend
from nnconvert._layers.size import Dim
from nnconvert._layers.value import Data, Value


def _near(b: Builder, queries: Dim, keys: Dim, ahead: int, behind: int | None = None) -> Value:
    """A [queries, keys] mask of the keys that lie at most so far from their query."""
    distance = subtract(b, positions(b, keys), layout.unsqueeze(b, positions(b, queries), 1))
    mask = where(b, compare(b, "LessOrEqual", distance, ahead), 1, 0)
    return mask if behind is None else where(b, compare(b, "GreaterOrEqual", distance, -behind), mask, 0)


def _heads(layer: KerasSettings, x: Value, part: str, heads: int, size: int) -> Value:
    """[..., steps, features] projected to [..., heads, steps, size]."""
    b, features = layer.b, layer.weight("kernel", part=part).shape[:1]
    kernel = layer.weight("kernel", (*features, heads, size), part).reshape((*features, heads * size))
    bias = layer.weight("bias", (heads, size), part).reshape((heads * size,)) if layer.flag("use_bias", True) else None
    return layout.swap_axes(
        b, layout.unflatten(b, dense.project(b, x, kernel, bias, f"{part}."), -1, (heads, size)), -2, -3
    )


def _joined(layer: KerasSettings, x: Value, heads: int, size: int) -> Value:
    """[..., heads, steps, size] projected to [..., steps, *output]."""
    b, part = layer.b, "attention_output"
    output = layer.weight("kernel", part=part).shape[2:]
    kernel = layer.weight("kernel", (heads, size, *output), part)
    width = kernel.numel // (heads * size)
    bias = layer.weight("bias", output, part).reshape((width,)) if layer.flag("use_bias", True) else None
    x = layout.flatten(b, layout.swap_axes(b, x, -2, -3), -2)
    return layout.unflatten(b, dense.project(b, x, kernel.reshape((heads * size, width)), bias, f"{part}."), -1, output)


def _masked_input(layer: KerasSettings, name: str, position: str) -> Value:
    x = layer.floats(layer.input(name, position))
    expect.rank_from(layer.b, x, 3)
    expect.name_axes(x.shape[-2:-1], ["length"])
    return replace(x, mask=layer.operand(f"{name}_mask")) if layer.has(f"{name}_mask") else x


def _allowed(layer: KerasSettings, query: Value, value: Value, key: Value) -> Value | None:
    """Which keys each query may see, for all heads alike unless the call says otherwise."""
    b, sizes = layer.b, (query.shape[-2], key.shape[-2])
    masks = [layout.unsqueeze(b, x.mask, axis) for x, axis in ((query, -1), (value, -2), (key, -2)) if x.mask]
    if layer.flag("use_causal_mask"):
        masks.append(_near(b, *sizes, 0))
    if layer.has("sliding_window"):
        masks.append(_near(b, *sizes, layer.count("sliding_window") - 1, layer.count("sliding_window") - 1))
    if layer.has("attention_mask"):
        masks.append(where(b, compare(b, "Equal", layer.operand("attention_mask"), 0), 0, 1))
    if masks and query.rank > 3:
        raise b.unsupported("it has a mask, and inputs of more than 3 axes")
    return (
        fold(b, "Min", [layout.unsqueeze(b, mask, 1) if mask.rank == 3 else mask for mask in masks]) if masks else None
    )


def _gives_zeros(layer: KerasSettings) -> bool:
    """Whether a query that may see no key gives zeros, and not the mean of all values."""
    has_own_softmax = layer.number("dropout", 0) > 0 or layer.flag("return_attention_scores")
    return has_own_softmax and not layer.is_before(3, 10)


def _multi_head(is_grouped: bool, layer: KerasSettings) -> Data:
    b, query, value = layer.b, _masked_input(layer, "query", "0"), _masked_input(layer, "value", "1")
    key = _masked_input(layer, "key", "2") if layer.has("key") or layer.has("2") else value
    heads, size = (
        layer.count("num_query_heads" if is_grouped else "num_heads"),
        layer.count(layer.named("key_dim", "head_dim")),
    )
    shared, value_size = layer.count("num_key_value_heads", heads), layer.count("value_dim", size)
    if layer.get("dropout"):
        layer.refuse_training()
    layer.ignore("output_shape", "key_mask")
    mask, positions_shape = _allowed(layer, query, value, key), query.shape[:-1]
    axes = [
        axis % query.rank for axis in layer.integers("attention_axes", default=[*range(1, query.rank - 1)], least=-32)
    ]
    if axes != [query.rank - 2]:
        if axes != list(range(1, query.rank - 1)) or layer.flag("return_attention_scores"):
            raise layer.bad_setting("attention_axes")
        query, value, key = (layout.flatten(b, x, 1, -2) for x in (query, value, key))
    keys, values = _heads(layer, key, "key", shared, size), _heads(layer, value, "value", shared, value_size)
    if shared != heads:
        keys, values = (layout.flatten(b, layout.repeat(b, x, -3, heads // shared), -4, -3) for x in (keys, values))
    queries = multiply(b, _heads(layer, query, "query", heads, size), size**-0.5)
    scores = products.matmul(b, queries, layout.swap_axes(b, keys, -1, -2))
    shares = masked_softmax(b, scores, mask, zeroes=mask is not None and _gives_zeros(layer))
    mixed = products.matmul(b, shares, values)
    if layer.flag("use_gate"):
        mixed = multiply(b, mixed, b.emit("Sigmoid", _heads(layer, query, "gate", heads, value_size)))
    y = _joined(layer, mixed, heads, value_size)
    y = replace(layout.reshape(b, y, (*positions_shape, *y.shape[query.rank - 1 :])), mask=query.mask)
    if mask is not None and not is_grouped:
        _take_masks_away(layer)
    return (y, shares) if layer.flag("return_attention_scores") else y


def _take_masks_away(layer: KerasSettings) -> None:
    """From Keras 3.8, the layer's inputs lose their masks, also for the layers that read them later."""
    given = (layer.values.get(name) for name in ("0", "1", "2", "query", "value", "key"))
    for x in given:
        if isinstance(x, Value) and x.mask and not layer.is_before(3, 8):
            x.mask = None


def _scores(layer: KerasSettings, query: Value, key: Value, is_additive: bool) -> Value:
    b = layer.b
    scale = b.weight(layer.weight("scale"), "scale") if layer.flag("use_scale") else 1
    if not is_additive and layer.choice("score_mode", ("dot", "concat"), "dot") == "dot":
        return multiply(b, products.matmul(b, query, layout.swap_axes(b, key, -1, -2)), scale)
    sums = add(b, layout.unsqueeze(b, query, -2), layout.unsqueeze(b, key, -3))
    if is_additive:
        return reduce(b, "Sum", multiply(b, b.emit("Tanh", sums), scale), [-1])
    gain = b.weight(layer.weight("concat_score_weight"), "concat_score_weight")
    return multiply(b, reduce(b, "Sum", b.emit("Tanh", multiply(b, sums, scale)), [-1]), gain)


def _attention(is_additive: bool, layer: KerasSettings) -> Data:
    b = layer.b
    query, value, *others = expect.tensors(b, tuple(map(layer.floats, layer.inputs())), 2)
    if layer.get("dropout"):
        layer.refuse_training()
    key = others[0] if others else value
    expect.rank_from(b, query, 3)
    expect.rank_from(b, key, 3)
    masks = [layout.unsqueeze(b, value.mask, -2)] if value.mask else []
    if layer.flag(layer.named("use_causal_mask", "causal")) or layer.flag("causal"):
        masks.append(_near(b, query.shape[-2], key.shape[-2], 0))
    mask = fold(b, "Min", masks) if masks else None
    zeroes = value.mask is not None and not layer.is_before(3, 16)
    shares = masked_softmax(b, _scores(layer, query, key, is_additive), mask, zeroes=zeroes)
    y = products.matmul(b, shares, value)
    if query.mask:
        y = replace(blend(b, query.mask, y, 0), mask=None if drops_masks_of_lists(layer) else query.mask)
    return (y, shares) if layer.flag("return_attention_scores") else y


CALLS: dict[str, CallRule] = {
    "MultiHeadAttention": partial(_multi_head, False),
    **dict.fromkeys(("GroupedQueryAttention", "GroupQueryAttention"), partial(_multi_head, True)),
    "Attention": partial(_attention, False),
    "AdditiveAttention": partial(_attention, True),
}
