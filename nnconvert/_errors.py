"""What can go wrong for a user. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class NnconvertError(Exception):
    """The base of every error that nnconvert raises. `file` is the file at fault, where there is one."""

    file: Path | None = None

    def __str__(self) -> str:
        problem = super().__str__()
        return f"{self.file}: {problem}" if self.file else problem


class UnreadableError(NnconvertError):
    """A file is missing, damaged, past a limit, or not a model."""


class LimitError(UnreadableError):
    """A file, which may be sound, asks for more than one of `_limits` allows."""


class UnsupportedError(NnconvertError):
    """The file is sound, but what was asked cannot be done with it beyond doubt."""


class UsageError(NnconvertError):
    """An argument is wrong, or does not fit the model."""


class SeveralModelsError(UsageError):
    """A folder holds several models, where one is needed."""

    models: list[Path]


class OutputError(NnconvertError):
    """An output could not be written. Whatever was there before is untouched."""


class OutputWarning(UserWarning):
    """An output's folder holds other files that the user should know of. The command line prints it as a note."""


class MismatchError(NnconvertError):
    """A verification failed: the converted model does not compute what the original does."""


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Names `file` in errors that do not name one yet, so that parsers need not carry the path."""
    try:
        yield
    except NnconvertError as error:
        error.file = error.file or file
        raise


def truncated(what: str) -> UnreadableError:
    return UnreadableError(f"the file is cut off: it ends inside {what}. Download or copy it again.")


def damaged(problem: str) -> UnreadableError:
    return UnreadableError(f"the file is damaged: {problem}. Download or copy it again.")


def not_understood(part: str, error: Exception) -> UnreadableError:
    """For an exception of our own code or a library's, which is no evidence against the file."""
    return UnreadableError(
        f"nnconvert cannot make sense of {part} ({type(error).__name__}: {str(error)[:100]}).\n"
        "If the file opens in its own framework, the fault is nnconvert's."
    )
