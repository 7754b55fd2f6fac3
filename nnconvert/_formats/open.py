"""Opening a file and choosing its weights: the first step of every command."""

import os

from nnconvert._errors import blaming
from nnconvert._formats.detect import read_contents
from nnconvert._model.address import as_path
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.selection import narrow, select

PathLike = str | os.PathLike[str]
Model = PathLike | Checkpoint


def open_checkpoint(
    path: PathLike,
    *,
    key: str | None = None,
    all_tensors: bool = False,
    module: str | None = None,
    match: str | None = None,
    weights: PathLike | None = None,
    graph: PathLike | None = None,
) -> Checkpoint:
    """Reads the structure of a model file or folder. It reads no weights and runs none of the file's code.

    `path` may be an hf:// or http(s):// address, of which only the byte ranges that are needed are fetched.
    By default it takes the model's weights out of a training checkpoint; `key` picks others, and `all_tensors` takes
    every tensor under its full path. `module` narrows to a sub-module and `match` to the tensors that fit a glob.
    Of a model in two files, `weights` or `graph` names the one that `path` is not, unless it lies beside it.
    """
    path = as_path(path)
    companions = {"weights": weights, "graph": graph}
    contents = read_contents(path, **{flag: as_path(file) for flag, file in companions.items() if file is not None})
    part, _, inner = (module or "").strip(".").partition(".")
    if part in contents.parts:  # a model in its own right, with its own config
        contents, module = contents.parts[part], inner
        path = contents.home.shown_as
    with blaming(path):
        return narrow(select(path, contents, key, all_tensors), module, match)


open = open_checkpoint  # its public name


def as_checkpoint(model: Model) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else open_checkpoint(model)
