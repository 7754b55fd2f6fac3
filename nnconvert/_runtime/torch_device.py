"""The device that torch is to use."""

import torch

from nnconvert._errors import UsageError
from nnconvert._runtime.foreign_code import CodeError, guarded, reason
from nnconvert._wording import fallback_note


def torch_device(device: str, notes: list[str] | None = None) -> torch.device:
    """'auto' is a GPU only if that runs a kernel; `notes` is told of one that does not."""
    if device == "auto":
        try:
            return torch_device("cuda" if torch.cuda.is_available() else "cpu")
        except CodeError as error:
            if notes is not None:
                notes.append(fallback_note(reason(error)))
            return torch.device("cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise UsageError(f"the device is auto, cpu or cuda, not {device!r}.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {device} needs a working GPU, and torch finds none. Use --device cpu or auto.")
    with guarded(f"using the device {device}", "Use cpu or auto.", on_cpu=False):
        if chosen.type == "cuda":
            _run_a_kernel(chosen)
        else:
            torch.empty(0, device=chosen)
    return chosen


def _run_a_kernel(gpu: torch.device) -> None:
    """torch counts a GPU as available even if it has no kernels for one of that age."""
    torch.ones(1, device=gpu).add(1).item()
