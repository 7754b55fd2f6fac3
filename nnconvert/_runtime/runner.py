"""One interface for whatever an export is compared with. Importing this loads no framework."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import nn


class Runner(NamedTuple):
    level: Literal["torch"]  # of the proof that agreeing with it gives
    name: str  # for messages
    run: Callable[[Sequence[Array]], list[Array]]
    module: "nn.Module | None" = None  # lets the comparison go layer by layer


def torch_runner(module: "nn.Module") -> Runner:
    from nnconvert._runtime.trace import trace

    return Runner("torch", "PyTorch", lambda inputs: trace(module, inputs, (), {}).outputs, module)


def own_framework(checkpoint: Checkpoint) -> Runner | None:
    """The stored layers in the framework that wrote them, where that can run here."""
    if checkpoint.module.framework != "pytorch":
        return None
    from nnconvert._runtime.rebuild import rebuild

    return torch_runner(rebuild(checkpoint.module).float())
