"""One interface for whatever an export is compared with. Importing this loads no framework."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from nnconvert._runtime.call import Call


class Runner(NamedTuple):
    level: Literal["torch"]  # of the proof that agreeing with it gives
    name: str  # for messages
    run: Callable[[Sequence[Array]], list[Array]]
    call: "Call | None" = None  # lets the comparison go layer by layer


def torch_runner(call: "Call") -> Runner:
    return Runner("torch", "PyTorch", lambda inputs: list(call.fresh().run(inputs).values()), call)


def own_framework(checkpoint: Checkpoint) -> Runner | None:
    """The stored layers in the framework that wrote them, where that can run here."""
    if checkpoint.module.framework != "pytorch":
        return None
    from nnconvert._runtime.call import Call
    from nnconvert._runtime.rebuild import rebuild

    return torch_runner(Call(rebuild(checkpoint.module).float()))
