"""`--json`: a result's public fields as one strict JSON document."""

import dataclasses
import json
import math
from collections.abc import Mapping
from functools import cache
from os import PathLike

from nnconvert._cli.terminal import print_text


def print_json(result: object) -> None:
    print_text(json.dumps(_plain(result), allow_nan=False) + "\n")


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, PathLike):
        return str(value)
    kind: type = type(value)
    return {key: _plain(getattr(value, name)) for name, key in _json_fields(kind)}


@cache
def _json_fields(result_type: type) -> list[tuple[str, str]]:
    """A field that Python must call `class_` or `from_` loses that mark; a private field is left out."""
    return [(f.name, f.name.removesuffix("_")) for f in dataclasses.fields(result_type) if not f.name.startswith("_")]
