"""A temporary ONNX file, for the commands that run a model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nnconvert._errors import OutputError, blaming
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.onnx_model import Draft, exposure
from nnconvert._forward.routes import draft_for, is_repacked
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.graph import Graph, Port
from nnconvert._model.tensor import Shape


class Runnable(NamedTuple):
    """The file's first outputs are `outputs`. `layers` names, for each layer in running order, the values it gives."""

    path: Path
    inputs: list[Port]
    outputs: list[Port]
    layers: dict[str, tuple[str, ...]]
    graph: Graph | None  # if it was built straight from the stored layers
    notes: list[str]


@contextmanager
def runnable_onnx(
    checkpoint: Checkpoint,
    input_shapes: Sequence[Shape] | None = None,
    code: ModelCode | None = None,
    *,
    usage: str = "run {} INPUT",
    expose_layers: bool = False,
) -> Iterator[Runnable]:
    """A temporary ONNX file of any model that exports. With `expose_layers`, the layers' values are outputs too.

    `usage` is the command that a refusal should suggest.
    """
    code = code or ModelCode()
    with tempfile.TemporaryDirectory(prefix="nnconvert-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        with blaming(checkpoint.path):
            draft = draft_for(checkpoint, code, input_shapes, usage)
            if is_repacked(checkpoint, code) and not (expose_layers or checkpoint.is_changed):
                path = checkpoint.contents.main_file
            else:
                _write_temporary(path, draft)
            if draft.witness and not draft.graph:  # torch's exporter can be silently wrong, and torch is loaded already
                from nnconvert._forward.verify import prove

                draft, _ = prove(path, draft)
            if expose_layers:
                with path.open("ab") as file:
                    file.write(exposure(draft))
        yield Runnable(path, draft.inputs, draft.outputs, draft.layers or draft.nodes, draft.graph, draft.notes)


def _write_temporary(path: Path, draft: Draft) -> None:
    try:
        draft.write(path, iter)
    except OSError as error:
        raise OutputError(
            f"cannot write in {path.parent.parent}: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error
