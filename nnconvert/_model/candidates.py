"""Judges by names and contents which part of a file is the model, and not its optimizer or its average."""

import re

from nnconvert._errors import UsageError
from nnconvert._model.holders import Holder
from nnconvert._model.module import Module
from nnconvert._model.record import Record
from nnconvert._model.walk import members
from nnconvert._wording import listing, plural

_MODEL_WORDS = {"model", "models", "net", "network", "module"}
# These may name the weights, but as well a config, a trainer's state or the weights of a loss.
_VAGUE_WORDS = {"weights", "params", "parameters", "state", "dict", "sd"}
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_OPTIMIZER_WORDS = {"optim", "optimizer", "optimizers", "optimiser", "scheduler", "schedulers", "rng"}
_BOOKKEEPING_WORDS = {"random", "callbacks", "loops", "criterion", "loss", "losses", "history", "metrics", "scaler"}
# What a name can say, the likeliest model first.
_STATE_DICT, _MODEL, _OTHER, _AVERAGE = range(4)


def find_model(top: Holder, has_state_dicts: bool) -> tuple[Holder, list[Holder]]:
    """The model, and what inside it is no part of it."""
    if _is_training_state(top):
        return top, top.inner
    model = _only(_candidates(top, has_state_dicts))
    return model, [inner for inner in model.inner if _is_foreign_to(model, inner)]


def _candidates(holder: Holder, has_state_dicts: bool) -> list[Holder]:
    """The likeliest sets of weights at or below `holder`: one, or several that tie."""
    groups = [h for h in holder.inner if not h.is_entry and not _is_training_state(h)]
    if not groups or _is_state_dict(holder, groups):
        return [holder]
    only_wraps = len(groups) == 1 and not any(h.is_entry for h in holder.inner) and _rank(holder) > _MODEL
    if not only_wraps and not any(_rank(h) <= _MODEL or _is_layer(h) for g in groups for h in g.descendants()):
        return [holder]  # nested dicts of arrays, one for each layer
    tied = _likeliest(groups, has_state_dicts)
    if _rank(holder) > _MODEL or holder.place.step == "state":
        return tied
    parts = [h for h in holder.inner if not _is_foreign_to(holder, h)]
    stands_out = len(parts) == 1 or _rank(tied[0]) <= _MODEL or isinstance(tied[0].place.value, Module)
    return tied if len(tied) == 1 and stands_out else [holder]  # a model that was saved in parts


def _likeliest(groups: list[Holder], has_state_dicts: bool) -> list[Holder]:
    """A value that was saved under several keys counts once, under the first."""
    doubts = {
        candidate: (not has_state_dicts and not isinstance(candidate.place.value, Module), *_doubt(group, candidate))
        for group in groups
        for candidate in _candidates(group, has_state_dicts)
    }
    least = min(doubts.values())
    by_value: dict[int, Holder] = {}
    for candidate, doubt in doubts.items():
        if doubt == least:
            by_value.setdefault(id(candidate.place.value), candidate)
    return list(by_value.values())


def _is_state_dict(holder: Holder, groups: list[Holder]) -> bool:
    """It has tensors with dotted names, more of them than any model beside them."""
    own = sum(h.is_tensor and "." in h.place.step for h in holder.inner)
    rivals = (g for g in groups if "." not in g.place.step and _rank(g) != _AVERAGE and _is_surely_a_model(g))
    return own > 0 and all(rival.count_tensors() < own for rival in rivals)


def _doubt(group: Holder, candidate: Holder) -> tuple[int, ...]:
    """Lower is likelier. The name of the outer `group` counts first: `model` comes before `teacher.state_dict`."""
    value = candidate.place.value
    is_sure = _is_surely_a_model(candidate) or "weight" in members(value)
    is_named = min(_rank(group), _rank(candidate)) <= _MODEL
    is_average = bool(_words(candidate.place.key) & _AVERAGE_WORDS)
    return not (is_sure or is_named), is_average, not is_sure, _rank(group), _rank(candidate)


def _only(candidates: list[Holder]) -> Holder:
    if len(candidates) > 1:
        choices = listing([f"{c.place.key} ({plural(c.count_tensors(), 'tensor')})" for c in candidates], 8)
        raise UsageError(
            f"it holds {len(candidates)} sets of weights: {choices}.\n"
            f"Pick one, as in --key {candidates[0].place.key}, or take every tensor with --all."
        )
    return candidates[0]


def _is_layer(holder: Holder) -> bool:
    return "." in holder.place.step if holder.is_tensor else isinstance(holder.place.value, Module)


def _is_surely_a_model(holder: Holder) -> bool:
    rank = _rank(holder)
    is_named = rank == _STATE_DICT or (rank == _MODEL and bool(_words(holder.place.step) & _MODEL_WORDS))
    return is_named or any(map(_is_layer, holder.descendants()))


def _is_training_state(holder: Holder) -> bool:
    if holder.is_entry:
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


def _is_foreign_to(model: Holder, inner: Holder) -> bool:
    """Training state, or an average of the model that is stored inside it."""
    if _is_training_state(inner):
        return True
    is_layer = inner.is_entry or "." in inner.place.step
    return not is_layer and _rank(inner) == _AVERAGE and _rank(model) != _AVERAGE


def _rank(holder: Holder) -> int:
    """What its name says. Beside its own state dict, a pickled `model` is often a fresh instance."""
    words = set() if holder.is_tensor else _words(holder.place.step)
    if words & _AVERAGE_WORDS:
        return _AVERAGE
    if not words or not words <= _MODEL_WORDS | _VAGUE_WORDS:
        return _OTHER
    return _STATE_DICT if {"state", "dict"} <= words else _MODEL


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
