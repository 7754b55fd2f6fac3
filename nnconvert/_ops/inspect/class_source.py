"""The class source that old PyTorch files store, held against today's copy of it."""

import difflib
import inspect
import re
import tokenize
from pathlib import Path

from nnconvert._errors import UnsupportedError, UsageError, blaming
from nnconvert._wording import listing

_NO_LINE_END = "\n\\ No newline at end of file\n"


def own_classes(sources: dict[str, str]) -> dict[str, str]:
    """The author's classes; torch's own only where there is no other."""
    if not sources:
        raise UnsupportedError(
            "it stores no class source. Only whole models saved in PyTorch's legacy format (before 1.6) "
            "and TorchScript files do."
        )
    return {name: text for name, text in sources.items() if not name.startswith("torch.nn.")} or sources


def restoring_patch(sources: dict[str, str], file: Path) -> tuple[str, list[str]]:
    """A unified diff that turns the classes in `file` into the stored ones, and the classes that `file` lacks."""
    with blaming(file):
        try:
            current = _lines(file.read_bytes().decode(errors="surrogateescape"))
        except OSError as error:
            raise UsageError(f"cannot be read: {error.strerror}. --against takes the model's Python file.") from None
        line_end = "\r\n" if current and current[0].endswith("\r\n") else "\n"
        restored, absent = list(current), []
        for class_name, text in sources.items():
            if span := _class_span(restored, class_name.rpartition(".")[2], with_decorators=text.lstrip()[:1] == "@"):
                restored[span] = [line.rstrip("\r\n") + line_end for line in _lines(text)]
            else:
                absent.append(class_name)
        if len(absent) == len(sources):
            raise UsageError(f"it defines none of the stored classes ({listing(absent)}). Name the file that does.")
    if not current[-1].endswith("\n") and restored[-1] == current[-1] + line_end:
        restored[-1] = current[-1]
    lines = difflib.unified_diff(current, restored, file.as_posix(), file.as_posix())
    return "".join(line if line.endswith("\n") else line + _NO_LINE_END for line in lines), absent


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)  # as `patch` counts them; splitlines also breaks at form feeds


def _class_span(lines: list[str], name: str, *, with_decorators: bool) -> slice | None:
    """Found by tokens, as Python found the stored text, and not by parsing: the file may be Python 2."""
    starts = [n for n, line in enumerate(lines) if re.match(rf"\s*class\s+{re.escape(name)}\b", line)]
    if not starts:
        return None
    start = min(starts, key=lambda n: (lines[n].index("class"), -n))  # of two at one level, the last one counts
    try:
        end = start + len(inspect.getblock(lines[start:]))
    except (tokenize.TokenError, SyntaxError) as error:
        raise UsageError(f"class {name} is not valid Python ({error.args[0]}). Mend it, then try again.") from None
    while with_decorators and start and lines[start - 1].lstrip().startswith("@"):
        start -= 1
    return slice(start, end)
