"""Rewrites the table of torchvision's and timm's models: python -m tests.generators.architecture_table"""

import json
import warnings
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from unittest import mock

import timm
import torch
from torchvision import models

from nnconvert._forward.architectures import TABLE, Row, signature

WITH_AND_WITHOUT_AUXILIARY_HEADS = [{"aux_logits": aux, "init_weights": False} for aux in (True, False)]
# Arguments that change the tensors, as torchvision's own published weights use them.
VARIANTS = {
    "googlenet": WITH_AND_WITHOUT_AUXILIARY_HEADS,
    "inception_v3": WITH_AND_WITHOUT_AUXILIARY_HEADS,
    "vit_b_16": [{}, {"image_size": 384}],
    "vit_l_16": [{}, {"image_size": 512}],
    "vit_h_14": [{}, {"image_size": 518}],
}
NO_DOWNLOAD = {"weights_backbone": None}
DETECTOR_SIZES = {
    "ssd300_vgg16": 300,
    "ssdlite320_mobilenet_v3_large": 320,
    "fasterrcnn_mobilenet_v3_large_320_fpn": 320,
}
CLASSES = 1237  # a prime that divides no other axis
FILLS = ("normal_", "uniform_", "erfinv_", "mul_", "add_", "div_", "clamp_", "fill_", "zero_")


def weightless(model, **args):
    """Built without memory for its weights, unless its constructor computes with them."""
    package, _, name = model.partition(":")
    build = getattr(import_module(package), name)
    with warnings.catch_warnings(action="ignore"):
        for place in (weights_on_meta(), torch.device("meta")):
            with place, suppress(RuntimeError, NotImplementedError):
                return build(**args)
        return build(**args)


@contextmanager
def weights_on_meta():
    """Only the weights go there: some constructors compute their widths with tensors."""
    empty = torch.empty
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.empty", lambda *sizes, **kw: empty(*sizes, **kw | {"device": "meta"})))
        for fill in FILLS:  # slow on the meta device
            stack.enter_context(mock.patch.object(torch.Tensor, fill, skipping_meta(getattr(torch.Tensor, fill))))
        yield


def skipping_meta(fill):
    return lambda tensor, *args, **kwargs: tensor if tensor.is_meta else fill(tensor, *args, **kwargs)


def row(model, args, input_shape):
    state = weightless(model, **{"num_classes": CLASSES} | args).state_dict()
    shapes = {key: tuple(value.shape) for key, value in state.items() if not key.endswith("num_batches_tracked")}
    counted = [key for key, shape in shapes.items() if shape and shape[0] and shape[0] % CLASSES == 0]
    heads = list(dict.fromkeys(key.rpartition(".")[0] for key in counted))
    anchor = counted[0] if counted else max((key for key in shapes if shapes[key]), key=len)
    rows_per_class = shapes[anchor][0] // CLASSES if counted else 0
    return Row(
        len(shapes), signature(shapes, heads), *model.split(":"), args, anchor, rows_per_class, heads, input_shape
    )


def torchvision_models():
    for name in models.list_models(models):
        smallest = min(weights.transforms().crop_size[0] for weights in models.get_model_weights(name))
        for args in VARIANTS.get(name, [{}]):
            size = args.get("image_size", smallest)
            yield f"torchvision.models:{name}", args, [3, size, size]
    for name in sorted(models.list_models(models.detection), key=len):
        size = DETECTOR_SIZES.get(name, 800)
        yield f"torchvision.models.detection:{name}", NO_DOWNLOAD, [3, size, size]
    for name in models.list_models(models.segmentation):
        for args in [{}] if name.startswith("lraspp") else [{"aux_loss": True}, {"aux_loss": False}]:
            yield f"torchvision.models.segmentation:{name}", NO_DOWNLOAD | args, [3, 520, 520]


def timm_models():
    """Of lookalikes the first is offered, so those with published weights and plain names come first."""
    published = {}
    for tagged in timm.list_pretrained():
        published.setdefault(tagged.partition(".")[0], []).append(timm.get_pretrained_cfg(tagged))
    for name in sorted(timm.list_models(), key=lambda name: (name not in published, len(name), name)):
        settings = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        yield f"timm.models:{name}", {}, list(settings.input_size)
        if any(weights.num_classes == 0 for weights in published.get(name, ())):
            yield f"timm.models:{name}", {"num_classes": 0}, list(settings.input_size)


if __name__ == "__main__":
    rows = [row(*model) for model in (*torchvision_models(), *timm_models())]
    lines = dict.fromkeys(json.dumps(found, separators=(",", ":")) for found in rows)
    TABLE.write_text("".join(f"{line}\n" for line in lines), "utf-8")
