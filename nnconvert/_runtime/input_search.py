"""Guesses the shapes of a model's inputs: from hints first, then from the layers at which each trial stops."""

import heapq
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count, cycle, product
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
from nnconvert._runtime.recurrent import state_positions, states_of
from nnconvert._wording import listing, shape_text

# Usual sizes for one, two and three spatial axes, the likeliest first.
_SIZES = {
    1: (128, 256, 512, 1024, 64, 32, 16, 100, 1000, 16000),
    2: (224, 32, 28, 64, 128, 256, 96, 48, 16, 8, 112, 227, 299, 384, 512),
    3: (32, 16, 8, 64),
}
_SEQUENCE_LENGTH, _SMALL_PICTURE, _FRAMES = 16, 64, 4
# For an input that meets no layer with weights first: a picture, a waveform, a vector, a label.
_USUAL_INPUTS = (
    InputSpec(None, (1, 3, 224, 224), dynamic=(2, 3)),
    InputSpec(None, (1, 1, 224, 224), dynamic=(2, 3)),
    InputSpec(None, (1, 16000), dynamic=(1,)),
    InputSpec(None, (1, 1)),
    InputSpec(None, (1,), INT64),
)
_MOST_TRIALS, _MOST_SECONDS, _MOST_ELEMENTS = 400, 60, 1 << 26
_LENGTHS = re.compile(r"(?i)(^|_)len(s|gths?)?$")
_TAKEN_APART = re.compile(r"not enough values to unpack \(expected (\d), got 1\)")  # a tuple was expected
_SYNONYMS = tuple(
    map(
        re.compile,
        ("^n?z$|noise|latent", "^y$|label|class|cond", "state|^obs", "^act(ion)?s?$", "^h$|^hid", "^x$|^input"),
    )
)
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
    pair: int | None = None

    def packed(self, call: Call) -> Call:
        return replace(call, packing="tuple" if self.is_one_argument else "positional", pair=self.pair)


@dataclass
class _Trial:
    problem: str | None = None
    outputs: list[Shape] = field(default_factory=list)
    passed: int = 0  # layers with weights
    is_unbatched: bool = False  # a layer for sequences got one without a batch
    first: dict[int, tuple[Layer, Shape]] = field(
        default_factory=dict
    )  # the layer that an input met alone, and as what
    stuck: tuple[Layer, Shape, frozenset[int]] | None = None  # the layer that failed, what it got, from which inputs


def guess_inputs(call: Call, hints: Sequence[InputHint]) -> Guess:
    """The trial that came furthest is varied first."""
    call, order, deadline = call.fresh(), count(), time.monotonic() + _MOST_SECONDS
    widths = [hint for hint in hints if hint.inputs and hint.inputs[0].name]
    hints = [hint for hint in hints if hint not in widths]
    queue = [(-math.inf, next(order), guess) for guess in _first_guesses(call, hints)]
    tried: set[object] = set()
    furthest = _Trial(passed=-1)
    while queue and len(tried) < _MOST_TRIALS and time.monotonic() < deadline:
        guess = heapq.heappop(queue)[2]
        key = (guess.is_one_argument, guess.pair, *((spec.shape, spec.dtype) for spec in guess.inputs))
        if key in tried or any(math.prod(spec.shape) > _MOST_ELEMENTS for spec in guess.inputs):
            continue
        tried.add(key)
        trial = _try(call, guess)
        if trial.problem is None:
            guess = _as_sequence(call, guess, trial, hints) or _shared_out(call, guess, trial, widths)
            return _smaller_picture(call, guess, trial) or _as_one_sample(call, guess, trial)
        furthest = max(furthest, trial, key=lambda one: one.passed)
        for varied in _variations(guess, trial, hints, next(weighted_layers(call.module), None)):
            heapq.heappush(queue, (-trial.passed, next(order), varied))
    names = _required(call)
    problem = f"cannot work out the input shape{f's of {listing(names)}' if names[1:] else ''}."
    raise UsageError("\n".join(filter(None, [problem, furthest.problem, _ASK])))


def weighted_layers(model: nn.Module) -> Iterator[Layer]:
    for _, module in model.named_modules():
        for name in ("weight", "weight_ih_l0", "weight_ih", "in_proj_weight"):
            if isinstance(matrix := getattr(module, name, None), torch.Tensor) and matrix.ndim > 1:
                yield Layer(getattr(module, "original_name", type(module).__name__), module, matrix)


def _required(call: Call) -> list[str]:
    return [name for name, is_required in call.parameters().items() if is_required]


def _first_guesses(call: Call, hints: Sequence[InputHint]) -> Iterator[Guess]:
    names = _required(call)
    required, layer = len(names) or 1, next(weighted_layers(call.module), None)

    def for_each(spec: InputSpec) -> tuple[InputSpec, ...]:
        return spec, *(InputSpec(name, (1,), INT64) if _LENGTHS.search(name) else spec for name in names[1:])

    for hint in hints:
        if hint.inputs:
            for inputs in (_with_batch_of_one(hint.inputs), hint.inputs):
                yield Guess(inputs, hint.evidence, is_one_argument=False)
                yield from [Guess(inputs, hint.evidence, is_one_argument=True)] if required == 1 else []
        elif layer:
            yield from (Guess(for_each(spec), hint.evidence) for spec in _at_size(layer, hint.size))
    usual = list(_usual(layer)) if layer else []
    if layer and _is_lookup(layer):  # before a lone index, which broadcasting lets through
        usual[1:1] = [InputSpec(None, (1, length), INT64) for length in _table_lengths(call.module)]
    elif layer and layer.matrix.ndim == 2:
        usual += [InputSpec(None, (1, length, _width(layer))) for length in _table_lengths(call.module)]
    yield from _with_state(call, usual)
    yield from (Guess(for_each(spec)) for spec in (usual if required == 1 else usual[:1]))


def _with_state(call: Call, usual: Sequence[InputSpec]) -> Iterator[Guess]:
    """The arguments that are named like a state get that of a recurrent layer. A sequence comes before one step."""
    names = _required(call)
    places = state_positions(names)
    sequence = next((spec for spec in usual if spec.dynamic == (1,)), None)
    for state in dict.fromkeys(states_of(call.module)) if places else ():
        leads = [spec for spec in usual if spec is not sequence][:2]
        if sequence:
            time_first, step = (
                InputSpec(None, (n, 1, *sequence.shape[2:]), sequence.dtype) for n in (sequence.shape[1], 1)
            )
            leads = [*([time_first, sequence] if state.is_time_first else [sequence, time_first]), *leads, step]
        for lead in leads:
            inputs = [lead] * len(names)
            for position, shape in zip(places, cycle(state.shapes)):
                inputs[position] = InputSpec(None, shape)
            if is_pair := len(places) < len(state.shapes):
                inputs.insert(places[0] + 1, InputSpec(None, state.shapes[1]))
            yield Guess(tuple(inputs), pair=places[0] if is_pair else None)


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
        if isinstance(layer.module, nn.RNNBase) and width == 1:  # forward may add the one feature to a series
            specs.insert(1, InputSpec(None, (1, _SEQUENCE_LENGTH), dynamic=(1,)))
        yield from specs if hasattr(layer.module, "weight") else specs[::-1]  # those for sequences have other weights
    else:
        latent = (1,) if "Transpose" in layer.kind else ()
        for size in (*latent, *_SIZES.get(rank, ())):
            yield InputSpec(None, (1, width, *[size] * rank), dynamic=tuple(range(2, 2 + rank)))


def _layouts(layer: Layer, hints: Sequence[InputHint]) -> Iterator[tuple[InputSpec, str | None]]:
    is_recurrent = isinstance(layer.module, nn.RNNBase)
    if rank := 1 if is_recurrent else layer.matrix.ndim - 2:
        usual = (_SEQUENCE_LENGTH,) if is_recurrent else _SIZES.get(rank, (1,))[:1] * rank
        for size, evidence in [*((h.size, h.evidence) for h in hints if len(h.size) == rank), (usual, None)]:
            yield from ((other, evidence) for other in _other_layouts(layer, size))


def _other_layouts(layer: Layer, size: Shape) -> Iterator[InputSpec]:
    """Channels last, or none: forward may move or add that axis before the layer. Or it takes frames one by one."""
    free = tuple(range(1, 1 + len(size)))
    if _width(layer) == 1:
        yield InputSpec(None, (1, *size), dynamic=free)
    yield InputSpec(None, (1, *size, _width(layer)), dynamic=free)
    if len(size) == 2:
        yield InputSpec(None, (1, _FRAMES, _width(layer), *size), dynamic=(3, 4))


def _at_size(layer: Layer, size: Shape) -> Iterator[InputSpec]:
    """A pair may be written width first."""
    width, rank = _width(layer), layer.matrix.ndim - 2
    for sizes in dict.fromkeys([size, size[::-1]]):
        if _is_lookup(layer):
            yield from [InputSpec(None, (1, *sizes), INT64)] if len(sizes) == 1 else []
        elif len(sizes) == rank and "Transpose" not in layer.kind:  # a generator's size is that of its output
            yield InputSpec(None, (1, width, *sizes))
        elif len(sizes) == 2 and width in (math.prod(sizes), 3 * math.prod(sizes)):  # a picture that is flattened
            yield InputSpec(None, (1, width // math.prod(sizes), *sizes))
        elif len(sizes) == 1 and rank == 0 and not hasattr(layer.module, "weight"):
            yield InputSpec(None, (1, *sizes, width))


def _variations(guess: Guess, trial: _Trial, hints: Sequence[InputHint], layer: Layer | None) -> Iterator[Guess]:
    """`layer` is the model's first."""
    if len(guess.inputs) == 1 and (parts := _TAKEN_APART.search(trial.problem or "")):
        yield Guess(guess.inputs * int(parts[1]), is_one_argument=True)
    if layer and not trial.first and guess.inputs[0].dynamic:
        for other, evidence in _layouts(layer, hints):
            yield guess._replace(inputs=(other, *guess.inputs[1:]), evidence=evidence)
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
        yield from _layouts(layer, hints)
    if trial.stuck:
        yield from ((other, None) for other in _solved(spec, *trial.stuck[:2]))
    if position not in trial.first:
        lead = guess.inputs[0]
        alike = [InputSpec(None, lead.shape), *(InputSpec(None, lead.shape[:2], dtype) for dtype in (None, BOOL))]
        for hint in (hint for hint in hints if hint.size and not position):
            leads = [(1,), (1, 1)] if len(hint.size) == 1 else [(1, 3), (1, 1)]
            yield from ((InputSpec(None, (*axes, *hint.size)), hint.evidence) for axes in leads)
        yield from ((other, None) for other in (*alike, *_USUAL_INPUTS))


def _solved(spec: InputSpec, layer: Layer, received: Shape) -> Iterator[InputSpec]:
    """Shapes at which `layer` may get what it needs: with the missing features added, or the free axes scaled."""
    axis = 1 if layer.matrix.ndim > 2 else -1
    if _is_lookup(layer) or len(received) < 2 or not received[axis] or received[axis] == _width(layer):
        return
    found, wanted = received[axis], _width(layer)
    if axis == 1 and len(spec.shape) == len(received) and not spec.shape[1] * wanted % found:  # as after an unshuffle
        yield spec._replace(shape=(spec.shape[0], spec.shape[1] * wanted // found, *spec.shape[2:]))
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


def _shared_out(call: Call, guess: Guess, trial: _Trial, widths: Sequence[InputHint]) -> Guess:
    """Of inputs that are joined before any layer, the weights show only the total. `widths` may tell more."""
    joined = [n for n, spec in enumerate(guess.inputs) if n not in trial.first and len(spec.shape) == 2]
    if len(joined) < 2 or guess.evidence:
        return guess

    def resized(sizes: dict[int, int]) -> Guess | None:
        inputs = tuple(
            s._replace(shape=(s.shape[0], sizes[n])) if n in sizes else s for n, s in enumerate(guess.inputs)
        )
        other = guess._replace(inputs=inputs)
        return other if min(sizes.values()) > 0 and _try(call, other).problem is None else None

    own = {n: guess.inputs[n].shape[1] for n in joined}
    widest, other = sorted(own, key=lambda n: -own[n])[:2]
    if not resized({widest: own[widest] - 1, other: own[other] + 1}):
        return guess
    total, names = sum(own.values()), dict(enumerate(call.parameters()))
    stated = {
        (n, hint.inputs[0].shape[1]): hint.evidence
        for n in joined
        for hint in widths
        if _meaning(names.get(n, "")) == _meaning(hint.inputs[0].name or "") and hint.inputs[0].shape[1] < total
    }
    splits = {}  # all sizes must be stated, or all but one, which is 0 here
    for sizes in product(*([size for at, size in stated if at == n] or [0] for n in joined)):
        rest = total - sum(sizes)
        if sizes.count(0) == (rest != 0) and (
            found := resized({n: s or rest for n, s in zip(joined, sizes, strict=True)})
        ):
            splits[sizes] = found._replace(
                evidence=listing([stated[n, s] for n, s in zip(joined, sizes, strict=True) if s])
            )
    if len(splits) != 1:
        raise UsageError(f"the inputs have {total} features together, and nothing shows how many each has.\n{_ASK}")
    return splits.popitem()[1]


def _meaning(name: str) -> object:
    return next((pattern for pattern in _SYNONYMS if pattern.search(name.lower())), name.lower().rstrip("s"))


def _as_sequence(call: Call, guess: Guess, trial: _Trial, hints: Sequence[InputHint]) -> Guess | None:
    """One vector may run by accident: a layer for sequences takes it as one without a batch, or it is broadcast."""
    (spec, *others), layer = guess.inputs, trial.first.get(0, (None,))[0]
    if others or len(spec.shape) != 2 or not layer or _is_lookup(layer) or spec.shape[1] != _width(layer):
        return None
    if guess.evidence or (
        not trial.is_unbatched and not _try(call, Guess((InputSpec(None, (2, _width(layer))),))).problem
    ):
        return None
    lengths = [(hint.size[0], hint.evidence) for hint in hints if len(hint.size) == 1]
    for length, evidence in [*lengths, *((n, None) for n in (_SEQUENCE_LENGTH, *_table_lengths(call.module)))]:
        one, two = (Guess((InputSpec(None, (batch, length, _width(layer))),), evidence) for batch in (1, 2))
        if not (_try(call, one).problem or _try(call, two).problem):
            return one
    return None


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
            trial.is_unbatched |= tensors[0].ndim == 2 and isinstance(layer.module, nn.RNNBase | nn.MultiheadAttention)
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
                result = guess.packed(call).result(*inputs)
        trial.outputs = [tuple(tensor.shape) for tensor in flatten(result)]
        trial.problem = None if trial.outputs else f"{doing} gave no tensor."
    except CodeError as error:
        trial.problem = str(error)
    return trial
