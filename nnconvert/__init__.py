"""Inspect and convert neural-network model files without running their code.

The names here are the whole public API. Each is imported when it is first used, so `import nnconvert` stays light.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from nnconvert._cli.page import inspect as inspect
    from nnconvert._errors import MismatchError as MismatchError
    from nnconvert._errors import NnconvertError as NnconvertError
    from nnconvert._errors import OutputError as OutputError
    from nnconvert._errors import UnreadableError as UnreadableError
    from nnconvert._errors import UnsupportedError as UnsupportedError
    from nnconvert._errors import UsageError as UsageError
    from nnconvert._formats.open import open as open
    from nnconvert._forward.export import OnnxExport as OnnxExport
    from nnconvert._model.checkpoint import Checkpoint as Checkpoint
    from nnconvert._model.module import Module as Module
    from nnconvert._model.tensor import Tensor as Tensor
    from nnconvert._ops.build import Build as Build
    from nnconvert._ops.build import build as build
    from nnconvert._ops.copy import copy as copy
    from nnconvert._ops.copy.report import CopyRefusedError as CopyRefusedError
    from nnconvert._ops.copy.report import CopyReport as CopyReport
    from nnconvert._ops.diff import DiffReport as DiffReport
    from nnconvert._ops.diff import diff as diff
    from nnconvert._ops.export import export as export
    from nnconvert._ops.inspect import Inspection as Inspection
    from nnconvert._ops.inspect.adapter import Adapter as Adapter
    from nnconvert._ops.inspect.safety import Safety as Safety
    from nnconvert._ops.inspect.several import FileSummary as FileSummary
    from nnconvert._ops.inspect.several import InspectionTable as InspectionTable
    from nnconvert._ops.profile import Profile as Profile
    from nnconvert._ops.profile import profile as profile
    from nnconvert._ops.run import Run as Run
    from nnconvert._ops.run import run as run
    from nnconvert._ops.run.classes import TopClass as TopClass
    from nnconvert._ops.scaling import scaling as scaling
    from nnconvert._ops.shapes import ModelShapes as ModelShapes
    from nnconvert._ops.shapes import shapes as shapes
    from nnconvert._ops.state import load_state as load_state
    from nnconvert._ops.state import save_checkpoint as save_checkpoint
    from nnconvert._ops.window_shape import WindowShape as WindowShape
    from nnconvert._ops.window_shape import window_shape as window_shape
    from nnconvert._weights.export import WeightExport as WeightExport
    from nnconvert._weights.scaling.assess import Scaling as Scaling

_HOMES = {
    "_errors": ("MismatchError", "NnconvertError", "OutputError", "UnreadableError", "UnsupportedError", "UsageError"),
    "_model.checkpoint": ("Checkpoint",),
    "_model.module": ("Module",),
    "_model.tensor": ("Tensor",),
    "_ops.build": ("Build", "build"),
    "_ops.copy": ("copy",),
    "_ops.copy.report": ("CopyRefusedError", "CopyReport"),
    "_ops.diff": ("DiffReport", "diff"),
    "_ops.export": ("export",),
    "_forward.export": ("OnnxExport",),
    "_weights.export": ("WeightExport",),
    "_ops.inspect": ("Inspection",),
    "_ops.inspect.adapter": ("Adapter",),
    "_ops.inspect.safety": ("Safety",),
    "_ops.inspect.several": ("FileSummary", "InspectionTable"),
    "_cli.page": ("inspect",),
    "_formats.open": ("open",),
    "_ops.profile": ("Profile", "profile"),
    "_ops.run": ("Run", "run"),
    "_ops.run.classes": ("TopClass",),
    "_ops.scaling": ("scaling",),
    "_weights.scaling.assess": ("Scaling",),
    "_ops.shapes": ("ModelShapes", "shapes"),
    "_ops.state": ("load_state", "save_checkpoint"),
    "_ops.window_shape": ("WindowShape", "window_shape"),
}

if not _typing.TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(_importlib.import_module(f"nnconvert.{home}"), name)
        raise AttributeError(f"module 'nnconvert' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
