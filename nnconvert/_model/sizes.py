"""Lists of whole numbers, as people type them."""

import re

from nnconvert._errors import UsageError


def parse_sizes(text: str, option: str) -> tuple[int, ...]:
    """3,3 or 3x3 or (3, 3)."""
    parts = re.split(r"\s*[,xX\u00d7;]\s*|\s+", text.strip(" ()[]").removesuffix(","))
    if not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        raise UsageError(f"{option} takes whole numbers, such as 3,3 or 3x3, not {text!r}.")
    return tuple(map(int, parts))
