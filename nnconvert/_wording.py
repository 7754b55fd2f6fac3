"""How counts, sizes, shapes and lists are spelt in messages and reports."""

import difflib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=+-]+")
# What PowerShell or cmd acts on even between double quotes.
_ACTIVE_ON_WINDOWS = re.compile(r"[`\u201c-\u201e]|\$(?=[\w({?$^:])|%(?=.*%)")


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
    """'a, b, c and 4 more'. A line break in a name is spelt out, or it could pass for a line of the message."""
    shown = printable(", ".join(map(str, items[:most])))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest choice, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    endings = [choice for choice in by_lower_case if choice.endswith(f".{typed.lower()}")]
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1) or endings
    return f" Did you mean {printable(by_lower_case[nearest[0]])}?" if nearest else ""


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def fallback_note(reason: str) -> str:
    return f"ran on the CPU, since the GPU failed: {reason}"


def quoted(argument: object) -> str:
    """One argument of a suggested command, as this platform's shell takes it."""
    if sys.platform != "win32" or "MSYSTEM" in os.environ:  # Git Bash sets that
        return shlex.quote(str(argument))
    return _quoted_for_windows(str(argument))


def args_flag(arguments: object) -> str:
    return f"--args {quoted(json.dumps(arguments))}"


def _quoted_for_windows(text: str) -> str:
    """For cmd and PowerShell 7.3 alike: both read "" between quotes as one quote.

    They share no way to escape what they would expand, so that is spelt as in JSON, which keeps it from running.
    """
    if _PLAIN_ON_WINDOWS.fullmatch(text):
        return text
    text = _ACTIVE_ON_WINDOWS.sub(lambda active: f"\\u{ord(active[0]):04x}", text)
    text = re.sub(r'(\\+)(?="|\Z)', r"\1\1", text)  # a program takes a backslash before a quote for an escape
    return '"' + text.replace('"', '""') + '"'
