"""How counts, sizes, shapes and lists are spelt in messages and reports."""

import difflib
from collections.abc import Iterable, Sequence


def plural(number: int, noun: str, nouns: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"


def count_text(number: int) -> str:
    """11,689,512 as '11.69 M'; exact below 100,000."""
    for unit, suffix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if number >= unit:
            return f"{number / unit:.2f} {suffix}"
    return f"{number / 1000:.1f} K" if number >= 100_000 else f"{number:,}"


def bytes_text(number: int) -> str:
    for unit, suffix in ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if number >= unit:
            return f"{number / unit:.1f} {suffix}"
    return f"{number} B"


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def listing(items: Sequence[object], most: int = 5) -> str:
    """'a, b, c and 4 more'."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest choice, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
