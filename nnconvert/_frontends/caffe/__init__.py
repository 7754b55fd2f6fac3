"""Caffe's layers, as they compute in the TEST phase: BVLC's, and those of its SSD fork."""

from dataclasses import replace

from nnconvert._frontends.caffe import detections, pointwise, priors, shaping, weighted, windows
from nnconvert._frontends.caffe.settings import CaffeSettings, Rule, TableRule
from nnconvert._frontends.caffe.weights import LAYER_ROLES, stored_layouts, torch_forms
from nnconvert._frontends.walk import Walk
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.module import Module, join
from nnconvert._wording import listing, plural

__all__ = ["CLASS_NAMES", "LAYER_ROLES", "check_supported", "lower_module", "stored_layouts", "torch_forms"]

_RULES: dict[str, Rule] = pointwise.RULES | shaping.RULES | weighted.RULES | windows.RULES
# Each with the fewest and the most bottoms that it takes.
_TABLE_RULES: dict[str, tuple[TableRule, int, int | None]] = {
    "Convolution": (windows.convolution, 1, None),
    "Deconvolution": (windows.convolution, 1, None),
    "Scale": (weighted.scale, 1, 2),
    "Bias": (weighted.bias, 1, 2),
    "Eltwise": (pointwise.eltwise, 2, None),
    "Concat": (shaping.concat, 1, None),
    "Crop": (shaping.crop, 2, 2),
    "PriorBox": (priors.prior_box, 2, 2),
    "DetectionOutput": (detections.detection_output, 3, 3),
}
CLASS_NAMES = (*_RULES, *_TABLE_RULES)
# Where these change nothing, their top is their bottom's memory, and not a copy.
_SHARING = ("Reshape", "Flatten", "Split", "Concat", "Slice", "Permute")


def check_supported(module: Module, name: str) -> None:
    """Only the layers that the outputs need count."""
    steps = [step.child for step in module.steps or () if step.child is not None]
    layers = {join(name, step): module.children[step] for step in steps} if module.children else {name: module}
    for path, layer in layers.items():
        if layer.type == "Python":
            code = ".".join(str(layer.attributes.get(part, "?")) for part in ("module", "layer"))
            raise NeedsCodeError(path, layer, f"runs {code}, Python code that the file does not hold")
        if layer.class_name not in CLASS_NAMES:
            raise NeedsCodeError(path, layer, "is a Caffe layer whose forward pass nnconvert does not know")


def lower_module(walk: Walk, module: Module, data: Data) -> Data:
    layer = CaffeSettings(walk, module)
    if problem := layer.get("problem"):
        raise walk.b.unsupported(problem)
    if module.children:
        walk.b.notes += layer.get("notes", [])
        return walk.run_steps(module, data)
    bottoms = walk.values(data)
    result = _apply(layer, bottoms)
    if layer.unused_blobs:
        raise walk.b.unsupported(f"its options have no use for its {listing(list(layer.unused_blobs))}")
    if (tops := layer.count("tops")) != (1 if isinstance(result, Value) else len(result)):
        raise walk.b.unsupported(f"it has {plural(tops, 'top')}, which nnconvert does not know for this layer")
    if not isinstance(result, Value):
        return result
    if layer.flag("in_place") and module.type not in _SHARING:
        return walk.memory.overwrite(bottoms[0], result)
    return replace(result) if result in bottoms and module.type not in _SHARING else result


def _apply(layer: CaffeSettings, bottoms: tuple[Value, ...]) -> Data:
    kind = layer.module.type
    rule, fewest, most = _TABLE_RULES.get(kind, (lambda layer, xs: _RULES[kind](layer, xs[0]), 1, 1))
    if not fewest <= len(bottoms) <= (most or len(bottoms)):
        raise layer.b.unsupported(f"it has {plural(len(bottoms), 'bottom')}, which nnconvert does not know for it")
    result = rule(layer, bottoms)
    return result[0] if isinstance(result, tuple) and len(result) == 1 else result
