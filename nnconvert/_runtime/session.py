"""A quiet onnxruntime session that says where it really runs."""

import ctypes
import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.dtype import BY_NAME, BY_ONNX

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
# The status code, source path and C++ signature that onnxruntime puts before and inside its messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h):\d+ (?:[\w:<>&* ]+\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)
# Types that numpy has only through ml_dtypes. onnxruntime refuses such arrays, or gives their bits as integers.
_FOREIGN_TYPE = re.compile(r"tensor\((bfloat16|float8)")


class Session:
    """`device` is 'cpu' or 'cuda', whichever is really used; `provider` is onnxruntime's name for it."""

    def __init__(
        self,
        path: Path,
        device: str = "cpu",
        *,
        optimise: bool = True,
        prepack: bool = True,
        profile_prefix: Path | None = None,
    ) -> None:
        """Without `optimise` no nodes are fused; without `prepack` it loads faster and runs a little slower.

        With `profile_prefix`, `end_profiling` gives the path of a trace.
        """
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_prepacking", str(int(not prepack)))
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        self._session = _start(path, options, check_device(device))
        self.provider: str = self._session.get_providers()[0]
        self.device = "cuda" if self.provider == _CUDA else "cpu"
        if device == "cuda" and self.device != "cuda":
            raise _no_gpu("onnxruntime could not load its CUDA and cuDNN libraries")
        self.inputs, self.outputs = self._session.get_inputs(), self._session.get_outputs()

    def run(self, inputs: Sequence[Array], outputs: Sequence[str] | None = None) -> list[Array]:
        """Takes the inputs in their declared order and dtypes; gives the named outputs, or all."""
        feed = {declared.name: array for declared, array in zip(self.inputs, inputs, strict=True)}
        with _translated("run"):
            if not any(_FOREIGN_TYPE.match(value.type) for value in (*self.inputs, *self.outputs)):
                return list(self._session.run(outputs, feed))
            values = {name: _ort_value(array) for name, array in feed.items()}
            return list(map(_array, self._session.run_with_ort_values(outputs, values)))

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


def check_device(device: str) -> str:
    """Refuses, before any long work, a device that cannot be had. 'auto' becomes 'cpu' where there is no GPU."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"the device is auto, cpu or cuda, not {device!r}.")
    problem = None if device == "cpu" else gpu_problem()
    if problem and device == "cuda":
        raise _no_gpu(problem)
    return "cpu" if problem else device


@cache
def gpu_problem() -> str | None:
    """Why CUDA cannot work here, if so. onnxruntime lists its CUDA provider even with no GPU, so ask the driver."""
    if _CUDA not in onnxruntime.get_available_providers():
        return "this onnxruntime is built without CUDA (uninstall it, then install onnxruntime-gpu)"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    return "the NVIDIA driver finds no usable GPU" if driver.cuInit(0) else None


def _start(path: Path, options: Any, device: str) -> Any:
    if device == "cpu":
        with _translated("load"):
            return onnxruntime.InferenceSession(path, options, [_CPU], enable_fallback=False)
    try:
        with _translated("load"), redirect_stdout(io.StringIO()):  # its banners would corrupt --json
            onnxruntime.preload_dlls()  # finds the libraries that torch's wheels ship
            # TF32 keeps 10 bits of a float32, which no comparison with the CPU survives.
            return onnxruntime.InferenceSession(path, options, [(_CUDA, {"use_tf32": 0}), _CPU], enable_fallback=False)
    except UnsupportedError:
        if device == "cuda":
            raise
        return _start(path, options, "cpu")


def _ort_value(array: Array) -> Any:
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.copy(), BY_NAME[array.dtype.name].onnx)


def _array(value: Any) -> Array:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, numpy_dtype(BY_ONNX[value.element_type()])).reshape(value.shape())


def _no_gpu(problem: str) -> UsageError:
    return UsageError(f"--device cuda needs a working GPU, and {problem}. Use --device cpu or auto.")


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no base of their own
        reason = " ".join(_NOISE.sub("", str(error)).split())[:400]
        raise UnsupportedError(f"onnxruntime cannot {action} the model: {reason}") from error
