"""The weights of a .keras or .weights.h5 file: a group is named for its layer's class, a tensor for its position."""

import re
from collections import Counter

from nnconvert._formats.keras.hdf5 import Group
from nnconvert._formats.keras.variables import hold, hold_by_path, own_roles, roles_of_class, variables
from nnconvert._model.module import Module, join
from nnconvert._model.names import naturally_sorted
from nnconvert._model.tensor import Tensor
from nnconvert._wording import plural

_FIRST_LAYOUT = "_layer_checkpoint_dependencies"  # Keras 2.13's name for `layers`
_TRAINING_STATE = re.compile(r"_?(optimizer|metrics|compiled?_(metrics|loss)|loss_tracker)")
# The attribute that holds each part of an attention layer. Keras 2 puts a _ before it.
_PARTS = {"attention_output": "output_dense", **{part: f"{part}_dense" for part in ("query", "key", "value", "gate")}}
_CLASSES = """Dense EinsumDense Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose DepthwiseConv1D
    DepthwiseConv2D SeparableConv1D SeparableConv2D LSTM GRU SimpleRNN LSTMCell GRUCell SimpleRNNCell ConvLSTM2D
    BatchNormalization LayerNormalization GroupNormalization RMSNormalization Normalization Embedding PReLU"""


def has_positions(top: Group) -> bool:
    return "vars" in top.groups or "layers" in top.groups


def with_sound_paths(top: Group) -> Group:
    """On Windows, Keras 2.15 wrote a whole path with backslashes as one name."""
    for name in [name for name in top.groups if "\\" in name]:
        group, place = top.groups.pop(name), top
        for step in name.split("\\"):
            place = place.groups.setdefault(step, Group())
        place.groups |= group.groups
    return top


def without_config(group: Group, class_name: str = "") -> Module:
    """The layers under their own names where those are stored, and their variables where the class tells them."""
    module = Module(class_name, "keras")
    cell = group.groups.pop("cell", None) if roles_of_class(class_name, {}) else None
    _hold_unknown(module, _own_tensors(cell or group), roles_of_class(class_name, {}))
    _hold_rest(module, group)
    return module


def fill(module: Module, group: Group, path: str = "", seen: dict[object, str] | None = None) -> None:
    """`seen` has the path of each layer so far, by its name and class: a shared layer is stored where first met."""
    seen = {} if seen is None else seen
    holder = group.groups.get("cell", group) if "cell" not in module.children else group
    tensors, roles = _own_tensors(holder), own_roles(module)
    if len(tensors) == len(roles):
        for role, tensor in zip(roles, tensors, strict=True):
            hold(module, role, tensor)
    else:
        _hold_unknown(module, tensors, roles)
        module.attributes["problem"] = f"has {plural(len(tensors), 'stored weight')}, which do not fit its config"
    for step, inner in _child_groups(module, group).items():
        child, place = module.children[step], join(path, step)
        first = seen.setdefault((str(child.attributes.get("name", place)), child.class_name), place)
        if inner is None and first != place and variables(child):
            child.attributes["stored_at"] = first
        else:
            fill(child, inner or Group(), place, seen)
    if _hold_rest(module, group):
        module.attributes.setdefault("problem", "has stored weights that its config has no place for")


def _own_tensors(group: Group) -> list[Tensor]:
    """Takes them out of the group."""
    tensors = group.groups.pop("vars", Group()).tensors
    return [tensors[name] for name in naturally_sorted(tensors)]


def _child_groups(module: Module, group: Group) -> dict[str, Group | None]:
    """Takes each child's group out of `group`."""
    if "inbound_nodes" not in module.attributes:
        names = {step: _PARTS.get(step, step) for step in module.children}
        return {step: group.groups.pop(n, None) or group.groups.pop(f"_{n}", None) for step, n in names.items()}
    is_first_layout = _FIRST_LAYOUT in group.groups
    stored = group.groups.get(_FIRST_LAYOUT if is_first_layout else "layers", Group()).groups
    counts: Counter[str] = Counter()
    found = {}
    for step, child in module.children.items():
        if child.attributes["kind"] != "operator":
            kind = _snake_case(child.type)
            found[step] = stored.pop(f"{kind}_{counts[kind]}" if counts[kind] else kind, None)
            has_weights = variables(child) or any((found[step] or Group()).all_tensors())
            counts[kind] += 2 if is_first_layout and has_weights else 1  # it met those twice
    return found


def _hold_rest(module: Module, group: Group) -> bool:
    """Adds the groups that are left as children. Returns whether they held any weights."""
    rest = {name: inner for name, inner in group.groups.items() if not _TRAINING_STATE.fullmatch(name)}
    for container in ("layers", _FIRST_LAYOUT):
        if container in rest and "vars" not in rest[container].groups:
            rest = rest.pop(container).groups | rest
    rest = {name: rest[name] for name in naturally_sorted(rest) if any(rest[name].all_tensors())}
    for name, inner in rest.items():
        own = str(inner.groups.get("vars", Group()).attributes.get("name", ""))
        class_name = _class_of(name, inner)
        step = own if own and (class_name or name.startswith(("functional", "sequential"))) else name
        while step in module.children:
            step += "_"
        module.children[step] = without_config(inner, class_name)
    for name, tensor in group.tensors.items():
        hold_by_path(module, [name], tensor)
    return bool(rest or group.tensors)


def _class_of(name: str, group: Group) -> str:
    """The class that a group is named for. A direction of a Bidirectional shows it in the name of its cell."""
    if name.endswith("ward_layer") and "cell" in group.groups:
        name = str(group.groups["cell"].groups.get("vars", Group()).attributes.get("name", "")).removesuffix("_cell")
    kind = re.sub(r"_\d+$", "", name)
    return next((class_name for class_name in _CLASSES.split() if _snake_case(class_name) == kind), "")


def _hold_unknown(module: Module, tensors: list[Tensor], roles: list[str]) -> None:
    """By their roles if all are there, or all but a last bias. Otherwise by position."""
    is_certain = len(tensors) == len(roles) or roles[len(tensors) :] == ["bias"]
    for position, tensor in enumerate(tensors):
        hold(module, roles[position] if is_certain else str(position), tensor)


def _snake_case(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
