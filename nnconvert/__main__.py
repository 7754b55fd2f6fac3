"""The process around the command line. It spares the interpreter work that a short run has no use for."""

import atexit
import gc
import os
import sys
from contextlib import suppress

# Nearly all that a command makes lives to its end, so the default of 700 only wastes time.
_OBJECTS_BETWEEN_COLLECTIONS = 500_000
# Code that these run may leave files open, which only a full shutdown flushes.
_CODE_FLAGS = ("--model", "--code", "--trust-code")


def _exit_without_teardown(codes: list[int]) -> None:
    """Taking every module apart costs a short command 7% of its time, and half a second once torch is loaded."""
    with suppress(OSError, ValueError):  # Python's own exit reports a stream that cannot be flushed
        sys.stdout.flush()
        sys.stderr.flush()
        for code in codes:
            os._exit(code)


def _run() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from nnconvert._cli import app

    app.main()


def main() -> None:
    """For the `nnconvert` script alone, which owns its process. A program that calls runpy goes on afterwards."""
    codes: list[int] = []
    if not any(word.startswith(_CODE_FLAGS) for word in sys.argv):
        atexit.register(_exit_without_teardown, codes)  # the first to be registered runs last
    try:
        _run()
    except SystemExit as done:
        codes.append(int(done.code or 0))
        raise


if __name__ == "__main__":
    _run()
