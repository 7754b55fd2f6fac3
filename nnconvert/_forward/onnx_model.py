"""An ONNX model as plain data, whichever route it came by."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from nnconvert._errors import OutputError, UsageError
from nnconvert._forward.proof import Proof
from nnconvert._model.graph import Graph, Port
from nnconvert._model.tensor import Shape, Tensor
from nnconvert._wording import plural, shape_text

if TYPE_CHECKING:
    from onnx import ModelProto

    from nnconvert._formats.write.stream import Track


@dataclass(frozen=True)
class OnnxModel:
    structure: "Graph | ModelProto"  # a Graph for a direct export, which so needs no onnx package
    weights: Mapping[str, Tensor]  # the initializers, which a ModelProto lacks
    opset: int
    inputs: list[Port]  # `shape` is the size to try it at
    outputs: list[Port]
    layers: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the values that each gives, in running order
    notes: list[str] = field(default_factory=list)
    trial_shapes: Sequence[Sequence[Shape]] = ()  # to verify it at, the example first; by default, two batches
    proof: Proof | None = None  # where the route had to verify the model in order to choose it

    @property
    def graph(self) -> Graph | None:
        return self.structure if isinstance(self.structure, Graph) else None

    @property
    def sample_ports(self) -> list[Port]:
        """The inputs, for a user's samples. Only a direct export knows for sure which indices each takes."""
        return [port if self.graph else port._replace(index_range=None) for port in self.inputs]

    @property
    def steps(self) -> dict[str, tuple[str, ...]]:
        """The layers; for a model that has none, its nodes."""
        if self.layers or isinstance(self.structure, Graph):
            return self.layers
        from nnconvert._formats.onnx.proto import node_outputs

        return node_outputs(self.structure)


def count_nodes(model: OnnxModel) -> int:
    """Those of the main graph."""
    return len(model.structure.nodes if isinstance(model.structure, Graph) else model.structure.graph.node)


def write(model: OnnxModel, path: Path, track: "Track" = iter) -> None:
    if isinstance(model.structure, Graph):
        from nnconvert._formats.write.onnx import write_onnx

        write_onnx(path, model.structure, track)
    else:
        from nnconvert._formats.onnx.proto import write_proto

        write_proto(path, model.structure, model.weights, track)


@contextmanager
def temporary_file(model: OnnxModel) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="nnconvert-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        try:
            write(model, path)
        except OSError as error:
            raise OutputError(
                f"cannot write in {path.parent.parent}: {error.strerror}. Set TMPDIR to a folder with room."
            ) from error
        yield path


def extra_outputs(model: OnnxModel) -> bytes:
    """What to append to the written file, to make every step's values outputs as well."""
    from nnconvert._formats.write.onnx import expose, unwritten_nodes

    outputs = {port.name for port in model.outputs}
    inner = dict.fromkeys(value for values in model.steps.values() for value in values if value not in outputs)
    return (unwritten_nodes(model.graph) if model.graph else b"") + expose(inner)


def check_fit(ports: Sequence[Port], shapes: Sequence[Shape], giver: str) -> None:
    if len(ports) != len(shapes):
        raise UsageError(f"the model has {plural(len(ports), 'input')}, and {giver} gives {len(shapes)}.")
    for port, shape in zip(ports, shapes, strict=True):
        if port.axes and not fits(port.axes, shape):
            raise UsageError(f"{port.name} takes {axes_text(port.axes)}, and {giver} gives {shape_text(shape)}.")


def fits(axes: Sequence[int | str | None], shape: Shape) -> bool:
    return len(axes) == len(shape) and all(a == n for a, n in zip(axes, shape, strict=True) if isinstance(a, int))


def axes_text(axes: Sequence[int | str | None]) -> str:
    return shape_text("?" if axis is None else axis for axis in axes)
