"""Keeps code that is only being tried from downloading, writing, unpickling or running for ever.

It guards against accidents. It is no sandbox: the user has vouched for the code by naming it.
"""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from nnconvert._runtime.replacing import replacing

_REFUSED_EVENTS = {
    **dict.fromkeys(
        ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "urllib.Request"), "use the network"
    ),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn"), "start a program"),
    **dict.fromkeys(("os.remove", "os.rename", "os.rmdir", "os.mkdir", "shutil.rmtree", "shutil.move"), "change files"),
}
# What numpy arrays and plain containers are pickled with.
_PLAIN_DATA = {"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar", "OrderedDict", "defaultdict", "Counter"}
_PLAIN_PACKAGES = ("numpy", "collections")
_fenced = threading.local()


class RefusedError(RuntimeError):
    """No OSError, which a client would answer by trying again."""


class NoWeights(dict[Any, Any]):
    """Stands for weights that a constructor would fetch: the checkpoint replaces them anyway."""

    def __missing__(self, key: object) -> "NoWeights":
        return NoWeights()


def no_weights(*_: object, **__: object) -> NoWeights:
    return NoWeights()


def is_fenced() -> bool:
    return getattr(_fenced, "is_on", False)


@contextmanager
def fenced(folder: Path, seconds: float) -> Iterator[None]:
    """Runs in `folder`, for at most `seconds` of CPU time. An installed package may import as it likes."""
    if is_fenced():
        yield
        return
    _watch_events()
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(replacing(sys, "argv", sys.argv[:1]))
        stack.enter_context(_time_limit(seconds))
        stack.enter_context(_without_pretrained_weights())
        stack.callback(setattr, _fenced, "is_on", False)
        _fenced.is_on = True
        yield


@cache
def _watch_events() -> None:
    sys.addaudithook(_audit)  # Python cannot remove one, so it stays, idle


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        is_write = args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(args[0], int) and args[0] != os.devnull
        refused = "write a file" if is_write else None
    elif event == "pickle.find_class":
        is_plain = args[0].partition(".")[0] in _PLAIN_PACKAGES and args[1] in _PLAIN_DATA
        refused = None if is_plain else "unpickle an object"
    else:
        refused = _REFUSED_EVENTS.get(event)
    if refused and is_fenced() and not _is_importing(sys._getframe()):
        raise RefusedError(f"the code tried to {refused}, which nnconvert does not let it do while building a model")


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(_: int, frame: FrameType | None) -> None:
        if not _is_importing(frame):
            raise SystemExit(f"stopped after {seconds:g} s")  # which `except Exception` lets through

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous or signal.SIG_DFL)


@contextmanager
def _without_pretrained_weights() -> Iterator[None]:
    """`pretrained=True` stays, since it may set more than weights, as for Inception."""
    load = nn.Module.load_state_dict

    def load_if_any(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        is_idle = not isinstance(state_dict, dict) or not state_dict or any(p.is_meta for p in module.parameters())
        return nn.modules.module._IncompatibleKeys([], []) if is_idle else load(module, state_dict, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(replacing(nn.Module, "load_state_dict", load_if_any))
        for module, name in (
            ("torchvision.models._api", "load_state_dict_from_url"),
            ("timm.models._builder", "load_pretrained"),
        ):
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(replacing(sys.modules[module], name, no_weights))
        yield
