"""Builds the best fits with the checkpoint's weights, and takes one only if they all compute the same."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnconvert._errors import UsageError
from nnconvert._forward.project.guesses import same
from nnconvert._forward.project.search import Search, key_of
from nnconvert._forward.project.solver import Attempt
from nnconvert._model.arrays import Array
from nnconvert._model.inputs import InputHint, InputSpec
from nnconvert._model.placement import is_beside_the_model
from nnconvert._model.random_inputs import SPREADS, random_inputs
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.chance import drawn_at_random
from nnconvert._runtime.examples import Examples, find_examples, outputs_for
from nnconvert._runtime.load_weights import load_weights
from nnconvert._runtime.prepare import prepared
from nnconvert._runtime.project import trial
from nnconvert._runtime.project.stand_ins import MissingPackageError
from nnconvert._wording import listing, quoted

if TYPE_CHECKING:
    from torch import nn

Responses = list[list[Array] | None]
MOST_COMPARED = 24
_SAME_WITHIN = 1e-4  # of the largest output; copies of one class agree to the bit
NO_EFFECT = re.compile(  # arguments that do not bear on inference
    r"(?i)drop|pretrain|init|^lr$|learning|decay|momentum|device|inplace|seed|verbose|freeze|frozen|path|_dir$"
)
_RUNS = re.compile(r"act$|forward|predict|infer|generate|sample|encode|decode|(get|select)_action")
_MODE = re.compile(r"(?i)train|test|phase|^mode$|eval|infer|deploy|export")


class Use(NamedTuple):
    """How the model is to be run."""

    inputs: Sequence[InputSpec] | None
    method: str | None


class Built(NamedTuple):
    module: "nn.Module"
    notes: list[str]


class OpenChoiceError(Exception):
    """`fits` compute different things, and nothing tells which one is meant."""

    def __init__(self, fits: list[Attempt]) -> None:
        self.fits = fits


class NoForwardError(Exception):
    """The class that fits only holds parts and other methods. Each of `flags` takes one."""

    def __init__(self, name: str, flags: list[str]) -> None:
        self.name, self.flags = name, flags


def contenders(search: Search) -> list[Attempt]:
    """The fits that the evidence cannot tell apart, with those that differ from them only in what was made up."""
    best = search.best_fits()
    fits = _preferred(search, [fit for fit in best if not any(_completes(other, fit) for other in best)])
    found: dict[tuple[Any, str], Attempt] = {}
    rivals = [rival for fit in fits[:MOST_COMPARED] for rival in search.solver(fit.start).rivals(fit)]
    for fit in [*fits, *rivals]:
        factory = fit.start.factory
        found.setdefault((factory, key_of(factory.defaults | fit.values)), fit)
    overruled = {fit: search.solver(fit.start).overruled_values(fit) for fit in found.values()}
    fits = [
        fit
        for fit, own in overruled.items()
        if not any(other.start is fit.start and fewer and fewer < own for other, fewer in overruled.items())
    ]
    return _at_named_scale(search, fits) or fits


def _at_named_scale(search: Search, fits: list[Attempt]) -> list[Attempt]:
    """In a file such as `net_x4.pth`, the last layer's width may stand for more channels or for a larger scale."""
    scale = re.search(r"(?i)(?<!\d)x(\d)(?!\d)|(?<![\dx])(\d)x(?!\d)", search.project.files.checkpoint.name)
    return [
        fit
        for fit in fits
        for name, value in fit.values.items()
        if scale
        and "scale" in name
        and (name,) in fit.changed | fit.invented
        and same(value, int(scale[1] or scale[2]))
    ]


def build(search: Search, fit: Attempt, tensors: Mapping[str, Tensor], use: Use) -> Built:
    """Of a wrapper that has no `forward`, the one network that it holds."""
    factory = fit.start.factory
    _set_solved_variables(search, fit)
    model = trial.built(factory.make, fit.values, search.project.root)
    notes = load_weights(model, tensors)
    model = prepared(model)
    while not trial.has_method(model, use.method or "forward"):
        parts = [
            name for name, part in model.named_children() if part.state_dict() and not is_beside_the_model(f"{name}.")
        ]
        if len(parts) != 1:
            raise NoForwardError(factory.name, _ways_in(model, parts))
        notes.append(f"{type(model).__name__} has no {use.method or 'forward'}, so its {parts[0]} was taken.")
        model = model.get_submodule(parts[0])
    return Built(model, notes)


def _set_solved_variables(search: Search, fit: Attempt) -> None:
    """After `Net(size)`, where the tensors had to supply `size`, `forward` may read that same variable."""
    site = fit.start.site
    if site and site.place.path == fit.start.factory.path and not site.place.function:
        scope = search.project.scope(site.place)
        for name in site.unknown:
            if isinstance(node := site.nodes[name], ast.Name) and name in fit.values:
                aliases = [other for alias, other in scope.aliases() if alias == node.id]
                scope.namespace.update(dict.fromkeys([node.id, *aliases], fit.values[name]))


def _ways_in(model: "nn.Module", parts: list[str]) -> list[str]:
    """A part that is a plain Sequential has no class that --module could find."""
    is_stock = {part: type(model.get_submodule(part)).__module__.startswith("torch.") for part in parts}
    methods = [name for name in vars(type(model)) if _RUNS.match(name) and trial.has_method(model, name)]
    flags = [f"--{'method' if is_stock[part] else 'module'} {quoted(part)}" for part in parts]
    return [*flags, *(f"--method {name}" for name in methods)][:MOST_COMPARED]


def choose(fits: list[Attempt], make: Callable[[Attempt], Built], use: Use, hints: Sequence[InputHint]) -> Attempt:
    """The first fit that runs. Raises OpenChoiceError if another gives other outputs."""
    if len(fits) > MOST_COMPARED:
        raise OpenChoiceError(fits)
    fits = _unlike(fits, make)
    if len(fits) == 1:
        return fits[0]
    examples, failure = None, None
    groups: list[tuple[Attempt, Responses]] = []
    dropped, running = [], set()
    for fit in fits:
        try:
            model = make(fit).module
            examples = examples or _examples(model, use, hints)
            responses = _responses(model, examples)
            if not any(responses):
                _examples(model, use, hints)  # raises, unless it merely takes other inputs
        except MissingPackageError:
            raise
        except UsageError as error:
            failure = failure or error
            dropped.append(fit)
            continue
        running.add(fit.start.factory)
        if not any(_agree(known, responses) for _, known in groups):
            groups.append((fit, responses))
    if failure and examples is None:
        raise failure
    # One that does not run may only lack its input. That is no excuse for a value that was merely tried out.
    stuck = [fit for fit in dropped if fit.start.factory not in running or not (fit.invented or fit.changed)]
    if len(groups) > 1 or stuck:
        raise OpenChoiceError([*(fit for fit, _ in groups), *stuck])
    return groups[0][0]


def require_no_chance(model: "nn.Module", again: Callable[[], Built], use: Use, hints: Sequence[InputHint]) -> None:
    """Refuses a model whose result depends on random tensors that the checkpoint lacks."""
    if random := drawn_at_random(model, lambda: again().module):
        examples = _examples(model, use, hints)
        if not _agree(_responses(model, examples), _responses(again().module, examples)):
            raise UsageError(
                f"the model draws {listing(random, 3)} at random when it is built, and the file does not hold that.\n"
                "The trained model cannot be restored from it. Save the whole model, or register those tensors."
            )


def _unlike(fits: list[Attempt], make: Callable[[Attempt], Built]) -> list[Attempt]:
    """Without those that are built just like an earlier one, which spares finding an input."""
    kept: list[tuple[Attempt, object]] = []
    for fit in fits if fits[1:] else ():
        make_up = trial.make_up(make(fit).module)
        if make_up is None or all(make_up != known for _, known in kept):
            kept.append((fit, make_up))
    return [fit for fit, _ in kept] or fits


def _examples(model: "nn.Module", use: Use, hints: Sequence[InputHint]) -> Examples:
    return find_examples(model, use.inputs, hints, use.method or "forward")


def _responses(model: "nn.Module", examples: Examples) -> Responses:
    """At each spread of the inputs, since a clamp or a ReLU6 shows only on large ones."""
    call = replace(examples.call, module=model)
    return [outputs_for(call, random_inputs(examples.ports, spread=spread)) for spread in SPREADS]


def _agree(first: Responses, second: Responses) -> bool:
    these, those = ([array for outputs in responses for array in outputs or ()] for responses in (first, second))
    if [array.shape for array in these] != [array.shape for array in those]:
        return False
    for a, b in zip(these, those, strict=True):
        size = np.abs(np.nan_to_num(a.astype(complex), posinf=0, neginf=0)).max(initial=0)
        if not np.allclose(a, b, rtol=0, atol=_SAME_WITHIN * size, equal_nan=True):
            return False
    return True


def _completes(fuller: Attempt, fit: Attempt) -> bool:
    """`fuller` agrees with all that is stated of `fit`, and has a source for what was made up or unreadable there."""
    start, factory = fit.start, fit.start.factory
    lacks_more = start.site is not None and start.site.passes_more and not start.evidence
    is_fuller = fuller.invented < fit.invented or (
        lacks_more and fuller.start.site is start.site and bool(fuller.start.evidence)
    )
    own = factory.defaults | fuller.values
    agrees = all(key_of(own.get(name)) == key_of(fit.values[name]) for name in start.values)
    return fuller.start.factory is factory and is_fuller and agrees


def _preferred(search: Search, fits: list[Attempt]) -> list[Attempt]:
    """Weaker signs, which only break a tie: a name in the checkpoint's path, and the mode of an inference script."""
    path = _words("/".join(search.project.files.checkpoint.parts[-2:]))
    names = {fit: _words(fit.start.factory.name) for fit in fits}
    named = [fit for fit in fits if names[fit] in path and names[fit] not in ("_model_", "_net_")]
    if named and not any(
        names[fit].strip("_") in names[other] for fit in named for other in fits if other not in named
    ):
        fits = named
    inferring = [fit for fit in fits if fit.start.site and not fit.start.site.trains]
    if inferring and all(_differ_only_in_mode(inferring[0], fit) for fit in fits if fit not in inferring):
        fits = inferring
    return sorted(
        fits, key=lambda fit: (len(fit.invented | fit.changed), len(Path(fit.start.factory.path or "").parts))
    )


def _differ_only_in_mode(first: Attempt, second: Attempt) -> bool:
    factory = first.start.factory
    a, b = factory.defaults | first.values, factory.defaults | second.values
    return factory is second.start.factory and all(
        _MODE.search(name) or key_of(a[name]) == key_of(b.get(name)) for name in a
    )


def _words(text: str) -> str:
    return f"_{re.sub('[^a-z0-9]+', '_', text.lower())}_"
