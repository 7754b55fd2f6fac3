"""The state that a recurrent model takes beside its input, as in `forward(x, hidden)`."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from nnconvert._model.tensor import Shape

_STATE_NAME = re.compile(r"(?i)^(h|c|hc)_?([0-9nstx]|in|init)?$|hid|state|cell|mem|carry|prev")


class State(NamedTuple):
    """For a batch of one."""

    shapes: tuple[Shape, ...]  # an LSTM's has two parts
    is_time_first: bool


def state_positions(names: Sequence[str]) -> list[int]:
    return [position for position, name in enumerate(names) if position and _STATE_NAME.search(name)]


def states_of(model: nn.Module) -> Iterator[State]:
    for _, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase):
            count = layer.num_layers * (1 + layer.bidirectional)
            sizes = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + isinstance(layer, nn.LSTM)]
            yield State(tuple((count, 1, size) for size in sizes), not layer.batch_first)
        elif isinstance(layer, nn.RNNCellBase):
            yield State(((1, layer.hidden_size),) * (1 + isinstance(layer, nn.LSTMCell)), False)
