"""The file that was written, opened in onnxruntime."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnconvert._formats.write.onnx import outline
from nnconvert._forward.onnx_model import OnnxModel, extra_outputs
from nnconvert._model.arrays import Array
from nnconvert._runtime.session import Session


class Results(NamedTuple):
    outputs: list[Array]  # from the file as users will run it
    unfused: list[Array]  # the same outputs, with no nodes fused
    layers: dict[str, list[Array]]  # from that second run


class OrtSessions:
    """`path` lies in a scratch folder, where this leaves a file of its own."""

    def __init__(self, path: Path, model: OnnxModel, device: str) -> None:
        self.model, self.layers = model, model.layers
        self._session = self._probe = Session(path, device, prepack=False)
        if model.layers:
            probe = path.with_name(f"{path.name}.probe")
            probe.write_bytes(outline(path) + extra_outputs(model))
            self._probe = Session(probe, device, optimise=False, prepack=False)

    @property
    def device(self) -> str:
        return self._session.device

    @property
    def notes(self) -> list[str]:
        return self._session.notes or self._probe.notes

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        return self._session.run(inputs)

    def run(self, inputs: Sequence[Array]) -> Results:
        arrays = dict(zip((value.name for value in self._probe.outputs), self._probe.run(inputs), strict=True))
        layers = {name: [arrays[value] for value in values] for name, values in self.layers.items()}
        unfused = [arrays[value.name] for value in self._session.outputs]
        return Results(self.outputs(inputs) if layers else unfused, unfused, layers)
