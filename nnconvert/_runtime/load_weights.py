"""Puts a file's weights into the user's model, strictly, and says in what the two differ."""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._model.cast import dequantized
from nnconvert._model.module import Module
from nnconvert._model.names import without_wrappers
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.tensors import to_torch
from nnconvert._wording import listing, plural, shape_text

_COUNTER = "num_batches_tracked"  # older releases lack it, and evaluation never reads it
_NO_EFFECT = ("inplace", "training")


def load_weights(
    model: nn.Module, tensors: Mapping[str, Tensor], advice: str = "Check --model and --args."
) -> list[str]:
    """Every tensor must find its place, and every place its tensor. Returns notes."""
    state = model.state_dict(keep_vars=True)  # it also carries the version marks that loading hooks ask for
    places = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    renamed = _best_names([name for name in tensors if not name.endswith(_COUNTER)], places)
    found = {new: tensors[old] for old, new in renamed.items() if new in places or not _is_obsolete(model, new)}
    if problems := list(_problems(found, places)):
        raise UsageError("\n".join(["the weights do not fit the model:", *problems, advice]))
    with guarded("loading the weights"):
        values = {name: to_torch(dequantized(tensor)) for name, tensor in found.items()}
        filled = _by_place(values, places, advice)
        state.update({name: filled[id(place)] for name, place in places.items() if id(place) in filled})
        model.load_state_dict(state)
    changed = [f"took {old} for {new}" for old, new in renamed.items() if old != new]
    notes = [f"ignored a wrapper's prefix: {changed[0]}, and so on"] if changed else []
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


def _best_names(names: list[str], places: Collection[str]) -> dict[str, str]:
    """The model's name for each stored one: as it is, or without a wrapper's steps, whichever fits most."""
    unwrapped = {without_wrappers(place): place for place in places}
    bare = {name: without_wrappers(name) for name in names}
    choices = [{name: name for name in names}]
    while True:
        choices.append({name: unwrapped.get(short, short) for name, short in bare.items()})
        if len({short.partition(".")[0] for short in bare.values()}) != 1 or not all("." in s for s in bare.values()):
            return max(choices, key=lambda choice: len(set(choice.values()).intersection(places)))
        bare = {name: short.partition(".")[2] for name, short in bare.items()}


def _is_obsolete(model: nn.Module, name: str) -> bool:
    """transformers' classes list the tensors that their older releases saved, such as GPT-2's masks."""
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def _problems(found: Mapping[str, Tensor], places: Mapping[str, torch.Tensor]) -> Iterator[str]:
    filled = {id(places[name]) for name in found if name in places}  # safetensors holds one name of tied ones
    if missing := [name for name, place in places.items() if id(place) not in filled and not name.endswith(_COUNTER)]:
        yield f"the file lacks {plural(len(missing), 'tensor')}: {listing(missing, 3)}"
    if unused := [name for name in found if name not in places]:
        yield f"the model lacks {plural(len(unused), 'tensor')}: {listing(unused, 3)}"
    if empty := [name for name, tensor in found.items() if tensor.storage is None]:
        yield f"the file has no values for {listing(empty, 3)}"
    sized = {name: tuple(place.shape) for name, place in places.items() if not nn.parameter.is_lazy(place)}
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
    if not is_stock and stored.source is not None and not _same_code(kind, stored.source):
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


def _same_code(given: type, source: str) -> bool:
    """Comments and layout do not count. A class whose source cannot be had passes."""
    try:
        texts = [textwrap.dedent(text) for text in (inspect.getsource(given), source)]
    except (OSError, TypeError):
        return True
    try:
        return len({ast.dump(ast.parse(text)) for text in texts}) == 1
    except (SyntaxError, ValueError, RecursionError):  # Python 2, say
        return texts[0].split() == texts[1].split()
