"""`--dynamic` for an ONNX file: frees and fixes the axes of its inputs. What it frees it runs at a second size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._forward.closeness import HALF, SINGLE, beyond, worst
from nnconvert._forward.onnx_model import OnnxModel, temporary_file
from nnconvert._forward.passes.batch import TwoSizes, free_batch
from nnconvert._forward.passes.editor import Editor
from nnconvert._forward.passes.ports import Axes, predicted_outputs, with_axes
from nnconvert._forward.proof import WORDINGS, Proof
from nnconvert._frontends.onnx.inference import as_node
from nnconvert._model.arrays import Array
from nnconvert._model.dtype import FLOAT16
from nnconvert._model.graph import Port
from nnconvert._model.inputs import BATCH, Dynamic
from nnconvert._model.notes import FixedSizeNote
from nnconvert._model.random_inputs import random_inputs
from nnconvert._model.tensor import Shape
from nnconvert._runtime.session import Session
from nnconvert._wording import shape_text

Places = set[tuple[int, int]]  # each an input and one of its axes
_MOST_CHANNELS = 4  # of a picture whose channels come last


def with_dynamic(model: OnnxModel, dynamic: Dynamic, shapes: Sequence[Shape] | None) -> OnnxModel:
    """`shapes` are new example sizes, which may differ from those that the file fixes."""
    shapes = shapes or [port.shape for port in model.inputs]
    wanted = _wanted(model.inputs, dynamic)
    resized = {(n, a) for n, a in _fixed(model.inputs) if shapes[n][a] != model.inputs[n].shape[a]}
    for free, is_batch in ((_with_free_batch, True), (_with_free_sizes, False)):
        places = {(n, axis) for n, axis in (wanted | resized) & _fixed(model.inputs) if (axis == 0) == is_batch}
        try:
            model = free(model, places) if places else model
        except UnsupportedError as error:
            if dynamic != "auto" or places & resized:
                raise UnsupportedError(
                    f"{error.args[0]}\nExport it again from its source, or leave it fixed."
                ) from None
            model = replace(model, notes=[*model.notes, FixedSizeNote(error.args[0])])
    model = replace(
        model, inputs=[port._replace(shape=shape) for port, shape in zip(model.inputs, shapes, strict=True)]
    )
    return _with_only(model, wanted)


def _wanted(inputs: Sequence[Port], dynamic: Dynamic) -> Places:
    every = {(n, axis) for n, port in enumerate(inputs) for axis in range(len(port.axes))}
    if isinstance(dynamic, tuple):
        if missing := set(dynamic) - {axis for _, axis in every}:
            raise UsageError(f"--dynamic names axis {min(missing)}, which no input has.")
        return {(n, axis) for n, axis in every if axis in dynamic}
    if dynamic == "none":
        return set()
    ranked = [port for port in inputs if len(port.axes) > 1] or [port for port in inputs if port.axes]
    batch = {(n, axis) for n, axis in every if BATCH in str(inputs[n].axes[axis]).lower()}
    batch = batch or {(n, 0) for n, port in enumerate(inputs) if port.axes and port.axes[0] == ranked[0].axes[0]}
    if dynamic == "batch":
        return batch
    return batch | (every - _fixed(inputs)) | {(n, axis) for n, port in enumerate(inputs) for axis in _roles(port)}


def _fixed(inputs: Sequence[Port]) -> Places:
    return {(n, axis) for n, port in enumerate(inputs) for axis, size in enumerate(port.axes) if isinstance(size, int)}


def _roles(port: Port) -> dict[int, str]:
    """Names for the axes that are most likely spatial, or a length."""
    if len(port.shape) == 4:
        is_channels_last = port.shape[3] <= _MOST_CHANNELS < port.shape[1]
        return dict(enumerate(("height", "width"), 1 if is_channels_last else 2))
    if len(port.shape) == 2 and port.dtype.kind != "float":
        return {1: "sequence_length"}
    return {3: {2: "length"}, 5: {2: "depth", 3: "height", 4: "width"}}.get(len(port.shape), {})


def _with_free_batch(model: OnnxModel, places: Places) -> OnnxModel:
    """An input of one axis may hold a setting, and not a number for each sample."""
    batched = sorted(n for n, _ in places)
    try:
        return _freed_and_compared(model, batched)
    except UnsupportedError:
        fewer = [n for n in batched if len(model.inputs[n].axes) > 1]
        if fewer in ([], batched):
            raise
        return _freed_and_compared(model, fewer)


def _freed_and_compared(model: OnnxModel, batched: Sequence[int]) -> OnnxModel:
    old = model.inputs[batched[0]].shape[0]
    new, problem = 3 if old == 2 else 2, f"the batch cannot be freed from {old}"
    if not old:
        raise UnsupportedError(f"{problem}: the original takes no sample to compare on.")
    if any(model.inputs[n].shape[0] != old for n in batched):
        raise UnsupportedError("the inputs' first axes differ in size, so they are not one batch.")
    axes = [(BATCH, *port.axes[1:]) if n in batched else port.axes for n, port in enumerate(model.inputs)]
    shapes = [(new, *port.shape[1:]) if n in batched else port.shape for n, port in enumerate(model.inputs)]
    freed, inputs = free_batch(model, batched), random_inputs(model.inputs, shapes)
    found = _run(with_axes(freed, axes, [None] * len(model.outputs)), [inputs], problem)[0]
    alone = [[x[[sample] * old] if n in batched else x for n, x in enumerate(inputs)] for sample in range(new)]
    results = _run(model, alone, problem)
    wanted, outputs = [], []
    for port, whole, parts in zip(model.outputs, found, zip(*results, strict=True), strict=True):
        axis = next((n for n, (a, b) in enumerate(zip(whole.shape, parts[0].shape, strict=False)) if a != b), None)
        if axis is None:  # only right if every sample gives the same
            wanted.append(max(parts, key=lambda part: worst([whole], [part]).relative))
        else:
            wanted.append(_joined([part.take(range(part.shape[axis] // old), axis) for part in parts], axis))
        declared = port.axes or [None] * whole.ndim
        outputs.append(
            [size if n != axis else BATCH if whole.shape[n] == new else None for n, size in enumerate(declared)]
        )
    tolerance = HALF if any(tensor.dtype == FLOAT16 for tensor in model.weights.values()) else SINGLE
    for number, gap in beyond(found, wanted, [], tolerance.output, tolerance.floor):
        name = model.outputs[number].name
        raise UnsupportedError(f"{problem}: against the original, run sample by sample, {name} {gap}.")
    proof = Proof(WORDINGS["original"], [shapes], 0, worst(found, wanted).relative, "cpu", "original")
    return replace(with_axes(freed, axes, outputs), proof=proof)


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return np.concatenate(parts, axis) if len({part.shape for part in parts}) == 1 else parts[0]


def _with_free_sizes(model: OnnxModel, places: Places) -> OnnxModel:
    """Only a graph that holds no trace of these sizes, since the original cannot say what is right at others."""
    names = {(n, a): _roles(model.inputs[n]).get(a, f"{model.inputs[n].name}_axis{a}") for n, a in sorted(places)}
    problem = f"the {' and '.join(dict.fromkeys(names.values()))} cannot be freed"
    axes = [[names.get((n, a), size) for a, size in enumerate(port.axes)] for n, port in enumerate(model.inputs)]
    shapes = [tuple(s * (1 + ((n, a) in places)) for a, s in enumerate(p.shape)) for n, p in enumerate(model.inputs)]
    if node := _baking_node(model, shapes):
        raise UnsupportedError(f"{problem}: {node} holds the old size.")
    freed = with_axes(model, axes, [None] * len(model.outputs))
    before, after = _run(freed, [random_inputs(model.inputs), random_inputs(model.inputs, shapes)], problem)
    outputs: list[Axes] = [
        [size if a == b else None for size, a, b in zip(port.axes, old.shape, new.shape, strict=False)]
        for port, old, new in zip(model.outputs, before, after, strict=True)
    ]
    note = f"it runs at {shape_text(shapes[0])} too, where the original cannot be compared with it."
    return with_axes(replace(model, notes=[*model.notes, note]), axes, outputs)


def _baking_node(model: OnnxModel, shapes: Sequence[Shape]) -> str | None:
    """The first that would run at the other shapes, and yet force its result into the old ones."""
    editor = Editor(model)
    sizes = TwoSizes(editor, model, shapes)
    for node in editor.graph.node:
        sizes.follow(node, sizes.small)
        sizes.follow(node, sizes.large)
        if (shape := sizes.baked_shape(node)) and node.op_type != "Expand":
            # A -1 is right if it takes in all that varies: no more may lie after it than after the varying axes.
            rest = math.prod(sizes.small[node.input[0]].shape[sizes.varying(node.input[0])[-1] + 1 :])
            grown = sizes.varying(node.output[0])
            if node.op_type == "Resize" or not grown or math.prod(shape[grown[-1] + 1 :]) > rest:
                return f"{as_node(node).layer} ({node.op_type})"
    return None


def _with_only(model: OnnxModel, wanted: Places) -> OnnxModel:
    """Every other axis is fixed at the example's size."""
    ports = model.inputs
    axes = [[a if (n, i) in wanted else p.shape[i] for i, a in enumerate(p.axes)] for n, p in enumerate(ports)]
    if axes == [list(port.axes) for port in ports]:
        return model
    sizes = {a: size for port in ports for a, size in zip(port.axes, port.shape, strict=True) if isinstance(a, str)}
    free = {axis for port in axes for axis in port if not isinstance(axis, int)}
    predicted = predicted_outputs(model)
    outputs: list[Axes] = []
    for port in model.outputs:
        known = predicted[port.name].shape if port.name in predicted else [None] * len(port.axes)
        pairs = zip(port.axes, known, strict=False)
        # Others' files use one symbol for several sizes, so a prediction counts for more than a symbol.
        partly = [size if axis in sizes.keys() - free else axis for axis, size in pairs]
        outputs.append(known if port.name in predicted and not free else partly)
    return with_axes(model, axes, outputs)


def _run(model: OnnxModel, trials: Sequence[Sequence[Array]], problem: str) -> list[list[Array]]:
    try:
        with temporary_file(model) as path:
            session = Session(path, for_few_runs=True)
            return [session.run(inputs) for inputs in trials]
    except UnsupportedError as error:
        raise UnsupportedError(f"{problem}: {error.args[0]}") from error
