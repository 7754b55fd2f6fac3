"""Runs the file that was written, and says what that proved."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnconvert._errors import MismatchError, UnsupportedError, UsageError
from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.graph import Port
from nnconvert._model.tensor import Shape
from nnconvert._ops.onnx.closeness import HALF, SINGLE, Tolerance, gaps, has_nan
from nnconvert._ops.onnx.draft import BATCH, Draft, axes_text, check_fit, exposure, fits
from nnconvert._ops.onnx.proof import MATCHES_PYTORCH, MATCHES_REFERENCE, RUNS, Proof
from nnconvert._ops.onnx.reference import Reference
from nnconvert._runtime.foreign_code import CodeError
from nnconvert._runtime.session import Session
from nnconvert._wording import plural, shape_text

if TYPE_CHECKING:
    from torch import nn


class Verifier:
    """The outputs come from the file as users will run it, and the layers from the same file with no nodes fused."""

    def __init__(self, path: Path, draft: Draft, device: str, is_half: bool) -> None:
        self._path, self._draft = path, draft
        self._tolerance = HALF if is_half else SINGLE
        self._session = Session(path, device)
        self._probe: Session | None = None
        self._sizes = _sizes(draft.inputs)
        self.notes: list[str] = []

    def prove(self, reference: Reference | None, has_half_weights: bool) -> Proof:
        agreement = self._against_torch()
        if agreement is None:
            for shapes in self._sizes:
                self._check_shapes(_random_inputs(self._draft.inputs, shapes))
        layers, error = agreement or (0, None)
        wording = MATCHES_PYTORCH if agreement else RUNS
        if reference:
            tolerance = HALF if has_half_weights else self._tolerance
            wording, error = MATCHES_REFERENCE, self._against_reference(reference, tolerance, agreement is not None)
        return Proof(wording, self._sizes, layers, error, self._session.device)

    def _against_torch(self) -> tuple[int, float] | None:
        """How many layers agreed, and the outputs' error. None, with a note, if PyTorch can be no witness."""
        if self._draft.witness is None:
            return None
        from nnconvert._ops.onnx.against_torch import NoProofError

        try:
            model = self._draft.witness()
        except UnsupportedError as error:
            self.notes.append(f"not compared with PyTorch: {error}")
            return None
        results = []
        for shapes in self._sizes:
            try:
                results.append(self._compare(model, _random_inputs(self._draft.inputs, shapes)))
            except (NoProofError, CodeError) as error:
                self.notes.append(f"not compared with PyTorch at {shape_text(shapes[0])}: {error}")
                break
        if not results:
            return None
        self._sizes = self._sizes[: len(results)]
        return min(layers for layers, _ in results), max(error for _, error in results)

    def _compare(self, model: "nn.Module", inputs: list[Array]) -> tuple[int, float]:
        from nnconvert._ops.onnx.against_torch import compare, first_nan
        from nnconvert._runtime.trace import Trace, trace

        wanted = trace(model, inputs, self._draft.layers, {})
        if first_nan(wanted):  # it may take a root or a logarithm of its input
            inputs = [np.abs(array) for array in inputs]
            wanted = trace(model, inputs, self._draft.layers, {})
        found = Trace(self._layers(inputs, list(wanted.layers)), self._session.run(inputs))
        return compare(model, inputs, found, wanted, self._tolerance)

    def _check_shapes(self, inputs: list[Array]) -> None:
        graph, found = self._draft.graph, {}
        if graph and [array.shape for array in inputs] == self._sizes[0]:
            found = self._layers(inputs, list(self._draft.layers))
            for layer, arrays in zip(graph.layers, found.values(), strict=True):
                for port, array in zip(layer.outputs, arrays, strict=True):
                    _require_shape(f"layer {layer.name} ({layer.module.type})", port.shape, array)
        outputs = self._session.run(inputs)
        sizes = {
            a: n for p, x in zip(self._draft.inputs, inputs, strict=True) for a, n in zip(p.axes, x.shape, strict=False)
        }
        for port, array in zip(self._draft.outputs, outputs, strict=True):
            if graph or port.axes:
                _require_shape(port.name, [sizes.get(a, a) if graph and a else a for a in port.axes], array)
        if found and not all(np.isfinite(array).all() for array in outputs):
            name = next(name for name, arrays in found.items() if not all(np.isfinite(x).all() for x in arrays))
            self.notes.append(f"on random input it gives NaN or infinity, from layer {name} on.")

    def _against_reference(self, reference: Reference, tolerance: Tolerance, matches_torch: bool) -> float:
        ports = self._draft.inputs
        check_fit(ports, [array.shape for array in reference.inputs], "the reference")
        if len(reference.outputs) != len(self._draft.outputs):
            count = plural(len(self._draft.outputs), "output")
            raise UsageError(f"the model has {count}, and the reference gives {len(reference.outputs)}.")
        if has_nan(reference.outputs):
            raise UsageError("the reference's outputs hold NaN, which would prove nothing. Record another input.")
        outputs = self._session.run(
            [x.astype(numpy_dtype(port.dtype)) for port, x in zip(ports, reference.inputs, strict=True)]
        )
        found = gaps(outputs, reference.outputs)
        for port, gap in zip(self._draft.outputs, found, strict=True):
            if gap.relative > tolerance.reference:
                aside = " It does match PyTorch." if matches_torch else ""
                raise MismatchError(
                    f"the export differs from your reference: {port.name} {gap}.{aside}\n"
                    "No file was written. Check that the reference comes from these weights, in evaluation mode."
                )
        return max(gap.relative for gap in found)

    def _layers(self, inputs: list[Array], names: list[str]) -> dict[str, list[Array]]:
        values = [value for name in names for value in self._draft.layers[name]]
        if not values:
            return {name: [] for name in names}
        if self._probe is None:
            with _appended(self._path, exposure(self._draft)):
                self._probe = Session(self._path, self._session.device, optimise=False)
        values = list(dict.fromkeys(values))
        arrays = dict(zip(values, self._probe.run(inputs, values), strict=True))
        return {name: [arrays[value] for value in self._draft.layers[name]] for name in names}


def _sizes(inputs: Sequence[Port]) -> list[list[Shape]]:
    """The inputs' shapes, and where the batch is dynamic those for one sample more."""
    symbols = [axis for port in inputs for axis in port.axes]
    batch = BATCH if BATCH in symbols else next(iter(symbols), None)  # others' models have other names for it
    shapes = [port.shape for port in inputs]
    if not isinstance(batch, str) or not all(port.axes or not port.shape for port in inputs):
        return [shapes]
    return [shapes, [tuple(n + (axis == batch) for axis, n in zip(p.axes, p.shape, strict=True)) for p in inputs]]


def _random_inputs(ports: Sequence[Port], shapes: Sequence[Shape]) -> list[Array]:
    generator = np.random.default_rng(0)

    def values(port: Port, shape: Shape) -> Array:
        if port.index_range or port.dtype.kind != "float":
            lowest, highest = port.index_range or (0, 1)
            return generator.integers(lowest, highest, shape, endpoint=True)
        return generator.standard_normal(shape, np.float32)

    return [values(port, shape).astype(numpy_dtype(port.dtype)) for port, shape in zip(ports, shapes, strict=True)]


def _require_shape(place: str, axes: Sequence[int | str | None], array: Array) -> None:
    if not fits(axes, array.shape):
        raise MismatchError(
            f"{place} gives {shape_text(array.shape)} where {axes_text(axes)} was predicted.\nNo file was written."
        )


@contextmanager
def _appended(path: Path, data: bytes) -> Iterator[None]:
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(data)
        yield
    finally:
        os.truncate(path, size)
