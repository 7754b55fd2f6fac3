"""Loading and saving training state from Python."""

import shutil
from pathlib import Path
from typing import Any

from nnconvert._errors import UsageError, blaming
from nnconvert._formats.detect import read_contents
from nnconvert._formats.open import PathLike
from nnconvert._formats.write.output import staged_folder
from nnconvert._model.address import as_path

_BEST = "best.pth"


def load_state(path: PathLike, device: str = "auto") -> Any:
    """All that a file of any format holds, with torch tensors on `device`; 'auto' takes a GPU if there is one.

    Nesting, plain values and tied tensors are kept. None of the file's code runs, so a whole model becomes its
    state dict, and an object of any other class a dict of its attributes.
    """
    from nnconvert._runtime.state import StateMaker
    from nnconvert._runtime.torch_device import torch_device

    maker = StateMaker(torch_device(str(device)))
    with blaming(path := as_path(path)):
        return maker.make(read_contents(path).root)


def save_checkpoint(state: object, folder: PathLike, name: str = "checkpoint.pth", is_best: bool = False) -> Path:
    """Saves `state` as `folder/name`, and if `is_best` as `folder/best.pth` too. Returns the first path.

    Earlier files are replaced only once the new ones are whole.
    """
    from nnconvert._runtime.state import save

    if Path(name).name != name or name in ("", ".."):
        raise UsageError(f"the name {name!r} is not a plain file name. Give its folder as `folder`.")
    with staged_folder(Path(folder), force=True) as stage:
        path = stage.path(name)
        save(state, path)
        if is_best and name != _BEST:
            shutil.copyfile(path, stage.path(_BEST))
    return Path(folder, name)
