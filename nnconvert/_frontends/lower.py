"""From a stored module tree to a graph of ONNX operators. It reads no weights, and imports neither numpy nor onnx."""

from collections.abc import Collection, Iterable, Sequence
from importlib import import_module
from typing import Protocol, cast

from nnconvert import _limits
from nnconvert._errors import UnsupportedError, blaming
from nnconvert._frontends.walk import Walk
from nnconvert._layers.assemble import assemble
from nnconvert._layers.builder import Builder
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._layers.value import Data, Value
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Graph
from nnconvert._model.module import DeclaredInput, Module
from nnconvert._model.tensor import Shape
from nnconvert._wording import listing, plural

_FRAMEWORKS = ("pytorch", "torch7", "bigdl", "keras", "caffe", "darknet")
_WITHOUT_LAYERS = {
    None: "is stored as weights only, with no layers",
    "torchscript": "is a TorchScript or torch.export program, whose forward pass is code",
    "onnx": "is an ONNX graph already",
}


class Frontend(Protocol):
    """See walk.py."""

    CLASS_NAMES: Iterable[str]

    def check_supported(self, module: Module, name: str) -> None: ...

    def lower_module(self, walk: Walk, module: Module, data: Data) -> Data: ...


def lower(
    checkpoint: Checkpoint,
    input_shapes: Sequence[Shape],
    *,
    opset: int = 20,
    fixed: Collection[tuple[int, int]] = (),
) -> Graph:
    """Raises NeedsCodeError before it looks at the shapes, and ShapeError where they do not fit.

    `fixed` are axes that are to take no other size, each an input and one of its axes.
    """
    root = checkpoint.module
    with blaming(checkpoint.path):
        check_supported(root)
        b = Builder(root, opset)
        walk = Walk(b, _frontend(root.framework).lower_module)
        inputs = _add_inputs(b, root.inputs, input_shapes)
        b.name_outputs(root.output_names)
        outputs = walk.values(walk.run("", root, inputs[0] if len(inputs) == 1 else inputs))
        if not outputs:
            raise b.unsupported("it gives no output")
        if fixed:
            b.pin(*(inputs[index].shape[axis] for index, axis in fixed))
        return assemble(b, outputs, walk.runs, walk.containers)


def _add_inputs(b: Builder, declared: Sequence[DeclaredInput], shapes: Sequence[Shape]) -> tuple[Value, ...]:
    if not declared:
        return tuple(b.add_input(tuple(shape)) for shape in shapes)
    if len(shapes) != len(declared):
        names = listing([each.name for each in declared])
        raise b.misfit(None, f"takes {plural(len(declared), 'input')} ({names}), but gets {len(shapes)}")
    return tuple(b.add_input(tuple(shape), each.name, each.dtype) for each, shape in zip(declared, shapes, strict=True))


def check_supported(module: Module, name: str = "") -> None:
    """Raises NeedsCodeError unless the file determines this module's whole forward pass. It needs no input shape."""
    if module.framework in _WITHOUT_LAYERS:
        raise NeedsCodeError(name, module, _WITHOUT_LAYERS[module.framework])
    for count, _ in enumerate(module.named_modules()):  # which also bounds the depth, so that frontends may recurse
        _limits.GRAPH_NODES.check(count)
    _frontend(module.framework).check_supported(module, name)


def exportable_parts(module: Module) -> list[str]:
    """The names of the largest sub-modules that pass `check_supported`; just '' if the whole does."""
    parts: list[str] = []
    for name, part in module.named_modules():
        if parts and (not parts[-1] or name.startswith(f"{parts[-1]}.")):
            continue
        try:
            check_supported(part, name)
        except UnsupportedError:
            continue
        parts.append(name)
    return parts


def supported_layers() -> dict[str, list[str]]:
    return {framework: sorted(_frontend(framework).CLASS_NAMES) for framework in _FRAMEWORKS}


def find_frontend(module: Module) -> Frontend | None:
    return None if module.framework in _WITHOUT_LAYERS else _frontend(module.framework)


def _frontend(framework: str | None) -> Frontend:
    return cast(Frontend, import_module(f"nnconvert._frontends.{framework}"))
