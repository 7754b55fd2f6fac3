"""Puts a file's weights into the user's model, and says in what the two differ."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm

from nnconvert._errors import UsageError
from nnconvert._model.cast import dequantized
from nnconvert._model.module import RUNNING_STATISTICS, Module, join
from nnconvert._model.names import without_wrappers
from nnconvert._model.old_names import current_names
from nnconvert._model.placement import COUNTER, is_spare, place_tensors
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.tensors import to_torch
from nnconvert._wording import args_flag, listing, plural, quoted, shape_text

_CLASS_COUNT = re.compile(r"classes|n_?class|num_class|labels|^nc$|^(n_|num_)?out")
_NO_EFFECT = ("inplace", "training")


def load_weights(
    model: nn.Module, tensors: Mapping[str, Tensor], advice: str = "Check --model and --args."
) -> list[str]:
    """Every place must find its tensor, and every learnt layer of the file its place. Returns notes."""
    state = model.state_dict(keep_vars=True)  # it also carries the version marks that loading hooks ask for
    places = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if any(type(part).__module__ == "torchvision.ops.feature_pyramid_network" for _, part in model.named_modules()):
        tensors = {new: tensors[old] for old, new in current_names(tensors).items()}
    placement = place_tensors(tensors, {name: tuple(place.shape) for name, place in _sized(places).items()}, places)
    found = {new: tensors[old] for old, new in placement.names.items() if new in places}
    unused = {new: tensors[old] for old, new in placement.names.items() if new not in places}
    learnt = [name for name in unused if not is_spare_in(model, name, unused)]
    if any(_problems(found, places, learnt)):
        problems = _problems(found, places, learnt or [name for name in unused if not name.endswith(COUNTER)])
        cure = _cure(model, found, places) if "--args" in advice else []
        raise UsageError("\n".join(["the weights do not fit the model:", *problems, *cure, advice]))
    if placement.rivals:
        parts = [prefix.rstrip(".") for prefix in (placement.prefix, *placement.rivals)]
        raise UsageError(
            f"several parts of the file fit the model: {listing(parts)}. Add --module {quoted(parts[0])}, say."
        )
    with guarded("loading the weights"):
        values = {name: to_torch(dequantized(tensor)) for name, tensor in found.items()}
        filled = _by_place(values, places, advice)
        state.update({name: filled[id(place)] for name, place in places.items() if id(place) in filled})
        model.load_state_dict(state)
    changed = [f"took {old} for {new}" for old, new in placement.names.items() if old != new and new in places]
    notes = [f"ignored a wrapper's prefix: {changed[0]}, and so on"] if changed else []
    left = [name for name in tensors if placement.names.get(name) not in places and not name.endswith(COUNTER)]
    if left:
        notes.append(f"left {plural(len(left), 'tensor')} that the model has no place for: {listing(left, 3)}")
    if others := [name for name in state if name not in places]:
        notes.append(f"only tensors are loaded, so {listing(others, 3)} keeps what the class gave it")
    return notes


def load_unlisted(model: nn.Module, stored: Module) -> None:
    """A whole model also holds tensors that no state dict lists: non-persistent buffers, and plain attributes."""
    for _, given, module in _pairs(model, stored):
        for name, own in (vars(given) | given._buffers).items():
            saved = module.attributes.get(name)
            if (
                isinstance(own, torch.Tensor)
                and isinstance(saved, Tensor)
                and saved.shape == own.shape
                and saved.storage
            ):
                setattr(given, name, to_torch(dequantized(saved)).to(own.dtype))


def differences(model: nn.Module, stored: Module) -> list[str]:
    """Where a file that holds a whole model describes another one than `model`, although the weights fit."""
    notes: dict[str, str] = {}
    for name, given, module in _pairs(model, stored):
        if difference := _difference(given, module):
            notes.setdefault(module.class_name, f"{name or 'the top module'}: {difference}")
    return list(notes.values())


def _pairs(model: nn.Module, stored: Module) -> list[tuple[str, nn.Module, Module]]:
    """The pickled modules that `model` has too. What a wrapper holds takes the wrapper's place."""
    given = {without_wrappers(name and f"{name}."): part for name, part in model.named_modules()}
    saved = {without_wrappers(name and f"{name}."): part for name, part in stored.named_modules()}
    return [
        (name[:-1], given[name], part) for name, part in saved.items() if name in given and part.framework == "pytorch"
    ]


def is_spare_in(model: nn.Module, name: str, unused: Mapping[str, Tensor]) -> bool:
    """Whether the model computes the same without `name`, one of the stored tensors that it has no place for."""
    # transformers' classes list the tensors that their older releases saved, such as GPT-2's masks.
    if any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()):
        return True
    path, _, leaf = name.rpartition(".")
    owner: nn.Module | None = model
    for step in filter(None, path.split(".")):
        owner = owner._modules.get(step) if owner is not None else None
    if owner is not None and owner._buffers.get(leaf) is not None:  # the class now makes it itself
        return True
    if isinstance(owner, _InstanceNorm) and leaf in RUNNING_STATISTICS:  # until 0.4 they were saved and never read
        return join(path, COUNTER) not in unused
    return is_spare(name, unused[name])


def _sized(places: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: place for name, place in places.items() if not nn.parameter.is_lazy(place)}


def _cure(model: nn.Module, found: Mapping[str, Tensor], places: Mapping[str, torch.Tensor]) -> list[str]:
    """Advice for a last layer of another width."""
    wrong = {
        name: place for name, place in _sized(places).items() if name in found and found[name].shape != place.shape
    }
    widths = {found[name].shape[:1] for name in wrong}
    if len(widths) != 1 or any(found[name].shape[1:] != place.shape[1:] for name, place in wrong.items()):
        return []
    arguments = [name for name in inspect.signature(type(model).__init__).parameters if _CLASS_COUNT.search(name)]
    if not arguments or not (width := widths.pop()):
        return []
    return [f"The file's width suggests {args_flag({arguments[0]: width[0]})}."]


def _problems(found: Mapping[str, Tensor], places: Mapping[str, torch.Tensor], unused: list[str]) -> Iterator[str]:
    filled = {id(places[name]) for name in found}  # safetensors holds one name of tied ones
    if missing := [name for name, place in places.items() if id(place) not in filled and not name.endswith(COUNTER)]:
        yield f"the file lacks {plural(len(missing), 'tensor')}: {listing(missing, 3)}"
    if unused:
        yield f"the model lacks {plural(len(unused), 'tensor')}: {listing(unused, 3)}"
    if empty := [name for name, tensor in found.items() if tensor.storage is None]:
        yield f"the file has no values for {listing(empty, 3)}"
    sized = {name: tuple(place.shape) for name, place in _sized(places).items()}
    reshaped = [name for name, tensor in found.items() if sized.get(name, tensor.shape) != tensor.shape]
    for name in reshaped[:3]:
        yield f"{name} is {shape_text(found[name].shape)} in the file, {shape_text(sized[name])} in the model"
    if len(reshaped) > 3:
        yield f"and {len(reshaped) - 3:,} more differ in shape"


def _by_place(
    values: Mapping[str, torch.Tensor], places: Mapping[str, torch.Tensor], advice: str
) -> dict[int, torch.Tensor]:
    first: dict[int, str] = {}
    for name, value in values.items():
        owner = first.setdefault(id(places[name]), name)
        if owner != name and not torch.equal(values[owner], value):
            raise UsageError(f"the model ties {name} to {owner}, but in the file they differ. {advice}")
    return {place: values[name] for place, name in first.items()}


def _difference(given: nn.Module, stored: Module) -> str | None:
    kind = next((kind for kind in type(given).__mro__ if kind.__name__ == stored.type), None)
    if kind is None:
        return f"the file has a {stored.type} here, and your model a {type(given).__name__}"
    for table in ("_forward_hooks", "_forward_pre_hooks"):
        if stored.attributes.get(table) and not getattr(given, table):
            return "the file has a hook here, and your model none"
    is_stock = stored.class_name.startswith("torch.nn.modules.")
    if not is_stock and stored.source is not None and not has_source(kind, stored.source):
        return f"your class {stored.type} differs from its source stored in the file (see inspect --source --against)"
    for option in getattr(given, "__constants__", ()) if is_stock else vars(given):
        saved, used = stored.attributes.get(option), getattr(given, option, None)
        if option not in _NO_EFFECT and _is_setting(saved) and _values(saved) != _values(used):
            return f"the file has {option}={saved}, and your model {option}={used}"
    return None


def _is_setting(value: object) -> bool:
    return all(isinstance(item, int | float | str) for item in (value if type(value) is tuple else [value]))


def _values(option: object) -> set[str]:
    """Makes 3, 3.0 and (3, 3) equal."""
    items = option if isinstance(option, tuple | list) else [option]
    return {str(float(item) if isinstance(item, int) else item) for item in items}


def has_source(given: Any, source: str) -> bool:
    """Comments and layout do not count. A class whose source cannot be had passes."""
    try:
        texts = [textwrap.dedent(text) for text in (inspect.getsource(given), source)]
    except (OSError, TypeError, SyntaxError):
        return True
    try:
        return len({ast.dump(ast.parse(text)) for text in texts}) == 1
    except (SyntaxError, ValueError, RecursionError):  # Python 2, say
        return texts[0].split() == texts[1].split()
