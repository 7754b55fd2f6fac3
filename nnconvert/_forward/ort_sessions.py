"""The file that was written, opened in onnxruntime."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnconvert._formats.write.onnx import outline
from nnconvert._forward.onnx_model import OnnxModel, extra_outputs
from nnconvert._model.arrays import Array
from nnconvert._runtime.ort_errors import OrtError
from nnconvert._runtime.session import Session

# From here on one session is open at a time, and maps the weights. Parsing them would take seconds, and two copies.
_LARGE_BYTES = 256 << 20


class Results(NamedTuple):
    outputs: list[Array]  # from the file as users will run it
    unfused: list[Array]  # the same outputs, with no nodes fused
    layers: dict[str, list[Array]]  # from that second run


class OrtSessions:
    """`path` lies in a scratch folder, where this leaves files of its own."""

    def __init__(self, path: Path, model: OnnxModel, device: str) -> None:
        self.model, self.layers, self.device = model, model.layers, device
        self.notes: list[str] = []
        self._path, self._wanted_device = path, device
        self._is_large = bool(model.layers) and path.stat().st_size >= _LARGE_BYTES
        self._open: dict[bool, Session] = {}  # by whether it shows the layers
        self._names: list[str] = []
        self._first: tuple[Sequence[Array], list[Array]] | None = None  # which is asked for again as a trial

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        if self._first and all(map(np.array_equal, inputs, self._first[0])):
            return self._first[1]
        session = self._session(with_layers=False)
        outputs = session.run(inputs)
        self._first, self._names = self._first or (inputs, outputs), [value.name for value in session.outputs]
        self.device, self.notes = session.device, self.notes or session.notes
        return outputs

    def run(self, inputs: Sequence[Array]) -> Results:
        return self._with_layers(inputs, self.outputs(inputs))

    def run_each(self, samples: Sequence[Sequence[Array]]) -> list[Callable[[], Results]]:
        """A run that fails is made again when its results are asked for, since the other side may fail there too."""
        outputs, done = [], []
        with suppress(OrtError):
            for inputs in samples:
                outputs.append(self.outputs(inputs))
        with suppress(OrtError):
            for inputs, fused in zip(samples, outputs, strict=False):
                done.append(self._with_layers(inputs, fused))
        if self._is_large:
            self._open.clear()
        return [*(partial(Results, *ready) for ready in done), *(partial(self.run, x) for x in samples[len(done) :])]

    def _with_layers(self, inputs: Sequence[Array], outputs: list[Array]) -> Results:
        if not self.layers:
            return Results(outputs, outputs, {})
        probe = self._session(with_layers=True)
        arrays = dict(zip((value.name for value in probe.outputs), probe.run(inputs), strict=True))
        self.notes = self.notes or probe.notes
        layers = {name: [arrays[value] for value in values] for name, values in self.layers.items()}
        return Results(outputs, [arrays[name] for name in self._names], layers)

    def _session(self, *, with_layers: bool) -> Session:
        if with_layers not in self._open:
            if self._is_large:
                self._open.clear()
            path = self._probe if with_layers else self._mapping if self._is_large else self._path
            self._open[with_layers] = Session(path, self._wanted_device, optimise=not with_layers, for_few_runs=True)
        return self._open[with_layers]

    @cached_property
    def _mapping(self) -> Path:
        return self._outline("mapping", b"")

    @cached_property
    def _probe(self) -> Path:
        return self._outline("probe", extra_outputs(self.model))

    def _outline(self, suffix: str, more: bytes) -> Path:
        path = self._path.with_name(f"{self._path.name}.{suffix}")
        path.write_bytes(outline(self._path) + more)
        return path
