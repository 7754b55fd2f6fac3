"""The user's own recorded forward pass: an .npz of input0.. and output0.."""

import re
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._model.arrays import Array, to_array
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

_NAME = re.compile(r"(input|output)_?(\d{0,9})", re.IGNORECASE)


class Reference(NamedTuple):
    inputs: list[Array]
    outputs: list[Array]


def read_reference(path: Path) -> Reference:
    root = read_contents(path).root
    arrays = {str(name): t for name, t in root.items() if isinstance(t, Tensor)} if isinstance(root, dict) else {}
    named = [(match[1].lower(), int(match[2] or 0), name) for name in arrays if (match := _NAME.fullmatch(name))]
    sides = [sorted((number, name) for side, number, name in named if side == wanted) for wanted in ("input", "output")]
    if not all(side and [number for number, _ in side] == list(range(len(side))) for side in sides):
        with blaming(path):
            raise UsageError(
                f"a reference holds input0.. and output0.., and this has {listing(list(arrays)) or 'no arrays'}.\n"
                "Save it with numpy.savez(path, input0=x, output0=y)."
            )
    return Reference(*([to_array(arrays[name]) for _, name in side] for side in sides))
