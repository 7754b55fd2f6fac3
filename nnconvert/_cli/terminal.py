"""All printing. Text is escaped here, so names from a file are safe in any line. rich is loaded only for a terminal."""

import errno
import os
import shutil
import sys
import textwrap
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nnconvert._errors import OutputError
from nnconvert._wording import printable

_PROGRESS_DELAY_SECONDS = 0.5
_NARROWEST_COLUMN = 16
_BAR_EIGHTHS = " ▏▎▍▌▋▊▉"


class Styled(NamedTuple):
    text: str
    style: str  # in rich's words: "bold", "dim", "cyan"


Cell = str | Styled
Line = Cell | list[Cell]


def print_lines(lines: Iterable[Line]) -> None:
    """Prints a result."""
    _write(sys.stdout, lines)


def print_notes(notes: Iterable[str]) -> None:
    _write(sys.stderr, (line for note in notes for line in _message(Styled("note: ", "yellow"), note)))


def print_error(message: str) -> None:
    first, *rest = message.split("\n")
    lines = _message(Styled("error: ", "bold red"), first)
    for line in rest:
        is_command = line.startswith(" ")  # to be copied, so never broken
        lines += [f"  {line}"] if is_command else _message(Styled("  ", ""), line)
    _write(sys.stderr, lines)


def print_text(text: str) -> None:
    """Prints text that is already safe and laid out."""
    with _reader_may_leave(sys.stdout):
        sys.stdout.write(text)
        sys.stdout.flush()


def print_code(text: str, *, exact: bool) -> None:
    """Prints source text with its tabs. With `exact`, a pipe gets every byte as it is, as `patch` needs."""
    if exact and not sys.stdout.isatty():
        with _reader_may_leave(sys.stdout):
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
            sys.stdout.buffer.flush()
    else:
        print_text("".join("\t".join(map(printable, line.split("\t"))) + "\n" for line in text.splitlines()))


def screen_width() -> int:
    """The terminal's width. A pipe has room for anything."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def table(rows: Sequence[Sequence[Cell]], align: str, shrink: int | None = None) -> list[Line]:
    """Pads columns, each as its '<' or '>' in `align` says. The column `shrink` is cut to fit the terminal.

    A rich Table would take a second for 1,000 rows.
    """
    plain = list(map(_is_plain, rows))
    sizes = {n: tuple(map(cell_width, rows[n])) for n, is_plain in enumerate(plain) if not is_plain}
    plain_widths = [max(map(len, column)) for column in zip(*compress(rows, plain), strict=True)]
    widths = [max(column) for column in zip(*sizes.values(), *filter(None, [plain_widths]), strict=True)]
    if shrink is not None and (excess := sum(widths) + 2 * (len(widths) - 1) - screen_width()) > 0:
        room = max(widths[shrink] - excess, _NARROWEST_COLUMN)
        return table([[_cut(c, room) if n == shrink else c for n, c in enumerate(row)] for row in rows], align)
    columns = enumerate(zip(widths, align, strict=False))
    template = "  ".join(f"{{{number}:{side}{width}}}" for number, (width, side) in columns if width)
    return [
        _padded(row, sizes[n], widths, align) if n in sizes else template.format(*row).rstrip()
        for n, row in enumerate(rows)
    ]


def _is_plain(row: Sequence[Any]) -> bool:
    """Whether it has no style, and each character takes one column."""
    try:
        text = "".join(row)
    except TypeError:
        return False
    return text.isascii() and text.isprintable()


def _padded(row: Sequence[Cell], sizes: Sequence[int], widths: Sequence[int], align: str) -> Line:
    line: list[Cell] = []
    gap = 0
    for cell, size, width, side in zip(row, sizes, widths, align, strict=False):
        before = width - size if side == ">" else 0
        if size:
            line += " " * (gap + before), cell
            gap = width - size - before + 2
        elif width:
            gap += width + 2
    return line


def wrote(files: Sequence[Path]) -> Line:
    """The line that names one output, or the folder that holds several."""
    where = files[0] if len(files) == 1 else f"{len(files)} files in {Path(os.path.commonpath(files))}"
    return ["wrote ", Styled(str(where), "bold")]


def heading(*titles: str) -> list[Cell]:
    return [Styled(title, "dim") for title in titles]


def bar(share: float, width: int = 20) -> str:
    """A bar for a share between 0 and 1. Any share above 0 is visible."""
    eighths = max(round(min(share, 1) * width * 8), 1) if share > 0 else 0
    return ("█" * (eighths // 8) + _BAR_EIGHTHS[eighths % 8]).rstrip()


def end_of(name: str, room: int) -> str:
    """Where a name does not fit it loses its start, as neighbouring layers differ in the ends of theirs."""
    return name if len(name) <= room else f"…{name[1 - room :]}"


def cell_width(cell: Cell) -> int:
    text = cell if isinstance(cell, str) else cell.text
    if text.isascii() and text.isprintable():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in printable(text)
    )


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A callback for an operation. Its bar appears on a terminal once the work has lasted a moment."""
    show_from = time.monotonic() + _PROGRESS_DELAY_SECONDS if sys.stderr.isatty() else float("inf")
    shown = None

    def update(done: int, total: int) -> None:
        nonlocal shown
        if shown is None and time.monotonic() > show_from:
            from rich.console import Console
            from rich.progress import Progress

            display = Progress(
                console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
            )
            cleanup.enter_context(display)
            shown = display, display.add_task(title)
        if shown:
            shown[0].update(shown[1], completed=done, total=total)

    with ExitStack() as cleanup:
        yield update


def _message(label: Styled, text: str) -> list[Line]:
    """On a terminal, lines break between words."""
    if not sys.stderr.isatty():
        return [[label, text]]
    room = max(shutil.get_terminal_size().columns - len(label.text), _NARROWEST_COLUMN)
    first, *rest = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False) or [""]
    return [[label, first], *(" " * len(label.text) + part for part in rest)]


def _cut(cell: Cell, room: int) -> Cell:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return cell if cell_width(cell) <= room else Styled(f"{printable(text)[: room - 1]}…", style)


def _write(stream: TextIO, lines: Iterable[Line]) -> None:
    rows = list(lines)
    if not rows:
        return
    with _reader_may_leave(stream):
        if stream.isatty() and not os.environ.get("NO_COLOR"):
            _write_in_colour(stream, [row if isinstance(row, list) else [row] for row in rows])
        else:
            stream.write("".join([f"{printable(_without_style(row))}\n" for row in rows]))
        stream.flush()


def _without_style(line: Line) -> str:
    if isinstance(line, str):
        return line
    return line.text if isinstance(line, Styled) else "".join(map(_without_style, line))


def _write_in_colour(stream: TextIO, rows: list[list[Cell]]) -> None:
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    segments = []
    for row in rows:
        for cell in row:
            text, style = (cell, "") if isinstance(cell, str) else cell
            segments.append(Segment(printable(text), Style.parse(style) if style else None))
        segments.append(Segment.line())
    Console(file=stream).print(Segments(segments), crop=False)


@contextmanager
def _reader_may_leave(stream: TextIO) -> Iterator[None]:
    """After `| head` has had enough, the command still ends with its own exit code."""
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or the flush at exit would fail again
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for a closed pipe
            raise OutputError(f"cannot print the result: {error.strerror}.") from error
