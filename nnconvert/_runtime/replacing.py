"""Swaps an attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replacing(holder: object, name: str, value: object) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)
