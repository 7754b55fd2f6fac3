"""The program, and the one place where an error becomes a message and an exit code."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from io import TextIOWrapper
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption
from typer.models import TyperPath

from nnconvert import __version__
from nnconvert._cli.help_panels import panels_by_flag
from nnconvert._cli.terminal import print_error, print_notes
from nnconvert._errors import MismatchError, NnconvertError, OutputWarning
from nnconvert._model.address import as_path

# Each is a module here, with a function named `command`.
COMMANDS = ("inspect", "export", "shapes", "copy", "merge", "diff", "scaling", "run", "profile", "build")
# Once glibc has freed a block this large, it reuses smaller ones, where it would map and fault in each chunk anew.
_REUSED_BYTES = 16 << 20


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nnconvert {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Inspect and convert neural-network model files without running their code.

    Example: nnconvert inspect model.pth
    """


class _PathOrAddress(TyperPath):
    """A plain Path would mangle an address, and show its password."""

    def coerce_path_result(self, value: str | PathLike[str]) -> Path:
        return as_path(value)


class _Command(TyperCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        panels = panels_by_flag(self.name)
        for parameter in self.params:
            if isinstance(parameter, TyperOption):
                parameter.rich_help_panel = panels.get(parameter.opts[0], parameter.rich_help_panel)
            if isinstance(parameter.type, TyperPath):
                parameter.type = _PathOrAddress()


def make_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        name="nnconvert",
        callback=_program,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        app.command(name, cls=_Command)(import_module(f"nnconvert._cli.{name}").command)
    return app


def run(arguments: list[str]) -> int:
    """Runs one command line and returns its exit code."""
    # Building only the command that was typed saves a tenth of the start-up.
    app = make_app([name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS)
    try:
        with warnings.catch_warnings(action="always", category=OutputWarning):
            warnings.showwarning = partial(_show_warning, warnings.showwarning)
            app(arguments, prog_name="nnconvert")
    except SystemExit as done:
        return int(done.code or 0)
    except NnconvertError as error:
        print_error(str(error))
        return 1 if isinstance(error, MismatchError) else 2
    except MemoryError:
        print_error("there is not enough memory for this. Free some, or take a part with --module or --match.")
        return 2
    return 0


def _show_warning(as_usual: Callable[..., None], message: Warning | str, *details: Any, **more: Any) -> None:
    if isinstance(message, OutputWarning):
        print_notes([str(message)])
    else:
        as_usual(message, *details, **more)


def _hang_up(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # the terminal and the shell each send one, and the clean-up must finish
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written outputs are removed
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _hang_up)
    # For a closed stream Python gives None, and the next file to be opened would get its descriptor.
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    bytes(_REUSED_BYTES)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would spin on the cores that ours need
    code = run(sys.argv[1:])
    gc.freeze()  # spares the search for cycles at exit, which takes long once torch is loaded
    sys.exit(code)
