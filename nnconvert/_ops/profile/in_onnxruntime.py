"""Times any other model in onnxruntime, with no nodes fused, so that each keeps its layer's name."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nnconvert._formats.write.onnx import node_names
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.runnable import runnable_onnx
from nnconvert._forward.trials import random_inputs
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.tensor import Shape
from nnconvert._ops.profile.measurement import WARM_UP_RUNS, Measurement, graph_multiply_adds, medians, repeat
from nnconvert._progress import Progress
from nnconvert._runtime.session import Session, check_device

_KERNEL_SUFFIX = "_kernel_time"


def measure_in_onnxruntime(
    checkpoint: Checkpoint,
    code: ModelCode,
    shapes: Sequence[Shape] | None,
    device: str,
    runs: int | None,
    progress: Progress | None,
) -> Measurement:
    check_device(device)
    with (
        runnable_onnx(checkpoint, shapes, code, usage="profile {}") as runnable,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # a failed run leaves its trace open
    ):
        plain = Session(runnable.path, device, optimise=False)
        traced = Session(runnable.path, device, optimise=False, profile_prefix=Path(folder, "trace"))
        inputs = random_inputs(runnable.inputs, [port.shape for port in runnable.inputs])
        wholes = []
        for _ in repeat(runs, progress):
            start = time.perf_counter()
            plain.run(inputs)
            wholes.append({"": time.perf_counter() - start})
            traced.run(inputs)
        events = json.loads(traced.end_profiling().read_bytes())

    graph = runnable.graph
    layer_of = dict(zip(node_names(graph), (node.layer for node in graph.nodes), strict=True)) if graph else {}
    types = {layer.name: layer.module.type for layer in graph.layers} if graph else {}
    turns: list[dict[str, float]] = [defaultdict(float)]
    for event in events:
        if event["name"] == "model_run":  # written when a run ends
            turns.append(defaultdict(float))
        elif event["name"].endswith(_KERNEL_SUFFIX):
            node = event["name"].removesuffix(_KERNEL_SUFFIX)
            turns[-1][layer_of.get(node, node)] += event["dur"] / 1e6
            if not graph:
                types[node] = event["args"]["op_name"]
    notes = ["on a GPU, onnxruntime times each kernel's launch; only the total waits for the GPU"]
    return Measurement(
        engine="onnxruntime",
        device=plain.device,
        input_shapes=[port.shape for port in runnable.inputs],
        runs=len(wholes) - WARM_UP_RUNS,
        forward=medians(wholes)[""],
        backward=None,
        types=types,
        layer_forward=medians(turns[:-1]),
        layer_backward={},
        multiply_adds=graph_multiply_adds(graph) if graph else {},
        notes=notes if plain.device == "cuda" else [],
    )
