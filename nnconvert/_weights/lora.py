"""Adds a LoRA adapter into a model's weights, as a transform."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import numpy as np

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.arrays import Array, array_blocks, computed_tensor, to_array
from nnconvert._model.cast import cast
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.dtype import FLOAT32, FLOAT64, DType
from nnconvert._model.names import without_wrappers
from nnconvert._model.tensor import Tensor, find_ties
from nnconvert._weights.adapter import Factors, Lora
from nnconvert._weights.pairing.layers import grouped
from nnconvert._weights.pairing.weights import Weight, weights_of
from nnconvert._wording import listing, shape_text

_BLOCK_VALUES = 1 << 17  # the rows and their change stay in the processor's cache
_KOHYA_PART = re.compile(r"^(?:lora_(?:unet|te[0-9]?|transformer)|lycoris)_")
# transformers renames these as it loads them, and an adapter has the new names.
_MULTIMODAL = {
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.(?:model\.)?|^model\.(?=layers|embed_tokens|norm)": "model.language_model.",
    r"^(?=vision_tower|multi_modal_projector|visual)": "model.",
}
_LOADED_AS = (
    {
        r"encoder\.layer\.": "layers.",
        r"attention\.attention\.([qkv])(?:uery|ey|alue)": r"attention.\1_proj",
        r"attention\.output\.dense": "attention.o_proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    },
    {r"attention\.attention\.([qkv])(?:uery|ey|alue)": r"attention.\1_proj", r"output\.dense": "o_proj"},
    {r"^embed_out\.": "lm_head."},
    _MULTIMODAL,
    _MULTIMODAL | {r"\.vision_model\.": "."},
)
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|shared)\.weight$")
_LANGUAGE_MODEL = re.compile(r"CausalLM|LMHead|MaskedLM|ConditionalGeneration")


def with_adapter(base: Checkpoint, adapter: Lora, origin: Checkpoint, ratio: float, notes: list[str]) -> Checkpoint:
    """`base` with the adapter, which was read from `origin`, added in. Changed tensors are float32 or better."""
    weights = [weight for weight in weights_of(origin, base, {})[1] if not weight.is_derived]
    tied = _tied_names(base)
    saved = _without_tied_head(adapter.saved, tied)
    places = _find_places(weights, adapter.layers, saved, is_tied=bool(tied))
    values = {places[name]: tensor for name, tensor in saved.items() if _replaces(name, tensor, places[name], base)}
    has_tied_head = len(saved) < len(adapter.saved)
    for weight in values:
        # PEFT trains a copy of a saved module, which unties it.
        if weight.name in tied and not (has_tied_head and _EMBEDDING.search(weight.name)):
            raise UnsupportedError(f"it replaces {weight.name}, which BASE ties to another. Save BASE untied first.")
    if values and ratio != 1:
        notes.append(f"--ratio does not apply to what the adapter holds whole: {listing([w.name for w in values], 3)}")
    by_alias = {weight.alias: weight for weight in weights}
    shows_layout = any(weight.layout.moves_values for weight in weights)
    for layer, factors in adapter.layers.items():
        weight = places[layer]
        is_transposed = _is_transposed(layer, factors, weight, adapter.fan_in_fan_out, shows_layout)
        values[weight] = _merged(values.get(weight, weight.tensor), factors, is_transposed, ratio)
        if factors.bias is not None:
            bias = by_alias.get(weight.alias.removesuffix("weight") + "bias")
            if bias is None or bias.tensor.shape != factors.bias.shape:
                raise UsageError(f"BASE has no place for the bias of {layer}. Check that it is the adapter's base.")
            values[bias] = _plus(values.get(bias, bias.tensor), factors.bias, factors.scale * ratio)
        if weight.name in tied:
            notes.append(f"{weight.name} is tied, so its twin changes too, as in PEFT's merge but not in training")
    return base.with_tensors(base.tensors | {weight.name: weight.as_stored(new) for weight, new in values.items()})


def _find_places(
    weights: list[Weight], layers: Collection[str], saved: Collection[str], *, is_tied: bool
) -> dict[str, Weight]:
    """The weight of BASE for each of an adapter's layers and saved tensors."""
    wanted = {layer: [f"{layer}.weight", f"{layer}.in_proj_weight"] for layer in layers} | {n: [n] for n in saved}
    names = {without_wrappers(weight.alias): weight for weight in weights}
    places: dict[str, Weight] = {}
    for rules in ({}, *_LOADED_AS):
        found = _matches(wanted, {_rewritten(name, rules): weight for name, weight in names.items()})
        places = max(places, found, key=len)
        if len(places) == len(wanted):
            break
    if lost := [name for name in wanted if name not in places]:
        advice = "Check that it is the adapter's base; --rename changes the adapter's names, and --match takes a part."
        if is_tied and any("lm_head" in name for name in lost):
            advice = "BASE ties its head to its embedding. Save it untied first."
        raise UsageError(f"BASE has no one place for {listing(lost, 3)}. {advice}")
    for group in (layers, saved):
        for weight, rivals in grouped(group, places.__getitem__).items():
            if len(rivals) > 1:
                raise UsageError(f"{listing(rivals, 2)} would both go into {weight.name}. Take one part with --match.")
    return places


def _rewritten(name: str, rules: dict[str, str]) -> str:
    for pattern, new in rules.items():
        name = re.sub(pattern, new, name)
    return name


def _matches(wanted: dict[str, list[str]], weights: dict[str, Weight]) -> dict[str, Weight]:
    """Names that start alike are all found in one way: whole, without their first step, or as the end of BASE's."""
    whole: dict[str, list[Weight]] = {}
    ends: dict[str, list[Weight]] = {}
    for name, weight in weights.items():
        steps = name.split(".")
        whole.setdefault("_".join(steps), []).append(weight)  # kohya's names have no dots
        for first in range(1, len(steps) - 1):
            ends.setdefault("_".join(steps[first:]), []).append(weight)
    found: dict[str, Weight] = {}
    for names in grouped(wanted, lambda name: _split_start(name)[0]).values():
        ways = [(whole, False), (whole, True), (ends, False)]
        if _KOHYA_PART.match(names[0]) or names[0].startswith(("unet.", "text_encoder")):
            ways.append((ends, True))
        results = []
        for index, is_cut in ways:
            spellings = {name: [_split_start(x)[1] if is_cut else x for x in wanted[name]] for name in names}
            hits = {name: [w for x in spellings[name] for w in index.get(x.replace(".", "_"), ())] for name in names}
            results.append({name: candidates[0] for name, candidates in hits.items() if len(candidates) == 1})
        found.update(max(results, key=len).items())
    return found


def _split_start(name: str) -> tuple[str, str]:
    """The name's first step and the rest. A name such as `head.weight` has no step to spare."""
    if part := _KOHYA_PART.match(name):
        return part[0], name[part.end() :]
    start, _, rest = name.partition(".")
    return start, rest if "." in rest else name


def _tied_names(base: Checkpoint) -> set[str]:
    """The tensors that serve two layers: by their bytes, or by a config that leaves the head out of the file."""
    ties = find_ties(base.file_tensors or base.tensors)
    tied = {*ties, *ties.values()}
    config = base.contents.config
    if config.get("tie_word_embeddings", True) and _LANGUAGE_MODEL.search(str(config.get("architectures"))):
        has_head = any(name.endswith("lm_head.weight") for name in base.tensors)
        tied.update(() if has_head else filter(_EMBEDDING.search, base.tensors))
    return tied


def _without_tied_head(saved: dict[str, Tensor], tied: Collection[str]) -> dict[str, Tensor]:
    """A head that equals the saved embedding needs no place of its own where BASE ties the two."""
    head, embedding = saved.get("lm_head.weight"), next(filter(_EMBEDDING.search, saved), None)
    if head is None or embedding is None or not any(map(_EMBEDDING.search, tied)):
        return saved
    is_same = head.sha256() == saved[embedding].sha256()
    return {name: tensor for name, tensor in saved.items() if not (is_same and name == "lm_head.weight")}


def _replaces(name: str, tensor: Tensor, weight: Weight, base: Checkpoint) -> bool:
    """True if a saved tensor differs from that in BASE's file. PEFT saves an adapted embedding even if it does not."""
    original = (base.file_tensors or base.tensors)[weight.name]
    if tensor.shape != original.shape or (tensor.dtype.kind == "float") != (original.dtype.kind == "float"):
        have, want = (f"{side.dtype} {shape_text(side.shape)}" for side in (tensor, original))
        raise UsageError(f"{name} is {have}, and BASE's is {want}. Save BASE with that head or vocabulary first.")
    if cast(weight.as_stored(tensor), original.dtype).sha256() == original.sha256():
        return False
    if base.tensors[weight.name] is not original:
        raise UsageError(f"it replaces {weight.name}, which an earlier adapter changed. Leave one out with --match.")
    return True


def _is_transposed(layer: str, factors: Factors, weight: Weight, is_stated: bool, shows_layout: bool) -> bool:
    """Whether BASE stores the weight as [in, out]. For a square one, its neighbours count before the config."""
    shape, change = weight.tensor.shape, (factors.up.shape[0], *factors.down.shape[1:])
    is_flipped = weight.layout.moves_values and weight.layout.axes == (1, 0)
    # A 1x1 convolution and a matrix are the same layer.
    fits_as_it_is = shape == change or (shape[:2] == change[:2] and math.prod(shape[2:] + change[2:]) == 1)
    fits_as_it_is = fits_as_it_is and not factors.is_embedding and (is_flipped or not weight.layout.moves_values)
    fits_transposed = len(change) == 2 and shape == change[::-1]
    magnitudes = change[0] if factors.magnitude is None else factors.magnitude.numel
    if not (fits_as_it_is or fits_transposed) or magnitudes != change[0] or weight.tensor.dtype.kind != "float":
        raise UsageError(
            f"{layer} changes a weight of {shape_text(change)}, and BASE's {weight.name} is "
            f"{weight.tensor.dtype} {shape_text(shape)}. Check that it is the adapter's base."
        )
    if fits_as_it_is and fits_transposed:
        return is_flipped or (is_stated and (weight.layout.doubt is not None or not shows_layout))
    return fits_transposed


def _working_dtype(tensor: Tensor) -> DType:
    return FLOAT64 if tensor.dtype == FLOAT64 else FLOAT32


def _plus(tensor: Tensor, change: Tensor, scale: float) -> Tensor:
    def produce() -> Iterator[Array]:
        yield to_array(tensor).astype(np.float64) + scale * to_array(change).astype(np.float64)

    return computed_tensor(_working_dtype(tensor), tensor.shape, produce)


def _merged(tensor: Tensor, factors: Factors, is_transposed: bool, ratio: float) -> Tensor:
    produce = _with_magnitude if factors.magnitude else _with_change
    return computed_tensor(
        _working_dtype(tensor), tensor.shape, partial(produce, tensor, factors, is_transposed, ratio)
    )


def _with_change(tensor: Tensor, factors: Factors, is_transposed: bool, ratio: float) -> Iterator[Array]:
    """The tensor plus the scaled product of the factors, a few rows at a time."""
    dtype = _working_dtype(tensor).name
    up, down = (to_array(side).astype(dtype).reshape(side.shape[0], -1) for side in (factors.up, factors.down))
    up *= factors.scale * ratio
    left, right = (down.T, up.T) if is_transposed else (up, down)
    first = 0
    for rows in _rows(tensor):
        with np.errstate(all="ignore"):
            result = left[first : first + len(rows)] @ right
            result += rows
        first += len(rows)
        yield result


def _with_magnitude(tensor: Tensor, factors: Factors, is_transposed: bool, ratio: float) -> Iterator[Array]:
    """DoRA, which scales each output's weights to a trained norm. `ratio` goes from the tensor to that result."""
    assert factors.magnitude is not None
    directions = partial(_with_change, tensor, factors, is_transposed, 1)
    squares = [np.square(rows, dtype=np.float64).sum(axis=0 if is_transposed else 1) for rows in directions()]
    norms = np.sqrt(sum(squares) if is_transposed else np.concatenate(squares))
    gains = to_array(factors.magnitude).astype(np.float64).ravel() / norms
    first = 0
    for rows, direction in zip(_rows(tensor), directions(), strict=True):
        result = direction * (gains if is_transposed else gains[first : first + len(rows), None])
        first += len(rows)
        yield result * ratio + rows * (1 - ratio)


def _rows(tensor: Tensor) -> Iterable[Array]:
    width, dtype = tensor.numel // tensor.shape[0], _working_dtype(tensor).name
    blocks = array_blocks(tensor, width * math.ceil(_BLOCK_VALUES / width))
    return (block.astype(dtype, copy=False).reshape(-1, width) for block in blocks)
