"""What a Keras file says about its training: frozen layers, and the rates of a MultiOptimizer."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import Module, join
from nnconvert._model.rates import Group, Rates, number, number_text
from nnconvert._wording import plural

# A pattern from a file could keep `re` busy for years, so only those that a glob can spell are followed.
_SIMPLE_PATTERN = re.compile(r"\^?(?:[\w/-]|\.[*+]?)*+\$?")


def describe_training(training: Any) -> dict[str, Any]:
    """The optimizer, its rate and the loss, where they are plain values."""
    optimizer = _optimizer(training)
    found = {
        "optimizer": optimizer.get("class_name"),
        "learning_rate": _rate(optimizer),
        "loss": _table(training).get("loss"),
    }
    return {key: value for key, value in found.items() if isinstance(value, str | float)}


def read_rates(training: Any, checkpoint: Checkpoint) -> list[Rates]:
    top = checkpoint.module
    is_trained = {name: flag for name, flag in _parameters(top, "", True) if name in checkpoint.tensors}
    frozen = [name for name, flag in is_trained.items() if not flag]
    optimizer = _optimizer(training)
    found = []
    if optimizer.get("class_name") == "MultiOptimizer":
        found.append(_mapped_rates(optimizer, checkpoint, [name for name, flag in is_trained.items() if flag]))
    elif optimizer:
        found.append(Rates(False, "one optimizer trains all layers at one rate"))
    if frozen:
        reason = f"{len(frozen):,} of {plural(len(is_trained), 'parameter')} frozen"
        found.append(Rates(False, reason, tensors=dict.fromkeys(frozen, 0.0)))
    return found or [Rates(False, "no layer is frozen, and Keras's layers have no rates of their own")]


def _parameters(module: Module, path: str, is_trained: bool) -> Iterator[tuple[str, bool]]:
    is_trained = is_trained and bool(module.attributes.get("trainable", True))
    yield from ((join(path, leaf), is_trained) for leaf in module.parameters)
    for step, child in module.children.items():
        yield from _parameters(child, join(path, step), is_trained)


def _mapped_rates(optimizer: dict[str, Any], checkpoint: Checkpoint, trained: list[str]) -> Rates:
    config = _table(_table(_table(optimizer.get("config")).get("optimizer_map")).get("config"))
    optimizers = {**_table(config.get("optimizer_map")), "default": config.get("default_optimizer")}
    shares = _shares(list(optimizers)[:-1], checkpoint, trained)
    groups = []
    for key, entry in optimizers.items():
        names = shares[key] if shares else None
        decay = number(_table(_table(entry).get("config")).get("weight_decay"))
        groups.append(Group(key, _rate(entry), decay, len(names or ()), names))
    rates = sorted({group.lr for group in groups if group.lr and (group.size or shares is None)})
    scales = {name: float(f"{g.lr / rates[-1]:.6g}") for g in groups if g.lr for name in g.names or ()}
    reason = f"its MultiOptimizer has {plural(len(rates), 'learning rate')}: {', '.join(map(number_text, rates))}"
    notes = [] if shares else ["which layers the MultiOptimizer's patterns match was not worked out"]
    return Rates(len(rates) > 1, reason, groups, scales, notes=notes)


def _shares(patterns: list[str], checkpoint: Checkpoint, trained: list[str]) -> dict[str, list[str]] | None:
    """The tensors that each pattern matches. A variable's path is certain only for a plain layer of the top model."""
    top = checkpoint.module
    is_plain = all(name.count(".") == 1 for name in trained) and not any("recurrent_" in name for name in trained)
    if checkpoint.part or not is_plain or not all(map(_SIMPLE_PATTERN.fullmatch, patterns)):
        return None
    scope = f"{top.attributes.get('name')}/" if top.type == "Sequential" else ""
    globs = {p: p.strip("^$").replace(".*", "*").replace(".+", "?*").replace(".", "?") for p in patterns}
    shares: dict[str, list[str]] = {key: [] for key in (*patterns, "default")}
    for name in trained:
        path = scope + name.replace(".", "/")
        shares[next((key for key, glob in globs.items() if fnmatchcase(path, glob)), "default")].append(name)
    return shares


def _optimizer(training: Any) -> dict[str, Any]:
    return _table(_table(training).get("optimizer") or _table(training).get("optimizer_config"))


def _rate(optimizer: Any) -> float | None:
    config = _table(_table(optimizer).get("config"))
    rate = number(config.get("learning_rate", config.get("lr")))
    return rate and float(f"{rate:.7g}")  # it was stored as a float32


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
