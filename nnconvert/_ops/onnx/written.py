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

    def unfused(self, inputs: Sequence[Array], names: Iterable[str]) -> tuple[dict[str, list[Array]], list[Array]]:
        """What the layers in `names` give, and the outputs."""
        arrays = dict(zip((value.name for value in self._probe.outputs), self._probe.run(inputs), strict=True))
        layers = {name: [arrays[value] for value in self._layers[name]] for name in names}
        return layers, [arrays[value.name] for value in self._session.outputs]
