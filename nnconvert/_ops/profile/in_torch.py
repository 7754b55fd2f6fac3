"""Times a PyTorch model in torch itself: rebuilt from its stored layers, or made by the user's code."""

from functools import partial

from nnconvert._forward.forward import TorchModel
from nnconvert._ops.profile.measurement import WARM_UP_RUNS, Measurement, graph_multiply_adds, medians, repeat
from nnconvert._progress import Progress
from nnconvert._runtime.foreign_code import guarded
from nnconvert._runtime.timing import Timer, asks_for_gpu
from nnconvert._runtime.torch_device import torch_device


def measure_in_torch(
    given: TorchModel, device: str, backward: bool, runs: int | None, progress: Progress | None
) -> Measurement:
    notes = list(given.notes)
    place = torch_device(device, notes)
    call, inputs, graph = given.examples.call, given.examples.tensors, given.graph
    redirects = place.type == "cpu" and graph is None and asks_for_gpu(call, inputs)
    running = partial(guarded, "running the model in PyTorch", on_cpu=redirects)
    with running():
        timer = Timer(call, inputs, place, backward)
        multiply_adds = graph_multiply_adds(graph) if graph else timer.multiply_adds()
    wholes, parts = [], []
    for _ in repeat(runs, progress):  # outside the guard, which takes over stdout
        with running():  # in turns, so that a change in the machine's load touches both alike
            wholes.append(timer.whole())
            parts.append(timer.by_layer())
    forward = medians([part.forward for part in parts])
    parents = {name[:at] for name in forward for at, mark in enumerate(name) if mark == "."}
    modules = dict(call.module.named_modules())
    leaves = [name for name in forward if name not in parents and (name or len(forward) == 1)]
    return Measurement(
        engine="torch",
        device=place.type,
        input_shapes=[tuple(tensor.shape) for tensor in inputs],
        runs=len(wholes) - WARM_UP_RUNS,
        forward=medians([whole.forward for whole in wholes])[""],
        backward=medians([whole.backward for whole in wholes]).get(""),
        types={name: type(modules[name]).__name__ for name in leaves},
        layer_forward=forward,
        layer_backward=medians([part.backward for part in parts]),
        multiply_adds=multiply_adds,
        notes=notes,
    )
