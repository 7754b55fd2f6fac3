"""How a user supplies the forward pass that a file lacks."""

from dataclasses import dataclass
from typing import Any

from nnconvert._errors import UsageError
from nnconvert._formats.open import PathLike


@dataclass(frozen=True)
class ModelCode:
    """`model` is `pkg.mod:Name`, `pkg.mod.Name`, `file.py:Name` or a JSON spec file; `args` its arguments, or their
    JSON text. `trust_code` lets torch load the file itself, which runs whatever code the file holds or names.
    `code` is a project in which to find the model, and `method` is called in place of `forward`."""

    model: str | None = None
    args: str | dict[str, Any] | list[Any] | None = None
    trust_code: bool = False
    code: PathLike | None = None
    method: str | None = None
    kv_cache: bool = False  # a causal model takes and gives the keys and values of earlier tokens
    module: Any = None  # the caller's own nn.Module, which needs no building

    def __post_init__(self) -> None:
        if self.args is not None and not self.names_code:
            raise UsageError("--args are the arguments of --model. Name the class too, as in --model net.py:Net.")

    @property
    def names_code(self) -> bool:
        return self.model is not None or self.code is not None or self.module is not None
