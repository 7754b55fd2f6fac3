"""Keeps libraries from talking to the user."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


@contextmanager
def quiet() -> Iterator[None]:
    """They talk through logging, through print, and from C++ straight to the descriptors."""
    sys.stdout.flush()
    sys.stderr.flush()
    level, saved = logging.root.manager.disable, {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    logging.disable()
    try:
        with Path(os.devnull).open("wb") as nowhere, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        logging.disable(level)
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
