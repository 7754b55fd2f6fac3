"""A torch model with the file's weights, and what is known of where it came from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nnconvert._model.brief import brief
from nnconvert._model.inputs import InputHint

if TYPE_CHECKING:
    from torch import nn


@brief
@dataclass(frozen=True)
class ModelOrigin:
    """The class or function that built the model, its arguments, and where each of those came from."""

    factory: str
    args: dict[str, Any]
    sources: dict[str, str]


class UserModel(NamedTuple):
    module: "nn.Module"  # it has the file's weights, and has never run
    notes: list[str]
    origin: ModelOrigin | None = None
    hints: tuple[InputHint, ...] = ()  # the best first
    doubts: tuple[str, ...] = ()  # reasons why matching this module would prove nothing
