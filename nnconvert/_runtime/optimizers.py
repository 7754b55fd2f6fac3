"""The libraries that rewrite a whole ONNX model, and run onnxruntime to do so."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import onnx

from nnconvert._errors import NnconvertError, UnsupportedError
from nnconvert._model.arrays import Array
from nnconvert._runtime.quiet import quiet


def slim(model: onnx.ModelProto) -> onnx.ModelProto:
    """By onnxslim, which leaves the fewest nodes. Where that fails, by onnxscript's optimizer."""
    import onnxslim

    with suppress(UnsupportedError), _reported("onnxslim", "--simplify"):
        slimmed: onnx.ModelProto = onnxslim.slim(copy.deepcopy(model))
        return slimmed
    from onnxscript.optimizer import optimize

    with _reported("onnxscript's optimizer", "--simplify"):
        return optimize(model)


def quantize_activations(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], feeds: Iterator[Mapping[str, Array]], per_channel: bool
) -> onnx.ModelProto:
    """With QuantizeLinear and DequantizeLinear around each of `nodes`."""
    from onnxruntime.quantization import QuantType, quantize_static

    with _reported("onnxruntime's quantizer", "--calibrate"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantize_static(
            model,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=list({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=per_channel,
            activation_type=QuantType.QUInt8,  # with signed ones, a product that gives floats finds no int8 kernel
            reduce_range=True,  # 7 bits for the weights: on x86 without VNNI, sums of 8 overflow
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        )
        return onnx.load(path)


@contextmanager
def _reported(library: str, flag: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (MemoryError, OSError, NnconvertError):
        raise
    except Exception as error:  # these libraries raise plain exceptions of every kind
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise UnsupportedError(f"{library} fails on this model ({reason}). Leave out {flag}.") from error
