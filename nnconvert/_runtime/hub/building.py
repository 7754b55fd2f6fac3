"""The conditions under which a library builds a model: offline, quiet, and no larger than its weights allow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

from torch import nn
from torch.nn.modules import module as hooks

from nnconvert._errors import UnsupportedError
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.quiet import quiet

_MOST_MODULES = 200_000
# An embedding is made up to four times before it is tied, and a missing head deserves a better message than this.
_MOST_COPIES, _SPARE_PARAMETERS = 5, 200_000_000


@contextmanager
def building(library: str, name: str, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Any failure becomes one error. Staying offline backs up `as_data`, for fields that it does not know."""
    if find_spec(library) is None:
        raise UnsupportedError(
            f"its config names {name}, and {library}, which builds it, is not installed.\n"
            f"Install it with: pip install {library}"
        )
    with ExitStack() as stack:
        advice = f"Check config.json. A newer {library} may be needed, or the model's own code with --code."
        stack.enter_context(guarded(f"building {name} with {library}", advice, on_cpu=False))
        stack.enter_context(quiet())
        stack.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        # transformers asks the Hub whether a backbone's name is a repository, before it takes it for timm's.
        stack.enter_context(mock.patch("huggingface_hub.HfApi.repo_exists", return_value=False))
        stack.enter_context(_size_limit(sum(tensor.numel for tensor in tensors.values())))
        yield


@contextmanager
def _size_limit(stored: int) -> Iterator[None]:
    """A parameter is counted when it is made, which is before its memory is touched."""
    places: set[tuple[int, str]] = set()
    parameters = modules = 0

    def count(owner: nn.Module, name: str, part: nn.Module | nn.Parameter | None) -> None:
        nonlocal parameters, modules
        modules += isinstance(part, nn.Module)
        if isinstance(part, nn.Parameter) and (id(owner), name) not in places:
            places.add((id(owner), name))
            parameters += part.numel()
        if modules > _MOST_MODULES or parameters > _MOST_COPIES * stored + _SPARE_PARAMETERS:
            raise UnsupportedError(
                f"its config describes a far larger model than the {stored:,} values of its weights. "
                "Check that the two belong together, and that no shard is missing."
            )

    with (
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_module_registration_hook(count),
    ):
        yield
