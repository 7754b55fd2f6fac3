"""Recognises a file by its content and hands it to its reader."""

import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from nnconvert._errors import UnreadableError, UsageError, blaming, not_understood, truncated
from nnconvert._formats import damage
from nnconvert._formats.hub_names import is_index
from nnconvert._formats.recovery import stopped_runs
from nnconvert._formats.table import COMPANIONS, FORMATS, Format, Sign
from nnconvert._model.address import Address
from nnconvert._model.checkpoint import Contents
from nnconvert._model.source import Source

_SMALLEST_MODEL = 32


def read_contents(path: Path, **companions: Path | None) -> Contents:
    """The structure of a file or folder, and none of its weights. `companions` are second files, by their flag."""
    source = _source(path)
    stopped = [] if source.is_remote else _stopped_runs(path)
    try:
        contents = _read_entry(source, {flag: _source(file) for flag, file in companions.items() if file is not None})
    except UnreadableError as error:
        if stopped:  # no download would mend that
            error.args = ("\n".join(stopped),)
        raise
    contents.notes += stopped
    return contents


def _stopped_runs(path: Path) -> list[str]:
    """In a folder, or beside a file that is missing or that stands for several."""
    with suppress(OSError):
        if path.is_dir():
            return stopped_runs(path)
        if is_index(path.name) or not path.exists():
            return stopped_runs(path.parent)
    return []


def _source(path: Path) -> Source:
    if not isinstance(path, Address):
        return Source(path)
    if path.source and not path.typed:  # found under an address that is open, and to be read at the same commit
        return path.source
    from nnconvert._formats.remote import open_address

    return open_address(path)


def _read_entry(source: Source, companions: Mapping[str, Source] | None = None) -> Contents:
    with blaming(source.shown_as), _parsing():
        if companions:
            return _read_with_companions(source, companions)
        if source.is_folder():
            from nnconvert._formats.folders import read_folder

            return read_folder(source, _read_entry)
        if source.exists() and not source.is_file():
            raise UnreadableError("this is a pipe or a device. Save the model to a file first.")
        contents = _read_file(source)
    part = re.search(r"-(\d{5})-of-(?!00001)(\d{5})\.", source.name)
    if part and len(contents.files) != int(part[2]):
        contents.notes.append(f"this is part {int(part[1])} of {int(part[2])}; the others' tensors are not included")
    return contents


def _read_with_companions(source: Source, companions: Mapping[str, Source]) -> Contents:
    takers = [row for row in FORMATS if companions.keys() <= set(row.companions)]
    if source.is_file() or not source.exists():
        for sign in ("magic", "none"):
            if contents := _read_matching(source, takers, sign, **companions):
                return contents
        from nnconvert._formats.foreign import refuse_failed_download, refuse_foreign_file

        if not source.size:
            refuse_foreign_file(source)
        refuse_failed_download(source)
    flag = min(companions)
    titles = _titles([row for row in FORMATS if flag in row.companions], "or")
    raise UsageError(
        f"--{flag} names a {titles} model's {COMPANIONS[flag]}, and this is no {titles} model file. Leave it out."
    )


def _read_file(source: Source, formats: Sequence[Format] = FORMATS) -> Contents:
    if contents := _read_matching(source, formats, "magic"):
        return contents
    if contents := _read_matching(source, formats, "container", read_file=_read_file):
        return contents
    from nnconvert._formats.foreign import refuse_foreign_file

    refuse_foreign_file(source)
    if contents := _read_matching(source, formats, "none"):
        return contents
    if source.size < _SMALLEST_MODEL:
        raise truncated(f"its first {_SMALLEST_MODEL} bytes, too early to tell its format")
    raise UnreadableError(
        f"this is no model format that nnconvert knows (it starts {source.head[:16].hex(' ')}). "
        f"It reads {_titles([row for row in FORMATS if row.sign != 'container'], 'and')}."
    )


def _read_matching(source: Source, formats: Sequence[Format], sign: Sign, **arguments: Any) -> Contents | None:
    """What the format with this sign that matches finds in the file; None if none matches."""
    if source.size == 0:
        return None
    rows = [row for row in formats if row.sign == sign]
    rows.sort(key=lambda row: not source.name.lower().endswith(row.suffixes))  # only to import fewer readers
    try:
        for row in rows:
            reader = import_module(f"nnconvert._formats.{row.reader}")
            if reader.matches(source):
                contents: Contents = reader.read(source, **arguments)
                contents.notes += damage.suspicions(source)
                return contents
    except UnreadableError as error:
        damage.add_likely_cause(error, source)
        raise
    return None


def _titles(formats: Sequence[Format], conjunction: str) -> str:
    *others, last = (row.title for row in formats)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


@contextmanager
def _parsing() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()  # parsers make many objects and no garbage
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror or error}.") from None
    except RecursionError:
        raise UnreadableError("its structure is nested more deeply than nnconvert can follow.") from None
    except MemoryError:
        raise UnreadableError("its structure is too large for the free memory. If it is sound, free more.") from None
    except damage.MALFORMED as error:
        raise not_understood("its structure", error) from error
    finally:
        if was_collecting:
            gc.enable()
