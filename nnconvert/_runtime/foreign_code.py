"""Importing and calling code that is not ours, so that its noise and its failures stay in their place."""

import ctypes
import importlib
import importlib.util
import io
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from nnconvert._errors import NnconvertError, UsageError
from nnconvert._runtime.replacing import replacing
from nnconvert._wording import suggestion

_LONGEST_REASON = 300
# Frames from here say nothing about the user's mistake.
_LIBRARIES = {"site-packages", "dist-packages", "nnconvert", "importlib"}


class CodeError(UsageError):
    """The user's code, or torch, raised an exception."""


@contextmanager
def guarded(doing: str, advice: str = "", *, on_cpu: bool = True) -> Iterator[None]:
    """Turns any failure into one error that starts with `doing`.

    Prints and warnings are dropped, the input is empty, and with `on_cpu` what asks for a GPU gets the CPU.
    """
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(_detached_from_terminal())
            stack.enter_context(replacing(os, "_exit", sys.exit))
            if on_cpu and "torch" in sys.modules:
                from nnconvert._runtime.without_cuda import cuda_as_cpu

                stack.enter_context(cuda_as_cpu())
            yield
    except (NnconvertError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise CodeError(f"{doing} failed: {reason(error)}\n{advice}".strip()) from error


@contextmanager
def _detached_from_terminal() -> Iterator[None]:
    """The descriptors are moved too, since C code and child processes know nothing of `sys.stdout`."""
    _flush_output()
    with ExitStack() as stack:
        null = os.open(os.devnull, os.O_RDWR)
        stack.callback(os.close, null)
        for descriptor in (0, 1):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(null, descriptor)
        stack.callback(_flush_output)
        stack.enter_context(replacing(sys, "stdin", io.TextIOWrapper(io.BytesIO(), "utf-8")))
        stack.enter_context(redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", "replace")))
        yield


def _flush_output() -> None:
    if sys.__stdout__ and not sys.__stdout__.closed:
        sys.__stdout__.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def reason(error: BaseException) -> str:
    """One line: the first cause's kind and message, and the line of the user's code that raised it."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    message = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith((".py", ".ipynb")) and Path(frame.filename).name != "contextlib.py"
        if not _LIBRARIES & set(Path(frame.filename).parts)
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {message[:_LONGEST_REASON]}{place}"


def import_named(spec: str) -> Any:
    """The object that `pkg.mod:Name`, `pkg.mod.Name` or `file.py:Name` names."""
    where, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not where or not name or spec.lower().endswith(".py"):
        raise UsageError(f"{spec!r} names no class. Write pkg.mod:Name or file.py:Name.")
    allow_local_imports(Path.cwd())
    with guarded(f"importing {where}", "Install it, run this in its folder, or name its file, as in net.py:Name."):
        found = _import_file(Path(where)) if where.lower().endswith(".py") else importlib.import_module(where)
        for step in name.split("."):
            if not hasattr(found, step):
                raise UsageError(f"{where} has no {name}.{suggestion(step, dir(found))}")
            found = getattr(found, step)
    return found


def allow_local_imports(folder: Path) -> None:
    """Puts `folder` last on the path, so that a user's `utils.py` shadows no installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser()
    # The file's own name, under which its classes are pickled, unless another module has that.
    is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path.absolute())
    spec = importlib.util.spec_from_file_location(f"_{path.stem}_file" if is_taken else path.stem, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}. Check the name and the folder.")
    allow_local_imports(path.absolute().parent)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
