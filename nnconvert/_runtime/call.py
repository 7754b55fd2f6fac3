"""A torch model as ONNX sees one: tensors in, named tensors out."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.backends import mha

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.arrays import Array
from nnconvert._runtime.foreign_code import guarded
from nnconvert._wording import listing, shape_text, suggestion

# How the tensors are handed over: one an argument, by their names, or all in one argument.
Packing = Literal["positional", "keywords", "tuple", "dict"]
_LARGEST_COPIED_BYTES = 1 << 16


@dataclass(frozen=True)
class Call:
    module: nn.Module
    method: str = "forward"
    packing: Packing = "positional"
    keys: tuple[str, ...] = ()  # of the inputs, where the packing names them
    taken: tuple[str, ...] = ()  # the outputs or layers to give; by default all outputs
    pair: int | None = None  # this input and the next are one positional argument, as an LSTM's (h, c) is

    def __call__(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self.taken:
            return named_tensors(self.result(*inputs))
        layers: dict[str, Any] = {}

        def keep(name: str, output: Any) -> None:
            layers[name] = [tensor.clone() for tensor in flatten(output)]  # the next layer may work in place

        with watching(self.module, {name.partition("#")[0] for name in self.taken}, keep):
            outputs = named_tensors(self.result(*inputs))
        return {name: x for taken in self.taken for name, x in self._take(taken, outputs, layers).items()}

    def result(self, *inputs: torch.Tensor) -> Any:
        """What the method returns, as it is."""
        function = self.module if self.method == "forward" else getattr(self.module, self.method)
        if (at := self.pair) is not None:
            return function(*inputs[:at], inputs[at : at + 2], *inputs[at + 2 :])
        if self.packing in ("positional", "tuple"):
            return function(*inputs) if self.packing == "positional" else function(inputs)
        named = dict(zip(self.keys, inputs, strict=True))
        return function(**named) if self.packing == "keywords" else function(named)

    def run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        doing = f"running the model in float32 on {' and '.join(shape_text(x.shape) for x in inputs)}"
        with guarded(doing), torch.no_grad():
            return {name: to_array(tensor) for name, tensor in self(*map(to_input, inputs)).items()}

    def fresh(self) -> "Call":
        """The same call of a copy, so that whatever a run leaves behind reaches no other run."""
        with guarded("copying the model"):
            return replace(self, module=_copied(self.module))

    def parameters(self) -> dict[str, bool]:
        """The names of the method's arguments, and whether each is required."""
        function = getattr(self.module, self.method, None)
        if not callable(function):
            methods = [name for name in vars(type(self.module)) if not name.startswith("_")]
            raise UsageError(f"the model has no method {self.method}.{suggestion(self.method, methods)}")
        if isinstance(function, torch.ScriptMethod):
            return {argument.name: not argument.has_default_value() for argument in function.schema.arguments[1:]}
        given = inspect.signature(function).parameters.values()
        return {p.name: p.default is p.empty for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def _take(self, taken: str, outputs: dict[str, torch.Tensor], layers: dict[str, Any]) -> dict[str, torch.Tensor]:
        by_position = {f"{prefix}{n}": name for n, name in enumerate(outputs) for prefix in ("", "output")}
        if taken in outputs:
            return {taken: outputs[taken]}
        if layers.get(taken):
            return named_tensors({taken: layers[taken]})
        if taken in by_position:
            return {by_position[taken]: outputs[by_position[taken]]}
        hint = suggestion(taken, [*outputs, *dict(self.module.named_modules())])
        raise UsageError(
            f"--take-output {taken} is no output, and no layer that runs.{hint} The outputs: {listing(list(outputs))}."
        )


@contextmanager
def watching(model: nn.Module, modules: Collection[str], seen: Callable[[str, Any], Any]) -> Iterator[None]:
    """Passes each output of `modules` through `seen`. A module's second run is named `name#2`."""
    runs: Counter[str] = Counter()

    def hook(name: str) -> Callable[..., Any]:
        def after(module: nn.Module, inputs: Any, output: Any) -> Any:
            runs[name] += 1
            return seen(name if runs[name] == 1 else f"{name}#{runs[name]}", output)

        return after

    with ExitStack() as hooks:
        hooks.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)  # it passes nested tensors between the layers, which no export does
        for name, module in model.named_modules():
            if name in modules and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(hook(name)))
        yield


def flatten(value: Any) -> list[torch.Tensor]:
    """The tensors in nested results, depth first."""
    return [tensor for _, tensor in _tensors(value)]


def other_types(value: Any) -> list[str]:
    """The names of the types in nested results that are no tensors, and so no outputs."""
    others = (leaf for _, leaf in _leaves(value, ()) if not isinstance(leaf, torch.Tensor | None))
    return list(dict.fromkeys(type(leaf).__name__ for leaf in others))


def named_tensors(value: Any) -> dict[str, torch.Tensor]:
    """As `flatten`, each under its keys, or as output0.. where it has none."""
    named: dict[str, torch.Tensor] = {}
    for position, (path, tensor) in enumerate(_tensors(value)):
        name = "_".join(map(str, path))
        has_key = any(isinstance(step, str) for step in path) and name not in named
        named[name if has_key else f"output{position}"] = tensor
    return named


def to_input(array: Array) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.float() if tensor.dtype == torch.float16 else tensor  # a float16 export is held against float32


def to_array(tensor: torch.Tensor) -> Array:
    return as_array(tensor).copy()  # the next layer may work in place


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        raise UnsupportedError("the model's code casts to bfloat16, and an export is made in float32. Drop that cast.")
    return tensor.detach().numpy()


def _tensors(value: Any) -> Iterator[tuple[tuple[str | int, ...], torch.Tensor]]:
    return ((path, leaf) for path, leaf in _leaves(value, ()) if isinstance(leaf, torch.Tensor))


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(item, (*path, position) if len(value) > 1 else path)
    else:
        yield path, value


def _copied(model: nn.Module) -> nn.Module:
    """Large parameters are shared, to spare the memory. So are attributes that refuse to be copied."""
    shared: dict[int, Any] = {id(p): p for p in model.parameters() if p.nbytes > _LARGEST_COPIED_BYTES}
    try:
        return copy.deepcopy(model, dict(shared))
    except Exception:  # the user's objects may raise anything
        modules = {id(module): module for _, module in model.named_modules()}
        for value in (value for module in modules.values() for value in vars(module).values()):
            try:
                copy.deepcopy(value, shared | modules)
            except Exception:
                shared[id(value)] = value
        return copy.deepcopy(model, shared)
