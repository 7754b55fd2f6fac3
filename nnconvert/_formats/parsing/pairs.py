"""For a model in two files, a graph and its weights: finding the other half beside the one that was named."""

import re

from nnconvert import _limits
from nnconvert._errors import UsageError
from nnconvert._model.source import Source
from nnconvert._wording import listing


def files_beside(source: Source, suffixes: tuple[str, ...]) -> list[Source]:
    """The neighbours with these endings. One that has the name of `source` stands alone."""
    entries = [entry for entry in source.parent.entries() if entry.name.lower().endswith(suffixes)]
    found = [entry for entry in entries if entry.is_file() and not entry.name.startswith(".")]
    return [entry for entry in found if are_namesakes(entry, source)] or found


def are_namesakes(one: Source, other: Source) -> bool:
    return _stem(one) == _stem(other)


def shared_name_length(one: Source, other: Source) -> int:
    """The length of the shorter name if the other only adds words to it, as yolov4_final to yolov4; else 0."""
    shorter, longer = sorted((_stem(one), _stem(other)), key=len)
    return len(shorter) if re.match(rf"{re.escape(shorter)}($|[-_. ])", longer) else 0


def several_fit(candidates: list[Source], flag: str) -> str:
    return f"several files beside it fit: {listing([each.name for each in candidates])}. Name one with --{flag}"


def check_companions(is_graph: bool, weights: Source | None, graph: Source | None) -> None:
    """Refuses a flag that names the half that FILE already is."""
    if graph if is_graph else weights:
        half, other = ("graph", "weights") if is_graph else ("weights", "graph")
        raise UsageError(f"this file is the model's {half} already. Name the other half with --{other}.")


def read_text(source: Source) -> str:
    _limits.GRAPH_TEXT_BYTES.check(source.size)
    return source.read(0, source.size).decode("utf-8-sig", errors="replace")


def _stem(source: Source) -> str:
    return source.name.lower().removesuffix(".txt").rsplit(".", 1)[0]
