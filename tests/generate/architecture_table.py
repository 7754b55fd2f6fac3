"""Rewrites the table of torchvision's classifiers: python -m tests.generate.architecture_table"""

from pathlib import Path
from unittest import mock

import torch
import torchvision
from torchvision import models

from nnconvert._forward import architecture_table
from nnconvert._forward.architectures import signature

HEADER = '''"""Classifiers of torchvision {version}. Written by tests/generate/architecture_table.py: do not edit."""

from typing import Any

# Name, arguments, tensor count, the layers whose size is the class count, signature, usual image size.
ARCHITECTURES: list[tuple[str, dict[str, Any], int, tuple[str, ...], int, int]] = [
'''
WITH_AND_WITHOUT_AUXILIARY_HEADS = [{"aux_logits": aux, "init_weights": False} for aux in (True, False)]
# Arguments that change the tensors, as torchvision's own published weights use them.
VARIANTS = {
    "googlenet": WITH_AND_WITHOUT_AUXILIARY_HEADS,
    "inception_v3": WITH_AND_WITHOUT_AUXILIARY_HEADS,
    "vit_b_16": [{}, {"image_size": 384}],
    "vit_l_16": [{}, {"image_size": 512}],
    "vit_h_14": [{}, {"image_size": 518}],
}
CLASSES = 1237  # the size of no other axis


def weightless(name, **args):
    """Only the weights go to the meta device: some constructors compute their widths with tensors."""
    empty = torch.empty
    with mock.patch("torch.empty", lambda *sizes, **options: empty(*sizes, **options | {"device": "meta"})):
        return models.get_model(name, **args)


def row(name, args):
    state = weightless(name, num_classes=CLASSES, **args).state_dict()
    shapes = {key: tuple(value.shape) for key, value in state.items() if not key.endswith("num_batches_tracked")}
    heads = tuple(dict.fromkeys(key.rpartition(".")[0] for key, shape in shapes.items() if CLASSES in shape))
    sizes = [weights.transforms().crop_size[0] for weights in models.get_model_weights(name)]
    size = args.get("image_size", min(sizes))
    return name, args, len(shapes), heads, signature(shapes, heads), size


if __name__ == "__main__":
    rows = [row(name, args) for name in models.list_models(models) for args in VARIANTS.get(name, [{}])]
    text = (
        HEADER.format(version=torchvision.__version__.partition("+")[0]) + "".join(f"    {r},\n" for r in rows) + "]\n"
    )
    Path(architecture_table.__file__).write_text(text.replace("'", '"'), "utf-8")
