"""Gets a model of unknown code ready to be exported or timed."""

from torch import nn

from nnconvert._runtime.foreign_code import guarded


def prepared(model: nn.Module) -> nn.Module:
    """On the CPU, in float32 and in evaluation mode."""
    with guarded("preparing the model"):
        model.cpu().float().eval()
        return _without_wrappers(model)


def part_of(model: nn.Module, name: str) -> nn.Module:
    with guarded(f"taking --module {name}"):
        parts: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        return parts[name]


def _without_wrappers(model: nn.Module) -> nn.Module:
    """DataParallel would look for the GPUs that it was trained on."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _without_wrappers(model.module)
    for name, child in model.named_children():
        if (bare := _without_wrappers(child)) is not child:
            setattr(model, name, bare)
    return model
