"""An hf:// or http(s):// address, in the form of the path that results and messages carry for a local file."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from nnconvert._errors import UsageError
from nnconvert._model.source import Source

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # Python 3.11 has no subclasses of Path itself

# A Path that was made of an address has lost one of the two slashes.
_ADDRESS = re.compile(r"(hf|https?):(//?)([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.IGNORECASE | re.DOTALL)
# Any other parameter may be a key or part of a signature.
_PUBLIC_PARAMETERS = ("download", "dl", "raw", "inline", "export", "id", "ref", "rev", "revision", "version", "format")


class Address(_Path):
    """It is spelt with its two slashes and without credentials. Only `typed` holds those, and is never shown."""

    typed = ""
    source: Source | None = None  # set once it is opened
    _shown = ""

    def __str__(self) -> str:
        return self._shown or re.sub(r"^(hf|https?):/", r"\1://", super().__str__().replace(os.sep, "/"))

    def absolute(self) -> Self:
        return cast(Self, self.source.path) if self.source else self


def as_path(name: str | os.PathLike[str]) -> Path:
    """The path, or the Address, that a user gave for a model. Never call it with text from a file."""
    if isinstance(name, Address):
        return name
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a model is given by its path here, not as a {type(name).__name__}. Save it first.")
    parts = _ADDRESS.fullmatch(os.fspath(name).replace(os.sep, "/"))
    if not parts or (parts[2] == "/" and os.path.lexists(name)):
        return Path(name)
    scheme = parts[1].lower()
    place = parts[3] if scheme == "hf" else re.sub("^[^/]*@", "", parts[3])
    address = Address(f"{scheme}:", place.lstrip("/"))
    address.typed = f"{scheme}://{parts.string[parts.end(2) :]}"
    query = "&".join(pair for pair in (parts[4] or "").split("&") if pair.partition("=")[0] in _PUBLIC_PARAMETERS)
    address._shown = f"{scheme}://{place}{'?' * bool(query)}{query}"
    return address


def source_of(path: Path) -> Source:
    """The Source behind a path that a reader has given out."""
    return path.source if isinstance(path, Address) and path.source else Source(path)
