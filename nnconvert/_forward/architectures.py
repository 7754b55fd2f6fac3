"""Recognises torchvision's and timm's models by their tensors' names and shapes, without importing either."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nnconvert._model.brief import brief
from nnconvert._model.old_names import current_names
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import args_flag

# One Row a line, written by tests/generators/architecture_table.py.
TABLE = Path(__file__).with_name("architectures.jsonl")


class Row(NamedTuple):
    tensors: int
    signature: int
    package: str
    name: str
    args: dict[str, Any]
    anchor: str  # a tensor that shows a wrapper's prefix, and by its first axis the class count
    rows_per_class: int  # in the anchor; 0 if the model has no classes
    heads: list[str]  # the layers whose first axis follows from the class count
    input_shape: list[int]


@brief
@dataclass(frozen=True)
class Architecture:
    """What to give as `--model` and `--args`. `lookalikes` have the same tensors, and may compute something else."""

    model: str
    args: dict[str, Any]
    input_shape: Shape  # as the library's own weights were trained
    lookalikes: tuple[str, ...] = ()

    @property
    def flags(self) -> str:
        return f"--model {self.model} {args_flag(self.args)}"


def match_architecture(tensors: Mapping[str, Tensor]) -> Architecture | None:
    """Tensors cannot show strides or activations, so a match is a likely class, not a proven one."""
    names = [name for name in tensors if not name.endswith("num_batches_tracked")]
    rows = list(_rows_with(len(names)))
    if not rows:
        return None
    stored = {name: tensors[old].shape for old, name in current_names(names).items()}

    @cache
    def measured(anchor: str, heads: tuple[str, ...]) -> tuple[int, int] | None:
        """The signature, and the anchor's first size."""
        stored_anchor = min((name for name in stored if name.endswith(anchor)), key=len, default="")
        prefix = stored_anchor.removesuffix(anchor)  # a wrapper's, such as "module."
        shapes = {name.removeprefix(prefix): shape for name, shape in stored.items()}
        return (signature(shapes, heads), shapes[anchor][0]) if shapes.get(anchor) else None

    found = []
    for row in rows:
        checksum, size = measured(row.anchor, tuple(row.heads)) or (None, 0)
        if checksum == row.signature and size % (row.rows_per_class or 1) == 0:
            classes = {"num_classes": size // row.rows_per_class} if row.rows_per_class else {}
            found.append((f"{row.package}:{row.name}", classes | row.args, (1, *row.input_shape)))
    return Architecture(*found[0], tuple(model for model, _, _ in found[1:])) if found else None


def signature(shapes: Mapping[str, Shape], heads: Collection[str]) -> int:
    """A checksum of names and shapes that leaves out the class count, which is the first axis in `heads`."""
    kept = {name: shape[1:] if name.rpartition(".")[0] in heads else shape for name, shape in shapes.items()}
    return zlib.crc32(json.dumps(sorted(kept.items())).encode())


def _rows_with(tensors: int) -> Iterator[Row]:
    """Only their lines are parsed."""
    start = f"[{tensors},"
    return (Row(*json.loads(line)) for line in TABLE.read_text("utf-8").splitlines() if line.startswith(start))
