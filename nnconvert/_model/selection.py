"""Which of a file's tensors are the model's weights, and what they are called."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module, join
from nnconvert._model.record import Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.walk import Place, members, walk
from nnconvert._wording import listing, plural, suggestion

_MODEL_WORDS = {"model", "models", "net", "network", "module", "weights", "params", "parameters", "state", "dict"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_OPTIMIZER_WORDS = {"optim", "optimizer", "optimizers", "optimiser", "scheduler", "schedulers", "scaler", "rng"}
_BOOKKEEPING_WORDS = {"random", "callbacks", "loops", "criterion", "loss", "losses", "history", "metrics"}
_STATE_DICT, _MODEL, _OTHER, _AVERAGE = range(4)


@dataclass(slots=True, eq=False)
class _Holder:
    """A place with a Tensor or a Module at or below it."""

    place: Place
    inner: list["_Holder"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.place.value, Tensor)

    def descendants(self, without: frozenset["_Holder"] = frozenset()) -> Iterator["_Holder"]:
        pending = [self]
        while pending:
            if (holder := pending.pop()) not in without:
                yield holder
                pending += reversed(holder.inner)


def select(path: Path, contents: Contents, key: str | None, all_tensors: bool) -> Checkpoint:
    if key is not None and all_tensors:
        raise UsageError("--key and --all exclude each other. Give one of them.")
    top = _holders(contents.root)
    skipped: list[_Holder] = []
    if all_tensors:
        chosen = top
    elif key is not None:
        chosen = _find(top, key)
    elif _is_training_state(top):
        chosen, skipped = top, top.inner
    else:
        chosen = _only(_candidates(top))
        skipped = [h for h in chosen.inner if _is_training_state(h) or _is_average_of(chosen, h)]
    value = chosen.place.value
    left = {h.place.key: count for h in [*_beside(top, chosen), *skipped] if (count := _count(h))}
    tensors = _named_tensors(chosen, frozenset(skipped))
    module = value if isinstance(value, Module) else None
    return Checkpoint(path, contents, chosen.place.key or None, tensors, module, others=left)


def narrow(checkpoint: Checkpoint, module: str | None, match: str | None) -> Checkpoint:
    if module := (module or "").strip("."):
        modules = dict(checkpoint.named_modules())
        if module not in modules:
            hint = suggestion(module, modules) or f" The top ones are: {listing(list(checkpoint.module.children), 10)}."
            raise UsageError(f"there is no module {module!r}.{hint}")
        prefix = f"{module}."
        tensors = {n.removeprefix(prefix): tensor for n, tensor in checkpoint.tensors.items() if n.startswith(prefix)}
        stored = checkpoint.stored_module and modules[module]
        checkpoint = replace(checkpoint, tensors=tensors, stored_module=stored, part=module)
    if match is not None:
        tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if fnmatchcase(name, match)}
        if not tensors:
            names = listing(list(checkpoint.tensors), 3)
            raise UsageError(f"no tensor matches {match!r}. A glob must fit a whole name, such as: {names}.")
        checkpoint = replace(checkpoint, tensors=tensors)
    return checkpoint


def _holders(root: object) -> _Holder:
    places = walk(root)
    top = _Holder(next(places))
    known = {top.place: top}

    def holder_at(place: Place, depth: int) -> _Holder:
        if place not in known and place.parent:
            _limits.TREE_DEPTH.check(depth)
            known[place] = _Holder(place)
            holder_at(place.parent, depth + 1).inner.append(known[place])
        return known[place]

    for place in places:
        if isinstance(place.value, Tensor | Module):
            holder_at(place, 0)
    return top


def _candidates(holder: _Holder) -> list[_Holder]:
    """The likeliest sets of weights at or below `holder`: one, or several that tie."""
    groups = [h for h in holder.inner if not h.is_tensor and not _is_training_state(h)]
    has_own_tensors = any(h.is_tensor for h in holder.inner)
    is_state_dict = any(h.is_tensor and "." in h.place.step for h in holder.inner)
    if is_state_dict and all(_rank(group) > _MODEL for group in groups):
        return [holder]
    only_wraps = len(groups) == 1 and not has_own_tensors and _rank(holder) > _MODEL
    if not only_wraps and not any(_holds_a_model(group) for group in groups):
        return [holder]  # nested dicts of arrays, one for each layer
    found = [candidate for group in groups for candidate in _candidates(group)]
    found = [c for c in found if _holds_a_model(c) or "weight" in members(c.place.value)] or found
    found = [c for c in found if _is_torch7_net(c)] or found  # a table beside one holds flat copies and optim state
    best = min(map(_rank, found))
    tied = list({id(c.place.value): c for c in reversed(found) if _rank(c) == best}.values())[::-1]
    is_model_in_parts = len(tied) > 1 and _rank(holder) <= _MODEL
    return [holder] if is_model_in_parts else tied


def _only(candidates: list[_Holder]) -> _Holder:
    if len(candidates) > 1:
        choices = listing([f"{c.place.key} ({plural(_count(c), 'tensor')})" for c in candidates], 8)
        raise UsageError(
            f"it holds {len(candidates)} sets of weights: {choices}.\n"
            f"Pick one, as in --key {candidates[0].place.key}, or take every tensor with --all."
        )
    return candidates[0]


def _holds_a_model(holder: _Holder) -> bool:
    return any(
        "." in h.place.step if h.is_tensor else isinstance(h.place.value, Module) or _rank(h) <= _MODEL
        for h in holder.descendants()
    )


def _is_torch7_net(holder: _Holder) -> bool:
    return isinstance(holder.place.value, Module) and holder.place.value.framework == "torch7"


def _is_training_state(holder: _Holder) -> bool:
    if holder.is_tensor or "." in holder.place.step:  # in a state dict, `scaler.mean` is a weight like any other
        return False
    if isinstance(holder.place.value, Record) and holder.place.value.class_name.endswith("Criterion"):
        return True  # a perceptual loss holds a net of its own
    words = _words(holder.place.step)
    is_bookkeeping = words & _BOOKKEEPING_WORDS and not words & {"model", "net"}
    return bool(words & _OPTIMIZER_WORDS or is_bookkeeping) or "param_groups" in members(holder.place.value)


def _is_average_of(chosen: _Holder, inner: _Holder) -> bool:
    return not inner.is_tensor and _rank(inner) == _AVERAGE != _rank(chosen)


def _rank(holder: _Holder) -> int:
    """Lower is likelier. Beside its own state dict, a pickled `model` is often a fresh instance."""
    words = _words(holder.place.step)
    if _words(holder.place.key) & _AVERAGE_WORDS and "." not in holder.place.step:
        return _AVERAGE
    if not words or not words <= _MODEL_WORDS:
        return _OTHER
    return _STATE_DICT if {"state", "dict"} <= words else _MODEL


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def _find(top: _Holder, key: str) -> _Holder:
    for holder in top.descendants():
        if holder.place.key == key:
            return holder
    keys = [h.place.key for h in top.descendants() if not h.is_tensor and h is not top]
    if not keys:
        raise UsageError(f"it has no key {key!r}: its weights are at the top. For a part, use --module or --match.")
    near = suggestion(key, keys[:1000])
    raise UsageError(
        f"it has no weights under {key!r}.{near} Its keys: {listing([h.place.key for h in top.inner], 8)}."
    )


def _beside(top: _Holder, chosen: _Holder) -> Iterator[_Holder]:
    """What branches off on the way from the top to `chosen`."""
    way, place = set(), chosen.place
    while place.parent:
        way.add(place)
        place = place.parent
    holder = top
    while holder is not chosen:
        yield from (h for h in holder.inner if h.place not in way)
        holder = next(h for h in holder.inner if h.place in way)


def _count(holder: _Holder) -> int:
    return sum(1 for _ in _tensors(holder.descendants()))


def _tensors(holders: Iterable[_Holder]) -> Iterator[tuple[str, Tensor]]:
    count = 0
    for holder in holders:
        key, value = holder.place.key, holder.place.value
        if isinstance(value, Tensor):
            yield key, value
        elif isinstance(value, Module):
            for path, module in value.named_modules():
                own = module.own_tensors()
                count += 1 + len(own)
                _limits.TENSORS.check(count)
                yield from ((join(key, join(path, leaf)), tensor) for leaf, tensor in own.items())


def _named_tensors(chosen: _Holder, without: frozenset[_Holder]) -> dict[str, Tensor]:
    if chosen.is_tensor:
        return {chosen.place.step or "tensor": chosen.place.value}
    prefix = f"{chosen.place.key}." if chosen.place.key else ""
    tensors: dict[str, Tensor] = {}
    for key, tensor in _tensors(chosen.descendants(without)):
        if tensors.setdefault(key.removeprefix(prefix), tensor) is not tensor:
            raise UnsupportedError(f"two different tensors would both be named {key!r}. Take one part with --key.")
    _limits.TENSORS.check(len(tensors))
    return tensors
