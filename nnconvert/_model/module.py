"""A model's structure, as it was stored: what each class means is left to the frontends."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from nnconvert import _limits
from nnconvert._model.dtype import DType
from nnconvert._model.tensor import Tensor

Framework = Literal["pytorch", "torchscript", "torch7", "bigdl", "keras", "caffe", "darknet", "onnx"]
RUNNING_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


class Step(NamedTuple):
    """One node of a graph container. Several inputs arrive as a table, one arrives bare."""

    child: str | None  # the child to run; None passes the value on
    inputs: tuple[int, ...]  # earlier steps; -1 is the container's own input
    pick: int | None = None  # an item of the incoming table, from 0, taken before the child runs


class DeclaredInput(NamedTuple):
    """An input of a model, as far as its file states it."""

    name: str
    shape: tuple[int | None, ...] | None = None  # with the batch axis; None for a size, or a rank, that is left open
    dtype: DType | None = None  # only for integers or booleans: floats come in the type that the graph computes in


@dataclass(slots=True, eq=False, repr=False)
class Module:
    """A layer or a container. One instance may stand at several places in a tree, but never inside itself."""

    class_name: str  # in full; empty for a module known only from its tensors' dotted names
    framework: Framework | None = None
    parameters: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    children: dict[str, "Module"] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # its settings, as JSON values, for people to read
    attributes: dict[str, Any] = field(default_factory=dict)  # all else that was stored, records and hooks included
    steps: tuple[Step, ...] | None = None  # a graph container's dataflow, in order; the last step is its output
    source: str | None = None  # the text of its class, where the file holds it
    inputs: tuple[DeclaredInput, ...] = ()  # where the file names the inputs of this module as a whole model
    output_names: tuple[str, ...] = ()  # likewise, with tables flattened

    def __repr__(self) -> str:
        return f"Module({self.class_name or '?'}, {len(self.children)} children)"

    @property
    def type(self) -> str:
        """The class name without its package."""
        return self.class_name.rpartition(".")[2]

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module, under the name '', and all below it. A shared instance appears at each of its places."""
        pending = [("", self, 0)]
        count = characters = 0
        while pending:
            name, module, depth = pending.pop()
            count, characters = count + 1, characters + len(name)
            _limits.PATHS.check(count)
            _limits.NAME_CHARACTERS.check(characters)
            _limits.TREE_DEPTH.check(depth)
            yield name, module
            for step, child in reversed(module.children.items()):
                pending.append((join(name, step), child, depth + 1))

    def own_tensors(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers


def join(path: str, step: str) -> str:
    return f"{path}.{step}" if path and step else path or step


def tree_from_names(tensors: dict[str, Tensor]) -> Module:
    """The modules that a bare state dict's dotted names imply."""
    modules = {"": Module("")}

    def module_at(path: str) -> Module:
        if path not in modules:
            parent, _, step = path.rpartition(".")
            modules[path] = module_at(parent).children[step if parent else path] = Module("")
        return modules[path]

    for name, tensor in tensors.items():
        _limits.TREE_DEPTH.check(name.count("."))
        path, _, leaf = name.rpartition(".")
        module = module_at(path)
        (module.buffers if leaf in RUNNING_STATISTICS else module.parameters)[leaf if path else name] = tensor
    return modules[""]


def tree_with_tensors(top: Module, tensors: Mapping[str, Tensor]) -> Module:
    """A tree like `top` that holds `tensors`. A shared module stays one, unless its places get different tensors."""
    made: dict[Hashable, Module] = {}

    def rebuilt(path: str, module: Module) -> Module:
        old = module.own_tensors()
        new = {leaf: tensors.get(join(path, leaf), tensor) for leaf, tensor in old.items()}
        children = {step: rebuilt(join(path, step), child) for step, child in module.children.items()}
        if new == old and children == module.children:
            return module  # others may refer to it, as an unpooling layer does to its pooling
        successors = {id(old[leaf]): new[leaf] for leaf in old}
        attributes = {  # these may hold the same tensors again, as an LSTM's `_flat_weights` does
            name: [successors.get(id(x), x) for x in value] if type(value) is list else successors.get(id(value), value)
            for name, value in module.attributes.items()
        }
        parameters, buffers = ({leaf: new[leaf] for leaf in table} for table in (module.parameters, module.buffers))
        result = replace(module, parameters=parameters, buffers=buffers, children=children, attributes=attributes)
        return made.setdefault((module, *(tensor.place for tensor in new.values()), *children.values()), result)

    return rebuilt("", top)


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in RUNNING_STATISTICS


# PyTorch classes that only run their children, one after another.
WRAPPERS = ("torch.nn.parallel.data_parallel.DataParallel", "torch.nn.parallel.distributed.DistributedDataParallel")

# A pickle does not show whether a subclass overrides `forward`. These do not.
_TORCHVISION_SEQUENTIALS = (
    *("ops.misc.ConvNormActivation", "ops.misc.Conv2dNormActivation", "ops.misc.Conv3dNormActivation", "ops.misc.MLP"),
    *("models.densenet._Transition", "models.vision_transformer.MLPBlock"),
    *("models.regnet.SimpleStemIN", "models.regnet.BottleneckTransform", "models.regnet.AnyStage"),
    *("models.detection.faster_rcnn.FastRCNNConvFCHead", "models.detection.keypoint_rcnn.KeypointRCNNHeads"),
    *("models.detection.mask_rcnn.MaskRCNNHeads", "models.detection.mask_rcnn.MaskRCNNPredictor"),
    *("models.segmentation.fcn.FCNHead", "models.segmentation.deeplabv3.DeepLabHead"),
    *("models.segmentation.deeplabv3.ASPPConv", "models.video.s3d.TemporalSeparableConv"),
    *("models.video.resnet.Conv2Plus1D", "models.video.resnet.BasicStem", "models.video.resnet.R2Plus1dStem"),
)
SEQUENTIALS = ("torch.nn.modules.container.Sequential", *(f"torchvision.{name}" for name in _TORCHVISION_SEQUENTIALS))
