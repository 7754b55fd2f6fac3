"""The file that was written, opened in onnxruntime."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnconvert._model.arrays import Array
from nnconvert._ops.onnx.draft import Draft, exposure
from nnconvert._runtime.session import Session


class Written:
    """The outputs come from the file as users will run it, and the layers from the same file with no nodes fused."""

    def __init__(self, path: Path, draft: Draft, device: str) -> None:
        self._layers = draft.layers
        self._session = self._probe = Session(path, device, prepack=False)
        self.device = self._session.device
        if draft.layers:
            size = path.stat().st_size
            with path.open("ab") as file:
                file.write(exposure(draft))
            self._probe = Session(path, self.device, optimise=False, prepack=False)
            os.truncate(path, size)

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        return self._session.run(inputs)

    def layers(self, inputs: Sequence[Array], names: Iterable[str]) -> dict[str, list[Array]]:
        chosen = {name: self._layers[name] for name in names}
        values = list(dict.fromkeys(value for given in chosen.values() for value in given))
        arrays = dict(zip(values, self._probe.run(inputs, values) if values else (), strict=True))
        return {name: [arrays[value] for value in given] for name, given in chosen.items()}
