"""A quiet onnxruntime session that says where it really runs."""

import ctypes
import io
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from nnconvert._errors import UsageError
from nnconvert._model.arrays import Array, numpy_dtype
from nnconvert._model.dtype import BY_NAME, BY_ONNX
from nnconvert._runtime.ort_errors import OrtError, translated
from nnconvert._wording import fallback_note

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_NO_LIBRARIES = "onnxruntime could not load its CUDA and cuDNN libraries"
# Types that numpy has only through ml_dtypes. onnxruntime refuses such arrays, or gives their bits as integers.
_FOREIGN_TYPE = re.compile(r"tensor\((bfloat16|float8)")


class Session:
    """`device` is 'cpu' or 'cuda', whichever is really used; `provider` is onnxruntime's name for it.

    On 'auto', a GPU that fails to load the model or in its first run gives way to the CPU, and `notes` says why. So the
    file has to last until that run.
    """

    def __init__(
        self,
        path: Path,
        device: str = "cpu",
        *,
        optimise: bool = True,
        for_few_runs: bool = False,
        profile_prefix: Path | None = None,
    ) -> None:
        """Without `optimise` no nodes are fused; `for_few_runs` it loads sooner, holds less and runs a little slower.

        With `profile_prefix`, `end_profiling` gives the path of a trace.
        """
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(not for_few_runs)))
        options.add_session_config_entry("session.disable_prepacking", str(int(for_few_runs)))
        options.enable_cpu_mem_arena = not for_few_runs
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        self._path, self._options = path, options
        self.notes: list[str] = []
        self._session = self._start(check_device(device))
        self.may_fall_back = device == "auto" and self.device == "cuda"
        self.inputs, self.outputs = self._session.get_inputs(), self._session.get_outputs()

    @property
    def provider(self) -> str:
        return str(self._session.get_providers()[0])

    @property
    def device(self) -> str:
        return "cuda" if self.provider == _CUDA else "cpu"

    def run(self, inputs: Sequence[Array], outputs: Sequence[str] | None = None) -> list[Array]:
        """Takes the inputs in their declared order and dtypes; gives the named outputs, or all."""
        try:
            results = _run(self._session, inputs, outputs)
        except OrtError as error:  # cuDNN and the kernels are loaded only now
            if not self.may_fall_back:
                raise
            on_cpu = _on_cpu(self._path, self._options)
            results = _run(on_cpu, inputs, outputs)  # if this fails too, the GPU is not at fault
            self._session = on_cpu
            self.notes.append(fallback_note(error.reason))
        self.may_fall_back = False
        return results

    def _start(self, device: str) -> Any:
        if device == "cpu":
            return _on_cpu(self._path, self._options)
        try:
            session = _on_gpu(self._path, self._options)
        except OrtError as error:
            if device == "cuda":
                raise
            self.notes.append(fallback_note(error.reason))
            return _on_cpu(self._path, self._options)
        if session.get_providers()[0] != _CUDA:
            if device == "cuda":
                raise _no_gpu(_NO_LIBRARIES)
            self.notes.append(fallback_note(_NO_LIBRARIES))
        return session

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
    status = driver.cuInit(0)
    return f"the NVIDIA driver finds no usable GPU ({_driver_reason(driver, status)})" if status else None


def _driver_reason(driver: Any, status: int) -> str:
    text = ctypes.c_char_p()
    with suppress(AttributeError):
        driver.cuGetErrorString(status, ctypes.byref(text))
    return f"CUDA error {status}: {text.value.decode(errors='replace')}" if text.value else f"CUDA error {status}"


def _on_cpu(path: Path, options: Any) -> Any:
    with translated("load"):
        return onnxruntime.InferenceSession(path, options, [_CPU], enable_fallback=False)


def _on_gpu(path: Path, options: Any) -> Any:
    with translated("load"), redirect_stdout(io.StringIO()):  # its banners would corrupt --json
        onnxruntime.preload_dlls()  # finds the libraries that torch's wheels ship
        # TF32 keeps 10 bits of a float32, which no comparison with the CPU survives.
        return onnxruntime.InferenceSession(path, options, [(_CUDA, {"use_tf32": 0}), _CPU], enable_fallback=False)


def _run(session: Any, inputs: Sequence[Array], outputs: Sequence[str] | None) -> list[Array]:
    feed = {declared.name: array for declared, array in zip(session.get_inputs(), inputs, strict=True)}
    with translated("run"):
        if not any(_FOREIGN_TYPE.match(value.type) for value in (*session.get_inputs(), *session.get_outputs())):
            return list(session.run(outputs, feed))
        values = {name: _ort_value(array) for name, array in feed.items()}
        return list(map(_array, session.run_with_ort_values(outputs, values)))


def _ort_value(array: Array) -> Any:
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.copy(), BY_NAME[array.dtype.name].onnx)


def _array(value: Any) -> Array:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, numpy_dtype(BY_ONNX[value.element_type()])).reshape(value.shape())


def _no_gpu(problem: str) -> UsageError:
    return UsageError(f"--device cuda needs a working GPU, and {problem}. Use --device cpu or auto.")
