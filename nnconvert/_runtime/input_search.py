"""Guesses the shapes of a model's inputs: from hints first, then from the layers at which each trial stops."""

import heapq
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.dtype import BOOL, INT64
from nnconvert._model.inputs import InputHint, InputSpec
from nnconvert._model.tensor import Shape
from nnconvert._runtime.call import Call, flatten
from nnconvert._runtime.dataflow import Dataflow
from nnconvert._runtime.foreign_code import CodeError, guarded
from nnconvert._wording import shape_text

# Usual sizes for one, two and three spatial axes, the likeliest first.
_SIZES = {
    1: (128, 256, 512, 1024, 64, 32, 16, 100, 1000, 16000),
    2: (224, 32, 28, 64, 128, 256, 96, 48, 16, 8, 112, 227, 299, 384, 512),
    3: (32, 16, 8, 64),
}
_SEQUENCE_LENGTH, _SMALL_PICTURE = 16, 64
# For an input that meets no layer with weights first: a picture, a waveform, a vector, a label.
_USUAL_INPUTS = (
    InputSpec(None, (1, 3, 224, 224), dynamic=(2, 3)),
    InputSpec(None, (1, 1, 224, 224), dynamic=(2, 3)),
    InputSpec(None, (1, 16000), dynamic=(1,)),
    InputSpec(None, (1, 1)),
    InputSpec(None, (1,), INT64),
)
_MOST_TRIALS, _MOST_SECONDS, _MOST_ELEMENTS = 400, 60, 1 << 26
_ASK = "Give each input's whole shape with --input-shape, as in --input-shape 1,3,224,224."


class Layer(NamedTuple):
    kind: str  # its class name, which TorchScript keeps apart
    module: nn.Module
    matrix: torch.Tensor


class Guess(NamedTuple):
    """`dynamic` marks the axes whose sizes nothing has settled."""

    inputs: tuple[InputSpec, ...]
    evidence: str | None = None
    is_one_argument: bool = False


@dataclass
class _Trial:
    problem: str | None = None
    outputs: list[Shape] = field(default_factory=list)
    passed: int = 0  # layers with weights
    first: dict[int, tuple[Layer, Shape]] = field(
        default_factory=dict
    )  # the layer that an input met alone, and as what
    stuck: tuple[Layer, Shape, frozenset[int]] | None = None  # the layer that failed, what it got, from which inputs


def guess_inputs(call: Call, hints: Sequence[InputHint]) -> Guess:
    """The trial that came furthest is varied first."""
    call, order, deadline = call.fresh(), count(), time.monotonic() + _MOST_SECONDS
    queue = [(-math.inf, next(order), guess) for guess in _first_guesses(call, hints)]
    tried: set[object] = set()
    furthest = _Trial(passed=-1)
    while queue and len(tried) < _MOST_TRIALS and time.monotonic() < deadline:
        guess = heapq.heappop(queue)[2]
        key = (guess.is_one_argument, *((spec.shape, spec.dtype) for spec in guess.inputs))
        if key in tried or any(math.prod(spec.shape) > _MOST_ELEMENTS for spec in guess.inputs):
            continue
        tried.add(key)
        trial = _try(call, guess)
        if trial.problem is None:
            _check_split(call, guess, trial)
            return _smaller_picture(call, guess, trial) or _as_one_sample(call, guess, trial)
        furthest = max(furthest, trial, key=lambda one: one.passed)
        for varied in _variations(guess, trial, hints):
            heapq.heappush(queue, (-trial.passed, next(order), varied))
    raise UsageError("\n".join(filter(None, ["cannot work out the input shape.", furthest.problem, _ASK])))


def weighted_layers(model: nn.Module) -> Iterator[Layer]:
    for _, module in model.named_modules():
        for name in ("weight", "weight_ih_l0", "weight_ih", "in_proj_weight"):
            if isinstance(matrix := getattr(module, name, None), torch.Tensor) and matrix.ndim > 1:
                yield Layer(getattr(module, "original_name", type(module).__name__), module, matrix)


def _first_guesses(call: Call, hints: Sequence[InputHint]) -> Iterator[Guess]:
    required = sum(call.parameters().values()) or 1
    layer = next(weighted_layers(call.module), None)
    for hint in hints:
        if hint.inputs:
            for inputs in (_with_batch_of_one(hint.inputs), hint.inputs):
                yield Guess(inputs, hint.evidence, is_one_argument=False)
                yield from [Guess(inputs, hint.evidence, is_one_argument=True)] if required == 1 else []
        elif layer:
            yield from (Guess((spec,) * required, hint.evidence) for spec in _at_size(layer, hint.size))
    usual = list(_usual(layer)) if layer else []
    if layer and _is_lookup(layer):  # before a lone index, which broadcasting lets through
        usual[1:1] = [InputSpec(None, (1, length), INT64) for length in _table_lengths(call.module)]
    yield from (Guess((spec,) * required) for spec in (usual if required == 1 else usual[:1]))


def _table_lengths(model: nn.Module) -> list[int]:
    """A table of positions that is added whole fixes the length of the sequence."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return [max(x.shape[:-1]) for name, x in tensors if x.ndim > 1 and re.search(r"pos|\bpe\b", name)]


def _with_batch_of_one(inputs: Sequence[InputSpec]) -> tuple[InputSpec, ...]:
    batch = inputs[0].shape[:1]
    return tuple(s._replace(shape=(1, *s.shape[1:])) if batch and s.shape[:1] == batch else s for s in inputs)


def _width(layer: Layer) -> int:
    """The channels or features that it takes."""
    stated = getattr(layer.module, "in_channels", None)
    return stated if isinstance(stated, int) else layer.matrix.shape[0 if "Transpose" in layer.kind else 1]


def _is_lookup(layer: Layer) -> bool:
    return "Embedding" in layer.kind or isinstance(layer.module, nn.Embedding)


def _usual(layer: Layer) -> Iterator[InputSpec]:
    width, rank = _width(layer), layer.matrix.ndim - 2
    if _is_lookup(layer):
        yield from (InputSpec(None, (1, _SEQUENCE_LENGTH), INT64, (1,)), InputSpec(None, (1,), INT64))
    elif rank == 0:
        specs = [InputSpec(None, (1, width)), InputSpec(None, (1, _SEQUENCE_LENGTH, width), dynamic=(1,))]
        yield from (
            specs if hasattr(layer.module, "weight") else specs[::-1]
        )  # recurrent layers and attention have others
    else:
        latent = (1,) if "Transpose" in layer.kind else ()
        for size in (*latent, *_SIZES.get(rank, ())):
            yield InputSpec(None, (1, width, *[size] * rank), dynamic=tuple(range(2, 2 + rank)))


def _other_layouts(layer: Layer, size: Shape) -> Iterator[InputSpec]:
    """Channels last, or none: forward may move or add that axis before a convolution."""
    free = tuple(range(1, 1 + len(size)))
    if _width(layer) == 1:
        yield InputSpec(None, (1, *size), dynamic=free)
    yield InputSpec(None, (1, *size, _width(layer)), dynamic=free)


def _at_size(layer: Layer, size: Shape) -> Iterator[InputSpec]:
    """A pair may be written width first."""
    width, rank = _width(layer), layer.matrix.ndim - 2
    for sizes in dict.fromkeys([size, size[::-1]]):
        if _is_lookup(layer):
            yield from [InputSpec(None, (1, *sizes), INT64)] if len(sizes) == 1 else []
        elif len(sizes) == rank:
            yield InputSpec(None, (1, width, *sizes))
        elif len(sizes) == 2 and width in (math.prod(sizes), 3 * math.prod(sizes)):  # a picture that is flattened
            yield InputSpec(None, (1, width // math.prod(sizes), *sizes))
        elif len(sizes) == 1 and rank == 0 and not hasattr(layer.module, "weight"):
            yield InputSpec(None, (1, *sizes, width))


def _variations(guess: Guess, trial: _Trial, hints: Sequence[InputHint]) -> Iterator[Guess]:
    for position, spec in enumerate(guess.inputs):
        if trial.stuck and trial.stuck[2] and position not in trial.stuck[2]:
            continue
        for other, evidence in _alternatives(position, spec, guess, trial, hints):
            inputs = (*guess.inputs[:position], other._replace(name=spec.name), *guess.inputs[position + 1 :])
            yield guess._replace(inputs=inputs, evidence=evidence or (guess.evidence if position else None))


def _alternatives(
    position: int, spec: InputSpec, guess: Guess, trial: _Trial, hints: Sequence[InputHint]
) -> Iterator[tuple[InputSpec, str | None]]:
    if position in trial.first:
        layer = trial.first[position][0]
        if _is_lookup(layer):
            yield spec._replace(dtype=INT64), guess.evidence
        yield from ((other, hint.evidence) for hint in hints if hint.size for other in _at_size(layer, hint.size))
        yield from ((other, None) for other in _usual(layer))
        if rank := layer.matrix.ndim - 2:
            sizes = [(hint.size, hint.evidence) for hint in hints if len(hint.size) == rank]
            for size, evidence in [*sizes, (_SIZES.get(rank, (1,))[:1] * rank, None)]:
                yield from ((other, evidence) for other in _other_layouts(layer, size))
    if trial.stuck:
        yield from ((other, None) for other in _solved(spec, *trial.stuck[:2]))
    if position not in trial.first:
        lead = guess.inputs[0]
        alike = [InputSpec(None, lead.shape), *(InputSpec(None, lead.shape[:2], dtype) for dtype in (None, BOOL))]
        yield from ((other, None) for other in (*alike, *_USUAL_INPUTS))


def _solved(spec: InputSpec, layer: Layer, received: Shape) -> Iterator[InputSpec]:
    """Shapes at which `layer` may get what it needs: with the missing features added, or the free axes scaled."""
    axis = 1 if layer.matrix.ndim > 2 else -1
    if _is_lookup(layer) or len(received) < 2 or not received[axis] or received[axis] == _width(layer):
        return
    found, wanted = received[axis], _width(layer)
    if spec.dynamic:
        size = round(spec.shape[spec.dynamic[0]] * (wanted / found) ** (1 / len(spec.dynamic)))
        for near in (size, size + 1, size - 1):
            if near > 0:
                yield spec._replace(shape=tuple(near if a in spec.dynamic else n for a, n in enumerate(spec.shape)))
    if len(spec.shape) == len(received) and axis % len(received) not in spec.dynamic:
        shape = list(spec.shape)
        shape[axis] += wanted - found
        if shape[axis] > 0:
            yield spec._replace(shape=tuple(shape))


def _check_split(call: Call, guess: Guess, trial: _Trial) -> None:
    """Of inputs that are joined before any layer, the weights show only the sum of the sizes."""
    joined = [n for n, spec in enumerate(guess.inputs) if n not in trial.first and len(spec.shape) == 2]
    if guess.evidence or len(joined) < 2:
        return
    inputs = list(guess.inputs)
    widest, other = sorted(joined, key=lambda n: -inputs[n].shape[1])[:2]
    for position, change in ((widest, -1), (other, 1)):
        batch, width = inputs[position].shape
        inputs[position] = inputs[position]._replace(shape=(batch, width + change))
    if inputs[widest].shape[1] and _try(call, guess._replace(inputs=tuple(inputs))).problem is None:
        total = sum(guess.inputs[n].shape[1] for n in joined)
        raise UsageError(f"the inputs have {total} features together, and nothing shows how many each has.\n{_ASK}")


def _smaller_picture(call: Call, guess: Guess, trial: _Trial) -> Guess | None:
    """A model from pictures to pictures has no usual size, and at a classifier's it is slow to verify."""
    (spec, *others), size = guess.inputs, _SIZES[2][0]
    if guess.evidence or others or spec.shape[2:] != (size, size):
        return None
    if not any(len(shape) == 4 and min(shape[2:]) >= size for shape in trial.outputs):
        return None
    smaller = Guess((spec._replace(shape=(*spec.shape[:2], _SMALL_PICTURE, _SMALL_PICTURE)),))
    return None if _try(call, smaller).problem else smaller


def _as_one_sample(call: Call, guess: Guess, trial: _Trial) -> Guess:
    """`view(-1, 1, 28, 28)` takes a larger picture too, by cutting it into a batch."""
    if len(guess.inputs) == 1 and 0 in trial.first and not guess.evidence:
        (layer, received), shape = trial.first[0], guess.inputs[0].shape
        if layer.matrix.ndim > 2 and received[0] > 1 and math.prod(received) == math.prod(shape):
            sample = Guess((InputSpec(None, (1, *received[1:])),))
            return guess if _try(call, sample).problem else sample
    return guess


def _try(call: Call, guess: Guess) -> _Trial:
    trial = _Trial()
    inputs = [torch.zeros(s.shape, dtype=getattr(torch, s.dtype.name if s.dtype else "float32")) for s in guess.inputs]
    flow = Dataflow([tensor.fill_(1) for tensor in inputs])

    def entering(layer: Layer, args: Any) -> None:
        if tensors := flatten(args):
            origins = flow.origins(tensors[0])
            trial.stuck = layer, tuple(tensors[0].shape), origins
            if len(origins) == 1:
                trial.first.setdefault(min(origins), trial.stuck[:2])

    def leaving(*_: Any) -> None:
        trial.passed, trial.stuck = trial.passed + 1, None

    doing = f"running the model in float32 on {' and '.join(shape_text(spec.shape) for spec in guess.inputs)}"
    try:
        with guarded(doing), torch.no_grad(), ExitStack() as hooks:
            for layer in weighted_layers(call.module):
                if not isinstance(layer.module, torch.jit.ScriptModule):
                    before = layer.module.register_forward_pre_hook(lambda _, args, at=layer: entering(at, args))
                    hooks.enter_context(before)
                    hooks.enter_context(layer.module.register_forward_hook(leaving))
            with flow:
                result = replace(call, packing="tuple" if guess.is_one_argument else "positional").result(*inputs)
        trial.outputs = [tuple(tensor.shape) for tensor in flatten(result)]
        trial.problem = None if trial.outputs else f"{doing} gave no tensor."
    except CodeError as error:
        trial.problem = str(error)
    return trial
