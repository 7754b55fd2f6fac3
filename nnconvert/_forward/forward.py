"""What every route to a model's forward pass offers the commands."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nnconvert._forward.onnx_model import OnnxModel
from nnconvert._model.dtype import DType
from nnconvert._model.graph import Graph
from nnconvert._model.inputs import Dynamic, InputSpec
from nnconvert._model.tensor import Shape

if TYPE_CHECKING:
    from nnconvert._forward.built_model import ModelOrigin
    from nnconvert._forward.sample_inputs import Inputs
    from nnconvert._runtime.examples import Examples
    from nnconvert._runtime.runner import Runner

DEFAULT_OPSET = 20


@dataclass(frozen=True)
class OnnxRequest:
    """The ONNX model that is wanted. None leaves the choice to the route."""

    inputs: Sequence[InputSpec] | None = None
    opset: int | None = None
    dtype: DType | None = None
    verify: bool = True
    device: str = "cpu"
    dynamic: Dynamic | None = None
    take_outputs: Sequence[str] = ()
    output_names: Sequence[str] = ()
    keeps_inputs: bool = False  # even those that the taken outputs do not need
    simplify: bool = False
    keep_io_types: bool = False
    calibrate: "Inputs | None" = None
    metadata: Mapping[str, str] = field(default_factory=dict)


class ShapeGraph(NamedTuple):
    graph: Graph
    at_other_shapes: Callable[[Sequence[Shape]], Graph] | None


class TorchModel(NamedTuple):
    examples: "Examples"
    graph: Graph | None  # if its layers are stored
    notes: list[str]


class Forward(ABC):
    has_own_sizes = False  # so it cannot be exported again at others
    is_onnx = False  # so its axes, opset and dtype are changed by passes alone
    leaves_ports_to_passes = False  # `take_outputs`, and the names and dtypes of inputs and outputs
    onnx_file: Path | None = None  # one that runs as it is
    origin: "ModelOrigin | None" = None  # of a model that code built

    @abstractmethod
    def onnx_model(self, request: OnnxRequest) -> OnnxModel:
        """In float32 and the opset nearest to the one asked for, unless it is ONNX. `apply_passes` does the rest."""

    @abstractmethod
    def shape_graph(self, inputs: Sequence[InputSpec] | None, taken: Sequence[str] = ()) -> ShapeGraph:
        """The graph that `shapes` follows, as far as the outputs `taken` need it."""

    def library_files(self, request: OnnxRequest) -> dict[str, tuple["Forward", OnnxRequest]]:
        """What a folder is to hold, by the file names that the model's library looks for. Empty if it has none."""
        return {}

    def torch_model(self, inputs: Sequence[InputSpec] | None) -> TorchModel | None:
        """The model as torch modules that hooks can watch, if it has such."""
        return None

    def import_framework(self) -> None:  # noqa: B027
        """The slow part of `reference_model` that takes no memory for weights."""

    def reference_model(self) -> "Runner | None":
        """What an export has to match. Raises UnsupportedError if there should be one, but it cannot be made."""
        return None
