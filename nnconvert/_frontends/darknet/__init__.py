"""Darknet's layers, as AlexeyAB's fork computes them. What its two main forks compute differently is refused."""

from collections.abc import Callable, Sequence

from nnconvert._frontends.darknet import heads, layers
from nnconvert._frontends.facts import LayerRole
from nnconvert._frontends.settings import Settings
from nnconvert._frontends.walk import Walk
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module, join
from nnconvert._wording import listing

_RULES: dict[str, Callable[[Settings, Sequence[Value]], Value]] = layers.RULES | heads.RULES
CLASS_NAMES = tuple(_RULES)
LAYER_ROLES: dict[str, LayerRole] = {"batchnorm": "norm"}
# Options that the reader has followed already, or that bear only on training or on Darknet's own NMS.
# fmt: off
_WITHOUT_EFFECT = frozenset({
    "layers", "from", "filters", "output", "batch_normalize", "cbn", "share_index", "dontload", "dontloadscales",
    "learning_rate", "stopbackward", "onlyforward", "dont_update", "burnin_update", "train_only_bn", "clip", "smooth",
    "dontsave", "grad_centr", "assisted_excitation", "stream", "wait_stream", "noloss", "type", "ratio",
    "probability", "dropblock", "dropblock_size_rel", "dropblock_size_abs",
    "flip", "angle", "saturation", "exposure", "shift",
    "jitter", "resize", "random", "max", "max_delta", "ignore_thresh", "truth_thresh", "iou_thresh", "iou_thresh_kind",
    "iou_loss", "iou_normalizer", "cls_normalizer", "obj_normalizer", "delta_normalizer", "uc_normalizer",
    "objectness_smooth", "label_smooth_eps", "counters_per_class", "focal_loss", "show_details", "nms_kind",
    "beta_nms", "beta1", "nms_threshold", "embedding_layer", "track_history_size", "sim_thresh", "dets_for_track",
    "dets_for_show", "track_ciou_norm", "bias_match", "rescore", "absolute", "thresh", "object_scale",
    "noobject_scale", "class_scale", "coord_scale", "mask_scale",
})
# Options that we compute only at their default of 0.
_OFF = (
    "antialiasing", "binary", "xnor", "bin_output", "flipped", "coordconv", "sway", "rotate", "stretch", "stretch_sway",
    "maxpool_depth", "maxpool_zero_nonmax", "reverse", "flatten", "extra", "spatial", "classfix", "background", "log",
    "sqrt",
)
# fmt: on


def check_supported(module: Module, name: str) -> None:
    for path, layer in module.named_modules():
        if layer.steps is None and layer.type not in _RULES:
            raise NeedsCodeError(
                join(name, path), layer, "is a Darknet layer whose forward pass nnconvert does not know"
            )


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    if module.steps is not None:
        _check_heads_are_last(walk, module)
        return walk.run_steps(module, data)
    layer = Settings(walk, module)
    for name in _OFF:
        layer.only(name, 0)
    result = _RULES[module.type](layer, walk.values(data))
    if unknown := sorted(module.attributes.keys() - layer.was_read - _WITHOUT_EFFECT):
        raise walk.b.unsupported(f"it sets {listing(unknown)}, which nnconvert does not know")
    return result


def _check_heads_are_last(walk: Walk, net: Module) -> None:
    """A head gives decoded boxes here, which are not what Darknet hands to a layer that reads it."""
    for step in net.steps or ():
        for source in step.inputs if step.child else ():
            if source >= 0 and net.children[str(source)].type in heads.RULES:
                raise walk.b.unsupported(f"its layer {step.child} reads the output of the head {source}")
