"""A net's dataflow: its inputs, its outputs, and the layers between them."""

from typing import NamedTuple

from nnconvert._formats.caffe.net import Layer
from nnconvert._model.module import DeclaredInput, Step


class Top(NamedTuple):
    """One state of a blob. A layer that works in place gives the blob another."""

    layer: Layer
    position: int

    @property
    def name(self) -> str:
        return self.layer.tops[self.position]


class Wiring(NamedTuple):
    inputs: list[Top]
    outputs: list[Top]
    sources: dict[Layer, list[Top]]  # of the layers that the outputs need, in running order

    def steps(self, names: dict[Layer, str]) -> tuple[Step, ...]:
        steps = [Step(None, (-1,), index if len(self.inputs) > 1 else None) for index in range(len(self.inputs))]
        step_of = {top: index for index, top in enumerate(self.inputs)}
        for layer, sources in self.sources.items():
            steps.append(Step(names[layer], tuple(step_of[top] for top in sources)))
            whole = len(steps) - 1
            for position in range(len(layer.tops)):
                if len(layer.tops) > 1:
                    steps.append(Step(None, (whole,), position))
                step_of[Top(layer, position)] = len(steps) - 1
        return (*steps, Step(None, tuple(step_of[top] for top in self.outputs)))


class WiringError(Exception):
    """Its text says why the net cannot be exported. Its weights can still be listed."""


def find_wiring(layers: list[Layer]) -> Wiring:
    sources = _sources(layers)
    outputs = _outputs(sources)
    if not outputs:
        raise WiringError("none of its layers gives an output")
    needed = set(outputs)
    needed_layers = {top.layer for top in outputs}
    for layer in reversed(layers):
        if layer in needed_layers:
            needed.update(sources[layer])
            needed_layers.update(top.layer for top in sources[layer])
    inputs = [top for layer in layers if _is_data(layer) for top in _tops(layer) if top in needed]
    running = {layer: tops for layer, tops in sources.items() if layer in needed_layers and not _is_data(layer)}
    return Wiring(inputs, outputs, running)


def declared_input(top: Top) -> DeclaredInput:
    settings, crop = top.layer.settings, top.layer.transform.get("crop_size")
    shapes = [shape.get("dim", []) for shape in settings.get("shape", ())]
    sizes = [settings.get(name) for name in ("channels", "height", "width")]
    if top.layer.type == "DummyData" and not shapes:
        shapes = list(
            map(list, zip(*(settings.get(name, ()) for name in ("num", "channels", "height", "width")), strict=False))
        )
    if top.layer.type == "MemoryData" and top.position == 0:
        shapes = [[settings.get("batch_size"), *sizes]]
    if crop and top.position == 0:
        shapes = [[None, None, crop, crop]]
    if len(shapes) != 1 and top.position >= len(shapes):
        return DeclaredInput(top.name)
    shape = shapes[min(top.position, len(shapes) - 1)]  # one shape serves every top
    return DeclaredInput(top.name, tuple(size if size and size > 0 else None for size in shape) or None)


def _is_data(layer: Layer) -> bool:
    return not layer.bottoms and not layer.blobs


def _tops(layer: Layer) -> list[Top]:
    return [Top(layer, position) for position in range(len(layer.tops))]


def _sources(layers: list[Layer]) -> dict[Layer, list[Top]]:
    latest: dict[str, Top] = {}
    sources = {}
    for layer in layers:
        if unknown := [bottom for bottom in layer.bottoms if bottom not in latest]:
            raise WiringError(f"its layer {layer.name} reads {unknown[0]!r}, which no layer before it gives")
        sources[layer] = [latest[bottom] for bottom in layer.bottoms]
        latest |= {top.name: top for top in _tops(layer)}
    return sources


def _outputs(sources: dict[Layer, list[Top]]) -> list[Top]:
    """The unread tops, and the predictions that losses read; failing those, what is silenced. In the file's order."""
    read = {top for tops in sources.values() for top in tops}
    learnt, after_a_loss = set(), set()
    found: list[Top] = []
    for layer, tops in sources.items():
        if layer.blobs or any(top.layer in learnt for top in tops):
            learnt.add(layer)
        if layer.is_loss or any(top.layer in after_a_loss for top in tops):
            predictions = [top for top in tops if top.layer in learnt] or tops[:1]
            found += [top for top in predictions if layer.is_loss and top.layer not in after_a_loss]
            after_a_loss.add(layer)
        elif not _is_data(layer):
            found += [top for top in _tops(layer) if top not in read]
    found = found or [top for layer, tops in sources.items() if not layer.tops for top in tops]
    names = dict.fromkeys(name for layer in sources for name in layer.tops)
    order = {name: position for position, name in enumerate(names)}
    return sorted(dict.fromkeys(found), key=lambda top: order[top.name])
