"""An ONNX file for the commands that run a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.onnx_model import OnnxModel, extra_outputs, temporary_file
from nnconvert._forward.passes import apply_passes


class Runnable(NamedTuple):
    path: Path
    model: OnnxModel


@contextmanager
def runnable_onnx(forward: Forward, request: OnnxRequest, *, expose_layers: bool = False) -> Iterator[Runnable]:
    """A file that lasts while it is used. With `expose_layers`, each step's values follow the model's outputs."""
    changed = apply_passes(forward.onnx_model(request), forward, replace(request, keeps_inputs=True))
    model = changed.model
    if forward.onnx_file and not changed.passes and not expose_layers:
        yield Runnable(forward.onnx_file, model)
        return
    with temporary_file(model) as path:
        if expose_layers:
            with path.open("ab") as file:
                file.write(extra_outputs(model))
        yield Runnable(path, model)
