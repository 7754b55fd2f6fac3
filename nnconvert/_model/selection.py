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

_MODEL_WORDS = {"model", "models", "net", "network", "module"}
# These may name the weights, but as well a config, a trainer's state or the weights of a loss.
_VAGUE_WORDS = {"weights", "params", "parameters", "state", "dict", "sd"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_OPTIMIZER_WORDS = {"optim", "optimizer", "optimizers", "optimiser", "scheduler", "schedulers", "rng"}
_BOOKKEEPING_WORDS = {"random", "callbacks", "loops", "criterion", "loss", "losses", "history", "metrics", "scaler"}
_STATE_DICT, _MODEL, _OTHER, _AVERAGE = range(4)


@dataclass(slots=True, eq=False)
class _Holder:
    """A place with a Tensor or a Module at or below it."""

    place: Place
    inner: list["_Holder"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.place.value, Tensor)

    @property
    def is_own(self) -> bool:
        """An entry of a state dict, never a set of weights in itself."""
        return self.is_tensor or self.place.step.endswith("_extra_state")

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
    groups = [h for h in holder.inner if not h.is_own and not _is_training_state(h)]
    if not groups or _is_state_dict(holder, groups):
        return [holder]
    only_wraps = len(groups) == 1 and not any(h.is_own for h in holder.inner) and _rank(holder) > _MODEL
    if not only_wraps and not any(_rank(h) <= _MODEL or _is_layer(h) for g in groups for h in g.descendants()):
        return [holder]  # nested dicts of arrays, one for each layer
    found = {candidate: _doubt(group, candidate) for group in groups for candidate in _candidates(group)}
    least = min(found.values())
    tied = list({id(c.place.value): c for c in reversed(found) if found[c] == least}.values())[::-1]
    if _rank(holder) > _MODEL or holder.place.step == "state":
        return tied
    parts = [h for h in holder.inner if not _is_training_state(h) and not _is_average_of(holder, h)]
    stands_out = len(parts) == 1 or _rank(tied[0]) <= _MODEL or isinstance(tied[0].place.value, Module)
    return tied if len(tied) == 1 and stands_out else [holder]  # a model that was saved in parts


def _is_state_dict(holder: _Holder, groups: list[_Holder]) -> bool:
    """It has tensors with dotted names, more of them than any model beside them."""
    own = sum(h.is_tensor and "." in h.place.step for h in holder.inner)
    rivals = (g for g in groups if "." not in g.place.step and _rank(g) != _AVERAGE and _is_surely_a_model(g))
    return own > 0 and all(_count(rival) < own for rival in rivals)


def _doubt(group: _Holder, candidate: _Holder) -> tuple[int, ...]:
    """Lower is likelier. The name of the outer `group` counts first: `model` comes before `teacher.state_dict`."""
    value = candidate.place.value
    is_sure = _is_surely_a_model(candidate) or "weight" in members(value)
    is_named = min(_rank(group), _rank(candidate)) <= _MODEL
    is_torch7_net = isinstance(value, Module) and value.framework == "torch7"  # tables beside it are optim's
    is_average = bool(_words(candidate.place.key) & _AVERAGE_WORDS)
    return not is_torch7_net, not (is_sure or is_named), is_average, not is_sure, _rank(group), _rank(candidate)


def _only(candidates: list[_Holder]) -> _Holder:
    if len(candidates) > 1:
        choices = listing([f"{c.place.key} ({plural(_count(c), 'tensor')})" for c in candidates], 8)
        raise UsageError(
            f"it holds {len(candidates)} sets of weights: {choices}.\n"
            f"Pick one, as in --key {candidates[0].place.key}, or take every tensor with --all."
        )
    return candidates[0]


def _is_layer(holder: _Holder) -> bool:
    return "." in holder.place.step if holder.is_tensor else isinstance(holder.place.value, Module)


def _is_surely_a_model(holder: _Holder) -> bool:
    rank = _rank(holder)
    is_named = rank == _STATE_DICT or (rank == _MODEL and bool(_words(holder.place.step) & _MODEL_WORDS))
    return is_named or any(map(_is_layer, holder.descendants()))


def _is_training_state(holder: _Holder) -> bool:
    if holder.is_own:
        return False
    value = holder.place.value
    if "param_groups" in members(value):
        return True
    if isinstance(value, Record) and value.class_name.endswith("Criterion"):
        return True  # a perceptual loss holds a net of its own
    if re.search("[./]", holder.place.step):  # `loss3/classifier` is a layer like any other
        return False
    words = _words(holder.place.step)
    return bool(words & _OPTIMIZER_WORDS or (words & _BOOKKEEPING_WORDS and not words & _MODEL_WORDS))


def _is_average_of(chosen: _Holder, inner: _Holder) -> bool:
    is_layer = inner.is_own or "." in inner.place.step
    return not is_layer and _rank(inner) == _AVERAGE != _rank(chosen)


def _rank(holder: _Holder) -> int:
    """What its name says; lower is likelier. Beside its own state dict, a pickled `model` is often a fresh instance."""
    words = set() if holder.is_tensor else _words(holder.place.step)
    if words & _AVERAGE_WORDS:
        return _AVERAGE
    if not words or not words <= _MODEL_WORDS | _VAGUE_WORDS:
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
