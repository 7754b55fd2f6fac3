"""Pairs a fused layer, such as `qkv`, with the separate ones of the other model.

The separate layers are paired as one stand-in of the fused shape. Their own sizes then say where to cut.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from nnconvert._model.cast import dequantized
from nnconvert._model.layout import unmoved
from nnconvert._model.tensor import Tensor
from nnconvert._ops.copy.parts import as_weight
from nnconvert._ops.copy.plan import Pair, Plan
from nnconvert._weights.pairing.layers import LayerWeights, layer_name
from nnconvert._weights.pairing.weights import Part, Weight
from nnconvert._wording import listing


class _Fusion(NamedTuple):
    word: str
    parts: re.Pattern[str]  # finds a separate layer's word, with one group for each place in the fused layer
    fused: re.Pattern[str]


_FUSIONS = (
    _Fusion(
        "qkv",
        re.compile(r"(?<![a-z])(?:(w?q|query)|(w?k|key)|(w?v|value))(?![a-z])(?=[^.]*$)", re.IGNORECASE),
        re.compile(r"(qkv|in_proj|c_attn|query_key_value|w_pack)[^.]*$", re.IGNORECASE),
    ),
    _Fusion("gate_up", re.compile(r"(?<![a-z])(?:(gate)|(up))(?![a-z])(?=[^.]*$)"), re.compile(r"gate_up[^.]*$")),
)
# Known to go head by head, always or by a setting: GPT-NeoX, BLOOM, Falcon, Megatron; InternLM2; CodeGen; MaxViT.
_INTERLEAVED = re.compile(r"(query_key_value|linear_qkv|wqkv|\bh\.\d+\.attn\.qkv_proj|attn_(block|grid)\.attn\.qkv)$")
# By the end of a layer's name, a tensor beside it that gives such a model away: LeViT and TinyViT; DeBERTa; MiniMax.
_INTERLEAVED_BESIDE = {"qkv": "attention_biases", "in_proj": "q_bias", "qkv_proj": "output_gate.weight"}
_DOUBT = "may hold its parts head by head, which shapes cannot show; give their slices in a map"


class _StandIn(NamedTuple):
    fusion: _Fusion
    weights: list[Weight]  # what it stands for, in the fused order


@contextmanager
def fused_layers(plan: Plan, notes: list[str]) -> Iterator[bool]:
    """Inside, `plan` sees stand-ins for separate layers, if there are any. Afterwards their pairs become slices."""
    sources, targets = plan.sources, plan.targets
    open_sources, open_targets = plan.open_layers()
    stand_ins = _stand_ins(open_sources, open_targets) | _stand_ins(open_targets, open_sources)
    if not stand_ins:
        yield False
        return
    plan.set_weights(_replaced(sources, stand_ins), _replaced(targets, stand_ins))
    yield True
    plan.set_weights(sources, targets)
    for stand_in, (_, weights) in stand_ins.items():
        plan.reasons |= dict.fromkeys(weights, plan.reasons[stand_in]) if stand_in in plan.reasons else {}
    names = {weight.alias for weight in (*sources, *targets)}
    layers: dict[str, list[Pair]] = {}
    for pair in [pair for pair in plan.pairs.values() if pair.source in stand_ins or pair.target in stand_ins]:
        layers.setdefault(layer_name(pair.target.alias), []).append(plan.pairs.pop(pair.target))
    done = [name for pairs in layers.values() if (name := _add_slices(plan, pairs, stand_ins, names))]
    if done:
        notes.append(
            f"took {listing(done, 1)} to hold whole parts in the usual order (q, k, v; gate, up). "
            "Only the name shows that, so compare an output"
        )


def _stand_ins(layers: list[LayerWeights], others: list[LayerWeights]) -> dict[Weight, _StandIn]:
    """A fused weight and bias for each group of separate `layers` that `others` hold only in fused form."""
    found: dict[Weight, _StandIn] = {}
    for fusion in _FUSIONS:
        matrices = [other for other in others if "weight" in other.weights and fusion.fused.search(other.name)]
        shapes = {other.weights["weight"].layout.shape for other in matrices}
        shapes -= {_fused_shape(roles["weight"]) for _, roles in _groups(others, fusion)} if shapes else set()
        for name, roles in _groups(layers, fusion) if shapes else ():
            if _fused_shape(roles["weight"]) in shapes:
                found |= {_fused(f"{name}.{role}", parts): _StandIn(fusion, parts) for role, parts in roles.items()}
    return found


def _groups(layers: list[LayerWeights], fusion: _Fusion) -> Iterator[tuple[str, dict[str, list[Weight]]]]:
    """Each whole set of separate layers: the name that it would have if fused, and its weights by role."""
    groups: dict[str, list[tuple[int, LayerWeights]]] = {}
    for layer in layers:
        if "weight" in layer.weights and layer.rank == 2 and (word := fusion.parts.search(layer.name)):
            name = layer.name[: word.start()] + fusion.word + layer.name[word.end() :]
            groups.setdefault(name, []).append((word.lastindex or 0, layer))
    for name, members in groups.items():
        places, parts = zip(*sorted(members, key=lambda member: member[0]), strict=True)
        inputs = {part.weights["weight"].layout.shape[1:] for part in parts}
        if places == tuple(range(1, fusion.parts.groups + 1)) and len(inputs) == 1:
            roles = [role for role in ("weight", "bias") if all(role in part.weights for part in parts)]
            yield name, {role: [part.weights[role] for part in parts] for role in roles}


def _fused_shape(parts: list[Weight]) -> tuple[int, ...]:
    return sum(map(_outputs, parts)), *parts[0].layout.shape[1:]


def _outputs(weight: Weight) -> int:
    return weight.layout.shape[0]


def _fused(name: str, parts: list[Weight]) -> Weight:
    """Only its form counts; its values are never read."""
    shape = _fused_shape(parts)
    tensor = Tensor.computed(dequantized(parts[0].tensor).dtype, shape, list)
    return replace(parts[0], name=name, alias=name, tensor=tensor, layout=unmoved(shape), axes=None)


def _replaced(weights: list[Weight], stand_ins: dict[Weight, _StandIn]) -> list[Weight]:
    successors = {weight: new for new, (_, parts) in stand_ins.items() for weight in parts}
    return list(dict.fromkeys(successors.get(weight, weight) for weight in weights))


def _add_slices(plan: Plan, pairs: list[Pair], stand_ins: dict[Weight, _StandIn], names: Collection[str]) -> str | None:
    """Adds one layer's pairs, which each have a stand-in on one side, as slices. Returns the fused layer's name."""
    is_split = pairs[0].target in stand_ins
    sliced, doubt = [], None
    for pair in pairs:
        whole, stand_in = (pair.source, pair.target) if is_split else (pair.target, pair.source)
        fusion, separate = stand_ins[stand_in]
        name = layer_name(whole.alias)
        if whole in stand_ins or not fusion.fused.search(name):
            return None  # only the shapes fit
        if not _is_in_order(whole, separate, names):
            doubt = f"{name} {_DOUBT}"
            continue
        values = dequantized(whole.tensor) if is_split else whole.tensor
        parts = [as_weight(part, values) for part in _parts(whole, separate)]
        if is_split:
            sliced += [Pair(part, target, pair.how) for part, target in zip(parts, separate, strict=True)]
        else:
            pieces = tuple(Pair(source, part, pair.how) for source, part in zip(separate, parts, strict=True))
            sliced.append(Pair(separate[0], whole, pair.how, parts=pieces))
    if doubt:
        for pair in pairs:
            plan.reasons |= dict.fromkeys(stand_ins[pair.target].weights if is_split else [pair.target], doubt)
        return None
    return name if plan.add(sliced) else None


def _parts(whole: Weight, separate: list[Weight]) -> Iterator[Part]:
    axis, start = _output_axis(whole), 0
    for weight in separate:
        yield Part(whole, axis, start, start + _outputs(weight))
        start += _outputs(weight)


def _output_axis(weight: Weight) -> int:
    return (weight.axes or weight.layout.axes)[0]


def _is_in_order(whole: Weight, separate: list[Weight], names: Collection[str]) -> bool:
    """True if the fused weight's name stands for whole parts, one after another."""
    name, rank = layer_name(whole.alias), len(whole.tensor.shape)
    parent, dot, step = name.rpartition(".")
    if _INTERLEAVED.search(name) or f"{parent}{dot}{_INTERLEAVED_BESIDE.get(step)}" in names:
        return False
    if step == "c_attn" and rank == 2:  # GPT-2's is transposed; GPT-BigCode's goes by heads unless k and v have one
        return _output_axis(whole) == 1 or _outputs(separate[0]) != _outputs(separate[1])
    return rank == len(whole.layout.shape)  # the convolutions of diffusion models go by heads
