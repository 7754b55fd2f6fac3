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
    from nnconvert._forward.architectures import Architecture as Architecture
    from nnconvert._forward.built_model import ModelOrigin as ModelOrigin
    from nnconvert._forward.export import OnnxExport as OnnxExport
    from nnconvert._forward.export import OnnxPart as OnnxPart
    from nnconvert._forward.export import OnnxValue as OnnxValue
    from nnconvert._forward.proof import Changes as Changes
    from nnconvert._forward.proof import Proof as Proof
    from nnconvert._frontends.input_shape.fitting import FittingSizes as FittingSizes
    from nnconvert._model.checkpoint import Checkpoint as Checkpoint
    from nnconvert._model.dtype import DType as DType
    from nnconvert._model.module import Module as Module
    from nnconvert._model.rates import Group as Group
    from nnconvert._model.tensor import Tensor as Tensor
    from nnconvert._ops.build import Build as Build
    from nnconvert._ops.build import build as build
    from nnconvert._ops.copy import copy as copy
    from nnconvert._ops.copy.report import Copied as Copied
    from nnconvert._ops.copy.report import CopyRefusedError as CopyRefusedError
    from nnconvert._ops.copy.report import CopyReport as CopyReport
    from nnconvert._ops.copy.report import Kept as Kept
    from nnconvert._ops.diff import DiffReport as DiffReport
    from nnconvert._ops.diff import TensorDiff as TensorDiff
    from nnconvert._ops.diff import diff as diff
    from nnconvert._ops.export import export as export
    from nnconvert._ops.inspect import Inspection as Inspection
    from nnconvert._ops.inspect import ModuleInfo as ModuleInfo
    from nnconvert._ops.inspect import TensorInfo as TensorInfo
    from nnconvert._ops.inspect.adapter import Adapter as Adapter
    from nnconvert._ops.inspect.safety import Safety as Safety
    from nnconvert._ops.inspect.several import FileSummary as FileSummary
    from nnconvert._ops.inspect.several import InspectionTable as InspectionTable
    from nnconvert._ops.merge import MergeReport as MergeReport
    from nnconvert._ops.merge import merge as merge
    from nnconvert._ops.profile import LayerTime as LayerTime
    from nnconvert._ops.profile import Profile as Profile
    from nnconvert._ops.profile import profile as profile
    from nnconvert._ops.run import Run as Run
    from nnconvert._ops.run import run as run
    from nnconvert._ops.run.classes import TopClass as TopClass
    from nnconvert._ops.run.summary import OutputSummary as OutputSummary
    from nnconvert._ops.scaling import scaling as scaling
    from nnconvert._ops.shapes import LayerShapes as LayerShapes
    from nnconvert._ops.shapes import ModelShapes as ModelShapes
    from nnconvert._ops.shapes import shapes as shapes
    from nnconvert._ops.state import load_state as load_state
    from nnconvert._ops.state import save_checkpoint as save_checkpoint
    from nnconvert._ops.window_shape import WindowShape as WindowShape
    from nnconvert._ops.window_shape import window_shape as window_shape
    from nnconvert._ops.window_shape.answers import WindowAnswer as WindowAnswer
    from nnconvert._weights.export import WeightExport as WeightExport
    from nnconvert._weights.scaling.assess import Activation as Activation
    from nnconvert._weights.scaling.assess import LayerScale as LayerScale
    from nnconvert._weights.scaling.assess import Scaling as Scaling
    from nnconvert._weights.scaling.health import Finding as Finding
    from nnconvert._weights.statistics import Statistics as Statistics

_HOMES = {
    "_cli.page": ("inspect",),
    "_errors": ("MismatchError", "NnconvertError", "OutputError", "UnreadableError", "UnsupportedError", "UsageError"),
    "_formats.open": ("open",),
    "_forward.architectures": ("Architecture",),
    "_forward.built_model": ("ModelOrigin",),
    "_forward.export": ("OnnxExport", "OnnxPart", "OnnxValue"),
    "_forward.proof": ("Changes", "Proof"),
    "_frontends.input_shape.fitting": ("FittingSizes",),
    "_model.checkpoint": ("Checkpoint",),
    "_model.dtype": ("DType",),
    "_model.module": ("Module",),
    "_model.rates": ("Group",),
    "_model.tensor": ("Tensor",),
    "_ops.build": ("Build", "build"),
    "_ops.copy": ("copy",),
    "_ops.copy.report": ("Copied", "CopyRefusedError", "CopyReport", "Kept"),
    "_ops.diff": ("DiffReport", "TensorDiff", "diff"),
    "_ops.export": ("export",),
    "_ops.inspect": ("Inspection", "ModuleInfo", "TensorInfo"),
    "_ops.inspect.adapter": ("Adapter",),
    "_ops.inspect.safety": ("Safety",),
    "_ops.inspect.several": ("FileSummary", "InspectionTable"),
    "_ops.merge": ("MergeReport", "merge"),
    "_ops.profile": ("LayerTime", "Profile", "profile"),
    "_ops.run": ("Run", "run"),
    "_ops.run.classes": ("TopClass",),
    "_ops.run.summary": ("OutputSummary",),
    "_ops.scaling": ("scaling",),
    "_ops.shapes": ("LayerShapes", "ModelShapes", "shapes"),
    "_ops.state": ("load_state", "save_checkpoint"),
    "_ops.window_shape": ("WindowShape", "window_shape"),
    "_ops.window_shape.answers": ("WindowAnswer",),
    "_weights.export": ("WeightExport",),
    "_weights.scaling.assess": ("Activation", "LayerScale", "Scaling"),
    "_weights.scaling.health": ("Finding",),
    "_weights.statistics": ("Statistics",),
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
