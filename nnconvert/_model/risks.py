"""What loading a file with its own framework would run, as its reader states it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple


class Risk(NamedTuple):
    verdict: Literal["unknown", "dangerous"]
    reason: str  # a clause without its subject, the file: "calls os.system"


def unstated_risks() -> Iterable[Risk]:
    """A format is never safe by omission."""
    return [Risk("unknown", "is in a format of which nnconvert cannot tell what its loader runs")]


def no_risks() -> Iterable[Risk]:
    """For a format that has no way to hold or name code."""
    return ()


def unknown_classes(names: Iterable[str]) -> Iterator[Risk]:
    return (Risk("unknown", f"names {name}, which is not known to be harmless") for name in names)


def within(part: str, risks: Iterable[Risk]) -> Iterator[Risk]:
    """The risks of a file in a folder or an archive, each with that file's name."""
    return (Risk(verdict, f"{part}: {reason}") for verdict, reason in risks)


def joint_risks(parts: Mapping[str, Callable[[], Iterable[Risk]]]) -> Iterator[Risk]:
    for name, read_risks in parts.items():
        yield from within(name, read_risks())
