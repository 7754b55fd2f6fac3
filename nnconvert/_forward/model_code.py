"""How a user supplies the forward pass that a file lacks."""

from dataclasses import dataclass
from typing import Any

from nnconvert._errors import UsageError


@dataclass(frozen=True)
class ModelCode:
    """`model` is `pkg.mod:Name`, `pkg.mod.Name`, `file.py:Name` or a JSON spec file; `args` its arguments, or their
    JSON text. `trust_code` lets torch load the file itself, which runs whatever code the file holds or names."""

    model: str | None = None
    args: str | dict[str, Any] | list[Any] | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        if self.args is not None and self.model is None:
            raise UsageError("--args are the arguments of --model. Name the class too, as in --model net.py:Net.")

    @property
    def is_given(self) -> bool:
        return self.model is not None or self.args is not None or self.trust_code
