"""Dotted names: the steps that wrappers add to them, and the order that their numbers give."""

import re
from collections.abc import Collection, Iterable

_WRAPPER_STEP = re.compile(r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_NUMBER = re.compile(r"[0-9]+")
_NUMBER_WIDTH = 20


def without_wrappers(name: str) -> str:
    """Without the steps that DataParallel, torch.compile, FSDP and activation checkpointing add."""
    return _WRAPPER_STEP.sub("", name) if "mod" in name else name


def wrapper_prefix(names: Collection[str]) -> str:
    """The wrappers' steps that every name starts with."""
    first, prefix = next(iter(names), ""), ""
    while step := _WRAPPER_STEP.match(first, len(prefix)):
        if not all(name.startswith(prefix + step[0]) for name in names):
            break
        prefix += step[0]
    return prefix


def without_numbers(name: str) -> str:
    """'layer*.*.conv*', which is equal for the same layer of each repeated block."""
    return _NUMBER.sub("*", name)


def natural_key(name: str) -> str:
    """Sorts 2 before 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(_NUMBER_WIDTH), name)


def naturally_sorted(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def in_model_order(names: list[str]) -> list[str]:
    """The file's order, unless its writer sorted the names, which puts 10 before 2."""
    return naturally_sorted(names) if names == sorted(names) else names
