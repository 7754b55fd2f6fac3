"""Names for what Torch7 and BigDL leave unnamed: a container's children, trained fields, and a window's sizes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nnconvert._model.module import Module

_WINDOW_PARTS = {"k": "kernel", "d": "stride", "pad": "padding", "dilation": "dilation", "adj": "adj"}
# A layer's last input and output have gradients too, and so have its copies of them, such as `inputF`.
_SCRATCH = re.compile(r"(in|out)put_?((?![WUVB])[A-Z]|(?i:buf(fer)?|contig\w*|copy|flat|slice|te?mp|view))?[0-9]*_?")


def named_children(children: Sequence[tuple[object, Module]]) -> dict[str, Module]:
    """A child goes by its user's name for it, or by its position where that name would be ambiguous."""
    given = [name if isinstance(name, str) else "" for name, _ in children]
    uses = Counter([*given, *map(str, range(len(children)))])
    return {
        name if name and uses[name] == 1 and "." not in name else str(position): child
        for position, (name, (_, child)) in enumerate(zip(given, children, strict=True))
    }


def with_gradients(fields: Mapping[str, object]) -> list[str]:
    """A class of the user's own may train more than a weight and a bias: `alpha` then has a `gradAlpha`."""
    names = sorted(name for name in fields if not _SCRATCH.fullmatch(name))
    return [name for name in names if f"grad{name[:1].upper()}{name[1:]}" in fields]


def pop_window(settings: dict[str, Any]) -> dict[str, list[Any]]:
    """Takes out the fields for single axes, such as kW and kH, and joins them in the tensor's order of axes."""
    window = {
        name: [settings.pop(prefix + axis) for axis in "THW" if prefix + axis in settings]
        for prefix, name in _WINDOW_PARTS.items()
    }
    return {name: sizes for name, sizes in window.items() if sizes}
