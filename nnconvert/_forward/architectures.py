"""Recognises torchvision's classifiers by their tensors' names and shapes, without importing torchvision."""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nnconvert._forward.architecture_table import ARCHITECTURES
from nnconvert._model.brief import brief
from nnconvert._model.tensor import Shape, Tensor


@brief
@dataclass(frozen=True)
class Architecture:
    """What to give as `--model` and `--args`. `lookalikes` have the same tensors and another forward pass."""

    model: str
    args: dict[str, Any]
    input_shape: Shape  # as torchvision's own weights were trained
    lookalikes: tuple[str, ...] = ()

    @property
    def flags(self) -> str:
        return f"--model {self.model} --args '{json.dumps(self.args)}'"


def match_architecture(tensors: Mapping[str, Tensor]) -> Architecture | None:
    """Tensors cannot show strides or activations, so a match is a likely class, not a proven one."""
    names = [name for name in tensors if not name.endswith("num_batches_tracked")]
    found = []
    for model, args, count, heads, checksum, size in ARCHITECTURES:
        if count != len(names):
            continue
        head = f"{heads[0]}.weight"
        stored_head = min((name for name in names if name.endswith(head)), key=len, default="")
        prefix = stored_head.removesuffix(head)  # a wrapper's, such as "module."
        shapes = {name.removeprefix(prefix): tensors[name].shape for name in names}
        if shapes.get(head) and signature(shapes, heads) == checksum:
            found.append((f"torchvision.models:{model}", {"num_classes": shapes[head][0], **args}, (1, 3, size, size)))
    return Architecture(*found[0], tuple(model for model, _, _ in found[1:])) if found else None


def signature(shapes: Mapping[str, Shape], heads: Collection[str]) -> int:
    """A checksum of names and shapes that leaves out the class count, which is the first axis in `heads`."""
    kept = {name: shape[1:] if name.rpartition(".")[0] in heads else shape for name, shape in shapes.items()}
    return zlib.crc32(json.dumps(sorted(kept.items())).encode())
