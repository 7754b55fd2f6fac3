"""One interface for whatever an export is compared with. Importing this loads no framework."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from nnconvert._model.arrays import Array
from nnconvert._model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from nnconvert._runtime.call import Call


class Runner(NamedTuple):
    level: Literal["torch", "keras"]  # of the proof that agreeing with it gives
    name: str  # for messages
    run: Callable[[Sequence[Array]], list[Array]]
    call: "Call | None" = None  # lets the comparison go layer by layer
    writer: dict[str, str] | None = None  # the attributes that each layer would have if this had saved it


def torch_runner(call: "Call") -> Runner:
    return Runner("torch", "PyTorch", lambda inputs: list(call.fresh().run(inputs).values()), call)


def own_framework(checkpoint: Checkpoint) -> Runner | None:
    """The stored layers in the framework that wrote them, where that can run here."""
    if checkpoint.module.framework == "keras":
        from nnconvert._runtime.keras_model import load_in_keras

        run, writer = load_in_keras(checkpoint)
        return Runner("keras", "Keras", run, writer=writer)
    if checkpoint.module.framework != "pytorch":
        return None
    from nnconvert._runtime.call import Call
    from nnconvert._runtime.rebuild import rebuild

    return torch_runner(Call(rebuild(checkpoint.module).float()))
