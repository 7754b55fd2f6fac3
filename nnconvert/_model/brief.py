"""How a result prints in a notebook or a shell: in a few lines, however large the model."""

import re
from dataclasses import fields
from pathlib import PurePath
from typing import Any, TypeVar

from nnconvert._wording import plural

_Result = TypeVar("_Result", bound=type)
_WIDTH = 110
_LONGEST_VALUE = 100


def brief(result_type: _Result) -> _Result:
    """A class decorator: its repr shows each field that is set, and a long list by its length."""
    result_type.__repr__ = _result_text  # type: ignore[method-assign, assignment]
    return result_type


def _result_text(result: Any) -> str:
    values = {field.name: getattr(result, field.name) for field in fields(result) if not field.name.startswith("_")}
    parts = [f"{name}={_value_text(value)}" for name, value in values.items() if value not in (None, [], {})]
    lines = [f"{type(result).__name__}("]
    for position, part in enumerate(parts, 1):
        text = part + ("," if position < len(parts) else "")
        if position > 1 and len(lines[-1]) + len(text) >= _WIDTH:
            lines.append(f"    {text}")
        else:
            lines[-1] += text if position == 1 else f" {text}"
    return "\n".join(lines) + ")"


def _value_text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        text = repr(_plain_paths(value)) if len(value) <= 8 else ""
        if not 0 < len(text) <= _LONGEST_VALUE:
            return f"<{plural(len(value), 'item')}>"
        return text
    text = re.sub(r"\n +", " ", repr(_plain_paths(value)))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _plain_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_paths(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value
