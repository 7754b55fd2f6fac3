"""What a library builds from a config, and what it says of that model's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nnconvert._model.graph import Port
from nnconvert._runtime.call import Call


class Interface(NamedTuple):
    """One way to call a model. A named axis of a port may take other sizes, if the model allows."""

    call: Call
    ports: list[Port]
    guessed: tuple[str, ...] = ()  # the axes whose size no config gives
    further_sizes: tuple[Mapping[str, int], ...] = ()  # at which it is used, so that an export has to be right there
    has_decoder: bool = False  # which can be exported apart from its encoder


class SideFiles(NamedTuple):
    """The configs that lie beside config.json; empty where there is none."""

    tokenizer: dict[str, Any]
    preprocessor: dict[str, Any]
