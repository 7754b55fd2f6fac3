"""The weights of an .h5 file: one group a layer, whose attribute `weight_names` gives their order."""

import re
from itertools import count, takewhile
from typing import NamedTuple

from nnconvert import _limits
from nnconvert._errors import damaged
from nnconvert._formats.keras.config import MODELS
from nnconvert._formats.keras.hdf5 import Group
from nnconvert._formats.keras.variables import Variable, hold, hold_by_path, variables
from nnconvert._model.module import Module
from nnconvert._model.tensor import Tensor
from nnconvert._wording import plural

_TOP_LEVEL = "top_level_model_weights"
# Keras 1's names, after the layer's own.
_FIRST_NAMES = {"W": "kernel", "b": "bias", "running_mean": "moving_mean", "running_std": "moving_variance"}


class Stored(NamedTuple):
    path: list[str]
    tensor: Tensor


def has_named_layers(group: Group) -> bool:
    return "layer_names" in group.attributes or "layer_names0" in group.attributes


def stored_layers(top: Group) -> dict[str, list[Stored]]:
    """The layers that have weights, in the model's order. The model's own come under ''."""
    layers = {}
    for name in dict.fromkeys([*_names(top, "layer_names"), *top.groups.keys() & {_TOP_LEVEL}]):
        group = top
        for step in name.split("/"):  # as in DenseNet's conv1/conv
            if step not in group.groups:
                raise damaged(f"it lists a layer {name!r} that it does not hold")
            group = group.groups[step]
        if paths := _names(group, "weight_names"):
            layers["" if name == _TOP_LEVEL else name] = [_stored(group, path) for path in paths]
    return layers


def _names(group: Group, attribute: str) -> list[str]:
    """A long list is stored in numbered pieces."""
    pieces = takewhile(group.attributes.__contains__, (f"{attribute}{number}" for number in count()))
    return [name for key in (attribute, *pieces) for name in group.attributes.get(key, ())]


def _stored(group: Group, path: str) -> Stored:
    *steps, leaf = filter(None, path.split("/"))
    for step in steps:
        group = group.groups.get(step, Group())
    if leaf not in group.tensors:
        raise damaged(f"it lists a weight {path!r} that it does not hold")
    return Stored([*steps, re.sub(r":\d+$", "", leaf)], group.tensors[leaf])


def without_config(layers: dict[str, list[Stored]]) -> Module:
    top = Module("", "keras")
    for name, weights in layers.items():
        _hold_as_named(top.children.setdefault(name, Module("", "keras")) if name else top, name, weights)
    return top


def fill(model: Module, layers: dict[str, list[Stored]]) -> None:
    """Weights from another run of the program have other names, and go by order, as Keras loads them."""
    _hold_as_named(model, "", layers.get("", []))
    layers = {name: weights for name, weights in layers.items() if name}
    wanting = [name for name, child in model.children.items() if variables(child)]
    if not layers.keys() <= model.children.keys() and len(wanting) == len(layers):
        layers = dict(zip(wanting, layers.values(), strict=True))
    for name in dict.fromkeys([*wanting, *layers]):
        if name in model.children:
            _fill_layer(model.children[name], name, layers.get(name, []))
        else:
            _hold_as_named(model.children.setdefault(name, Module("", "keras")), name, layers[name])
            model.attributes["problem"] = f"has no layer for the weights of {name}"


def _fill_layer(module: Module, name: str, weights: list[Stored]) -> None:
    """A nested model's weights share one list, the trainable ones first."""
    if shares := module.type in MODELS and _shares_by_name(module, weights):
        for step, child in module.children.items():
            _fill_layer(child, step, shares.get(step, []))
        return
    wanted = sorted(variables(module), key=lambda variable: not variable.is_trained)
    if len(wanted) == len(weights) and (not module.children or all(map(_may_be, wanted, weights))):
        for variable, stored in zip(wanted, weights, strict=True):
            hold(variable.module, variable.role, stored.tensor)
        return
    _hold_as_named(module, name, weights)
    module.attributes["problem"] = f"has {plural(len(weights), 'stored weight')}, which do not fit its config"


def _shares_by_name(model: Module, weights: list[Stored]) -> dict[str, list[Stored]] | None:
    """Each child's weights, if every weight's path names a layer in exactly one child."""
    owners: dict[str, set[str]] = {}
    for step, child in model.children.items():
        for name in (step, *(part.attributes.get("name") for _, part in child.named_modules() if child.type in MODELS)):
            owners.setdefault(str(name), set()).add(step)
    shares: dict[str, list[Stored]] = {}
    for stored in weights:
        steps = stored.path[:-1]
        _limits.TREE_DEPTH.check(len(steps))
        names = [*steps, *("/".join(steps[start:]) for start in range(len(steps)))]
        found = {step for name in names if len(owners.get(name, ())) == 1 for step in owners[name]}
        if len(found) != 1:
            return None
        shares.setdefault(found.pop(), []).append(stored)
    return shares


def _may_be(variable: Variable, stored: Stored) -> bool:
    """Keras 3 calls a depthwise kernel just `kernel`, and TensorFlow numbers a name that is taken."""
    return variable.role.endswith(re.sub(r"_\d+$", "", stored.path[-1]))


def _hold_as_named(module: Module, name: str, weights: list[Stored]) -> None:
    """Under each weight's path, less the part that only repeats the layer's name."""
    own = re.compile(rf"(.*?/)??{re.escape(name)}(_\d+)?/|{re.escape(name)}_")
    for stored in weights:
        path = "/".join(stored.path)
        if name and (repeated := own.match(path)):
            path = path[repeated.end() :] or path
        *steps, role = path.split("/")
        hold_by_path(module, [*steps, _FIRST_NAMES.get(role, role)], stored.tensor)
