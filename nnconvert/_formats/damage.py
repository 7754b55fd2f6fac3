"""The traces that a bad download or transfer leaves in a file of any format."""

import struct

from nnconvert._errors import UnreadableError
from nnconvert._model.source import Source

# What a parser raises when a value has another type or length than its writer ever gives it.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, struct.error)
_SAMPLE_BYTES = 1 << 16
_SHORT_TAIL_BYTES = 256


def add_likely_cause(error: UnreadableError, source: Source) -> None:
    """Adds to `error` what may have damaged the file: a parser knows where it stumbled, and seldom why."""
    if source.is_remote:  # nothing was downloaded, and the error may be the connection's
        return
    start, problem = source.start(_SAMPLE_BYTES), error.args[0]
    if b"\0" in start and start.count(b"\n") == start.count(b"\r\n") > 1 and "line endings" not in problem:
        error.args = (f"{problem}\nIts line endings were changed to CRLF, as by a text-mode transfer.",)
    elif _ends_in_zeros(source, _SHORT_TAIL_BYTES) and b"ustar" not in source.head:  # as every tar does
        error.args = (f"{problem}\nIt ends in zero bytes, as an incomplete download does whose space was reserved.",)


def suspicions(source: Source) -> list[str]:
    """Notes on a file that parsed, yet looks unfinished: most formats have no checksum that would show it."""
    if source.is_remote or not _ends_in_zeros(source, _SAMPLE_BYTES):
        return []
    return ["the file ends in zeros: fine for untrained weights, but also the mark of an incomplete download"]


def _ends_in_zeros(source: Source, length: int) -> bool:
    return source.size > length and source.read(source.size - length, length) == bytes(length)
