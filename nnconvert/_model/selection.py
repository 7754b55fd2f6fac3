"""Takes the tensors that the user asked for, and names them.

By default those are the model's: names and contents tell it from its optimizer or its average.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import Module, join
from nnconvert._model.record import Record
from nnconvert._model.tensor import Tensor
from nnconvert._model.traverse import Location, members, walk
from nnconvert._wording import listing, plural, quoted, suggestion


@dataclass(slots=True, eq=False)
class TensorGroup:
    """A place with a Tensor or a Module at or below it."""

    location: Location
    inner: list["TensorGroup"] = field(default_factory=list)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.location.value, Tensor)

    @property
    def is_entry(self) -> bool:
        """An entry of a state dict, never a set of weights in itself."""
        return self.is_tensor or self.location.step.endswith("_extra_state")

    def descendants(self, without: frozenset["TensorGroup"] = frozenset()) -> Iterator["TensorGroup"]:
        pending = [self]
        while pending:
            if (group := pending.pop()) not in without:
                yield group
                pending += reversed(group.inner)

    def tensors(self, without: frozenset["TensorGroup"] = frozenset()) -> Iterator[tuple[str, Tensor]]:
        """All at or below it, under their full paths."""
        count = 0
        for group in self.descendants(without):
            key, value = group.location.key, group.location.value
            if isinstance(value, Tensor):
                yield key, value
            elif isinstance(value, Module):
                for path, module in value.named_modules():
                    own = module.own_tensors()
                    count += 1 + len(own)
                    _limits.TENSORS.check(count)
                    yield from ((join(key, join(path, leaf)), tensor) for leaf, tensor in own.items())

    def count_tensors(self) -> int:
        return sum(1 for _ in self.tensors())


def find_groups(root: object) -> TensorGroup:
    locations = walk(root)
    top = TensorGroup(next(locations))
    known = {top.location: top}

    def group_at(location: Location, depth: int) -> TensorGroup:
        if location not in known and location.parent:
            _limits.TREE_DEPTH.check(depth)
            known[location] = TensorGroup(location)
            group_at(location.parent, depth + 1).inner.append(known[location])
        return known[location]

    for location in locations:
        if isinstance(location.value, Tensor | Module):
            group_at(location, 0)
    return top


_MODEL_WORDS = {"model", "models", "net", "network", "module"}
# These may name the weights, but as well a config, a trainer's state or the weights of a loss.
_VAGUE_WORDS = {"weights", "params", "parameters", "state", "dict", "sd"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_OPTIMIZER_WORDS = {"optim", "optimizer", "optimizers", "optimiser", "scheduler", "schedulers", "rng"}
_BOOKKEEPING_WORDS = {"random", "callbacks", "loops", "criterion", "loss", "losses", "history", "metrics", "scaler"}
# What a name can say, the likeliest model first.
_STATE_DICT, _MODEL, _OTHER, _AVERAGE = range(4)


def find_model(top: TensorGroup, has_state_dicts: bool) -> tuple[TensorGroup, list[TensorGroup]]:
    """The model, and what inside it is no part of it."""
    if _is_training_state(top):
        return top, top.inner
    model = _only(_candidates(top, has_state_dicts))
    return model, [inner for inner in model.inner if _is_foreign_to(model, inner)]


def _candidates(group: TensorGroup, has_state_dicts: bool) -> list[TensorGroup]:
    """The likeliest sets of weights at or below `group`: one, or several that tie."""
    subgroups = [member for member in group.inner if not member.is_entry and not _is_training_state(member)]
    if not subgroups or _is_state_dict(group, subgroups):
        return [group]
    only_wraps = len(subgroups) == 1 and not any(member.is_entry for member in group.inner) and _rank(group) > _MODEL
    below = (member for subgroup in subgroups for member in subgroup.descendants())
    if not only_wraps and not any(_rank(member) <= _MODEL or _is_layer(member) for member in below):
        return [group]  # nested dicts of arrays, one for each layer
    tied = _likeliest(subgroups, has_state_dicts)
    if _rank(group) > _MODEL or group.location.step == "state":
        return tied
    parts = [member for member in group.inner if not _is_foreign_to(group, member)]
    stands_out = len(parts) == 1 or _rank(tied[0]) <= _MODEL or isinstance(tied[0].location.value, Module)
    return tied if len(tied) == 1 and stands_out else [group]  # a model that was saved in parts


def _likeliest(subgroups: list[TensorGroup], has_state_dicts: bool) -> list[TensorGroup]:
    """A value that was saved under several keys counts once, under the first."""
    doubts = {
        candidate: (not has_state_dicts and not isinstance(candidate.location.value, Module), *_doubt(group, candidate))
        for group in subgroups
        for candidate in _candidates(group, has_state_dicts)
    }
    least = min(doubts.values())
    by_value: dict[int, TensorGroup] = {}
    for candidate, doubt in doubts.items():
        if doubt == least:
            by_value.setdefault(id(candidate.location.value), candidate)
    return list(by_value.values())


def _is_state_dict(group: TensorGroup, subgroups: list[TensorGroup]) -> bool:
    """It has tensors with dotted names, more of them than any model beside them."""
    own = sum(member.is_tensor and "." in member.location.step for member in group.inner)
    rivals = (g for g in subgroups if "." not in g.location.step and _rank(g) != _AVERAGE and _is_surely_a_model(g))
    return own > 0 and all(rival.count_tensors() < own for rival in rivals)


def _doubt(group: TensorGroup, candidate: TensorGroup) -> tuple[int, ...]:
    """Lower is likelier. The name of the outer `group` counts first: `model` comes before `teacher.state_dict`."""
    value = candidate.location.value
    is_sure = _is_surely_a_model(candidate) or "weight" in members(value)
    is_named = min(_rank(group), _rank(candidate)) <= _MODEL
    is_average = bool(_words(candidate.location.key) & _AVERAGE_WORDS)
    return not (is_sure or is_named), is_average, not is_sure, _rank(group), _rank(candidate)


def _only(candidates: list[TensorGroup]) -> TensorGroup:
    if len(candidates) > 1:
        choices = listing([f"{c.location.key} ({plural(c.count_tensors(), 'tensor')})" for c in candidates], 8)
        raise UsageError(
            f"it holds {len(candidates)} sets of weights: {choices}.\n"
            f"Pick one, as in --key {quoted(candidates[0].location.key)}, or take every tensor with --all."
        )
    return candidates[0]


def _is_layer(group: TensorGroup) -> bool:
    return "." in group.location.step if group.is_tensor else isinstance(group.location.value, Module)


def _is_surely_a_model(group: TensorGroup) -> bool:
    rank = _rank(group)
    is_named = rank == _STATE_DICT or (rank == _MODEL and bool(_words(group.location.step) & _MODEL_WORDS))
    return is_named or any(map(_is_layer, group.descendants()))


def _is_training_state(group: TensorGroup) -> bool:
    if group.is_entry:
        return False
    value = group.location.value
    if "param_groups" in members(value):
        return True
    if isinstance(value, Record) and value.class_name.endswith("Criterion"):
        return True  # a perceptual loss holds a net of its own
    if re.search("[./]", group.location.step):  # `loss3/classifier` is a layer like any other
        return False
    words = _words(group.location.step)
    return bool(words & _OPTIMIZER_WORDS or (words & _BOOKKEEPING_WORDS and not words & _MODEL_WORDS))


def _is_foreign_to(model: TensorGroup, inner: TensorGroup) -> bool:
    """Training state, or an average of the model that is stored inside it."""
    if _is_training_state(inner):
        return True
    is_layer = inner.is_entry or "." in inner.location.step
    return not is_layer and _rank(inner) == _AVERAGE and _rank(model) != _AVERAGE


def _rank(group: TensorGroup) -> int:
    """What its name says. Beside its own state dict, a pickled `model` is often a fresh instance."""
    words = set() if group.is_tensor else _words(group.location.step)
    if words & _AVERAGE_WORDS:
        return _AVERAGE
    if not words or not words <= _MODEL_WORDS | _VAGUE_WORDS:
        return _OTHER
    return _STATE_DICT if {"state", "dict"} <= words else _MODEL


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def select(path: Path, contents: Contents, key: str | None, all_tensors: bool) -> Checkpoint:
    if key is not None and all_tensors:
        raise UsageError("--key and --all exclude each other. Give one of them.")
    if key is None and _is_flat(contents.root):
        _limits.TENSORS.check(len(contents.root))
        return Checkpoint(path, contents, None, dict(contents.root), None)
    top = find_groups(contents.root)
    skipped: list[TensorGroup] = []
    if all_tensors:
        chosen = top
    elif key is not None:
        chosen = _find(top, key)
    else:
        chosen, skipped = find_model(top, contents.has_state_dicts)
    value = chosen.location.value
    left = {g.location.key: count for g in [*_beside(top, chosen), *skipped] if (count := g.count_tensors())}
    tensors = _named_tensors(chosen, frozenset(skipped))
    module = value if isinstance(value, Module) else None
    return Checkpoint(path, contents, chosen.location.key or None, tensors, module, others=left)


def _is_flat(root: object) -> bool:
    """Named tensors and nothing else, as most files hold. There is nothing to choose then."""
    return isinstance(root, dict) and all(type(name) is str and name and type(x) is Tensor for name, x in root.items())


def narrow(checkpoint: Checkpoint, module: str | None, match: str | None) -> Checkpoint:
    if module or match is not None:
        checkpoint = replace(checkpoint, unnarrowed=checkpoint.unnarrowed or checkpoint.tensors)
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
        checkpoint = replace(checkpoint, tensors=tensors, match=match)
    return checkpoint


def _find(top: TensorGroup, key: str) -> TensorGroup:
    for group in top.descendants():
        if group.location.key == key:
            return group
    keys = [g.location.key for g in top.descendants() if not g.is_tensor and g is not top]
    if not keys:
        raise UsageError(f"it has no key {key!r}: its weights are at the top. For a part, use --module or --match.")
    near = suggestion(key, keys[:1000])
    raise UsageError(
        f"it has no weights under {key!r}.{near} Its keys: {listing([g.location.key for g in top.inner], 8)}."
    )


def _beside(top: TensorGroup, chosen: TensorGroup) -> Iterator[TensorGroup]:
    """What branches off on the way from the top to `chosen`."""
    way, location = set(), chosen.location
    while location.parent:
        way.add(location)
        location = location.parent
    group = top
    while group is not chosen:
        yield from (g for g in group.inner if g.location not in way)
        group = next(g for g in group.inner if g.location in way)


def _named_tensors(chosen: TensorGroup, without: frozenset[TensorGroup]) -> dict[str, Tensor]:
    if chosen.is_tensor:
        return {chosen.location.step or "tensor": chosen.location.value}
    prefix = f"{chosen.location.key}." if chosen.location.key else ""
    tensors: dict[str, Tensor] = {}
    for key, tensor in chosen.tensors(without):
        if tensors.setdefault(key.removeprefix(prefix), tensor) is not tensor:
            raise UnsupportedError(f"two different tensors would both be named {key!r}. Take one part with --key.")
    _limits.TENSORS.check(len(tensors))
    return tensors
