"""The device that torch is to use."""

import torch

from nnconvert._errors import UsageError
from nnconvert._runtime.foreign_code import guarded


def torch_device(device: str) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise UsageError(f"the device is auto, cpu or cuda, not {device!r}.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {device} needs a working GPU, and torch finds none. Use --device cpu or auto.")
    with guarded(f"using the device {device}", "Use cpu or auto.", on_cpu=False):
        torch.empty(0, device=chosen)
    return chosen
