"""The exporters for a library's model: a trace where that is as good, since torch.export takes ten times as long."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from nnconvert._errors import UnsupportedError
from nnconvert._runtime.call import Call
from nnconvert._runtime.dataflow import reading_line
from nnconvert._runtime.dynamic_axes import Place
from nnconvert._runtime.examples import Examples
from nnconvert._runtime.hub.calls import ModelCall
from nnconvert._runtime.hub.experts import each_expert_in_turn
from nnconvert._runtime.hub.inputs import setting
from nnconvert._runtime.hub.tied import tie_embeddings
from nnconvert._runtime.torch_export import (
    Capture,
    Exporter,
    by_torch_export,
    dynamic_shapes,
    size_bounds,
    traced,
    with_taps,
)

# What all of transformers' models share. It asks whether a length is 0 or 1, or equals another, which is verified.
# While it is traced it reads no mask.
_SHARED_CODE = ("masking_utils.py", "sdpa_attention.py", "cache_utils.py")
_COUNTING = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "If")
_EXPERTS = "transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS"
_MASKS = "transformers.masking_utils"


def library_exporters(examples: Examples, value_reads: Sequence[str], are_axes_listed: bool) -> list[Exporter]:
    """In the order in which to try them. `value_reads` are the lines at which a plain run read a tensor's values."""

    def is_spatial(place: Place) -> bool:
        return examples.ports[place[0]].axes[place[1]] in ("height", "width")

    def branches_show(free: Sequence[Place]) -> bool:
        """Code asks whether a picture's side is a multiple, which odd sizes show. Of a length it asks for limits."""
        return all(place[1] == 0 or is_spatial(place) for place in free)

    def thorough(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
        if any(map(is_spatial, free)) and not are_axes_listed:
            raise UnsupportedError("torch.export takes minutes over a height and width. --dynamic 0,2,3 tries it.")
        return (_by_transformers if isinstance(call, ModelCall) else by_torch_export)(call, inputs, free, opset)

    if any(not line.startswith(_SHARED_CODE) for line in value_reads):
        return [partial(_by_tracing, lambda free: False), thorough]
    exporters: list[Exporter] = [partial(_by_tracing, branches_show), thorough]
    has_length = any(isinstance(a, str) for port in examples.ports if len(port.axes) < 4 for a in port.axes[1:])
    return [*exporters, partial(_by_tracing, lambda free: True)] if has_length else exporters


def _by_tracing(
    may_branch: Callable[[Sequence[Place]], bool],
    call: Call,
    inputs: Sequence[torch.Tensor],
    free: Sequence[Place],
    opset: int,
) -> Capture:
    """A trace holds at every size unless Python has looked at a size or a value, of which the tracer warns."""

    def judge(warning: Warning | str, category: type[Warning], *_: Any) -> None:
        is_read = category.__name__ == "TracerWarning" and "registered as constants" not in str(warning)
        if is_read and (line := reading_line()) and not line.startswith(_SHARED_CODE):
            reads.append(line)

    reads: list[str] = []
    module, taps = with_taps(call)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="always"))
        warnings.showwarning = judge  # type: ignore[assignment]
        if isinstance(call, ModelCall):
            stack.enter_context(_traceable(call.module.config))
        model = traced(module, inputs, free, opset)
    if reads and not may_branch(free):
        raise UnsupportedError(
            f"torch cannot export the model, which decides by a tensor in Python ({reads[0]}). "
            "Try a part of it, with --take-output."
        )
    tie_embeddings(model.graph)
    return Capture(model, taps, {}, not any(node.op_type in _COUNTING for node in model.graph))


@contextmanager
def _traceable(config: Any) -> Iterator[None]:
    # Told nothing of an export, the library leaves out a window's mask for an input that is shorter than the window.
    has_window = bool(setting(config, "sliding_window") or setting(config, "attention_chunk_size"))
    with (
        mock.patch(f"{_EXPERTS}.get_interface", return_value=each_expert_in_turn),
        mock.patch(f"{_MASKS}.is_torchdynamo_exporting", return_value=has_window),
        # Each row is one text, and the tracer lacks an operator of the search for several.
        mock.patch(f"{_MASKS}.find_packed_sequence_indices", return_value=None),
    ):
        yield


class _ByKeyword(nn.Module):
    def __init__(self, inner: nn.Module, config: Any) -> None:
        super().__init__()
        self.inner, self.config, self.training = inner, config, False

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.inner(*inputs.values())


def _by_transformers(call: Call, inputs: Sequence[torch.Tensor], free: Sequence[Place], opset: int) -> Capture:
    """Its exporter is torch's, with mends for what that gets wrong, such as a row that is padded on the left."""
    from transformers.exporters.configs import OnnxConfig
    from transformers.exporters.exporter_dynamo import DynamoExporter
    from transformers.exporters.exporter_onnx import OnnxExporter

    programs = []

    class KeepingProgram(DynamoExporter):
        """The step before ONNX, whose result alone tells for which sizes the graph holds."""

        def export_program(self, *args: Any, **kwargs: Any) -> Any:
            programs.append(super().export_program(*args, **kwargs))
            return programs[0]

    class Whole(OnnxExporter, KeepingProgram):
        pass

    module, taps = with_taps(call)
    named = {f"input{position}": tensor for position, tensor in enumerate(inputs)}
    config = OnnxConfig(opset_version=opset, dynamic_shapes=dict(zip(named, dynamic_shapes(inputs, free), strict=True)))
    wrapper: Any = _ByKeyword(module, call.module.config)
    model, _ = Whole().export_program(wrapper, named, config)  # type: ignore[no-untyped-call]
    return Capture(model, taps, size_bounds(model, programs[0][0]))
