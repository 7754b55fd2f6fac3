"""Times any other model in onnxruntime, with no nodes fused, so that each keeps its layer's name."""

import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from nnconvert._formats.write.onnx import node_names
from nnconvert._forward.forward import Forward, OnnxRequest
from nnconvert._forward.runnable import runnable_onnx
from nnconvert._model.random_inputs import random_inputs
from nnconvert._ops.profile.measurement import WARM_UP_RUNS, Measurement, graph_multiply_adds, medians, repeat
from nnconvert._progress import Progress
from nnconvert._runtime.session import Session, check_device

_KERNEL_SUFFIX = "_kernel_time"


def measure_in_onnxruntime(
    forward: Forward, request: OnnxRequest, device: str, runs: int | None, progress: Progress | None
) -> Measurement:
    check_device(device)
    with (
        runnable_onnx(forward, request) as (path, model),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # a failed run leaves its trace open
    ):
        plain = Session(path, device, optimise=False)
        inputs = random_inputs(model.inputs)
        if device == "auto" and plain.device == "cuda":
            plain.run(inputs)  # settles the device, for both sessions
        traced = Session(path, plain.device, optimise=False, profile_prefix=Path(folder, "trace"))
        wholes = []
        for _ in repeat(runs, progress):
            start = time.perf_counter()
            plain.run(inputs)
            wholes.append({"": time.perf_counter() - start})
            traced.run(inputs)
        events = json.loads(traced.end_profiling().read_bytes())

    graph = model.graph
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
        input_shapes=[port.shape for port in model.inputs],
        runs=len(wholes) - WARM_UP_RUNS,
        forward=medians(wholes)[""],
        backward=None,
        types=types,
        layer_forward=medians(turns[:-1]),
        layer_backward={},
        multiply_adds=graph_multiply_adds(graph) if graph else {},
        notes=notes if plain.device == "cuda" else plain.notes,
    )
