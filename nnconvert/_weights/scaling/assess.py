"""The learning-rate scales that a file records, and the health of its tensors, as one result."""

from collections.abc import Iterator
from dataclasses import dataclass

from nnconvert._model.brief import brief
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.module import join
from nnconvert._model.rates import Group, Rates
from nnconvert._model.tensor import Shape
from nnconvert._weights.scaling.health import Finding, examine
from nnconvert._weights.scaling.roles import classify
from nnconvert._weights.statistics import Statistics
from nnconvert._wording import listing


@dataclass(frozen=True)
class Activation:
    name: str
    shape: Shape
    statistics: Statistics
    gain: float | None  # of a convolution or a Linear: its output's rms over its input's


@brief
@dataclass(frozen=True)
class LayerScale:
    """A scale multiplies the learning rate (in PyTorch, the optimizer's largest); 0 is frozen and None unknown."""

    name: str
    type: str
    scale_w: float | None
    scale_b: float | None
    statistics: dict[str, Statistics]  # of its own tensors, by their last name


@brief
@dataclass(frozen=True)
class Scaling:
    layerwise_scaled: bool
    recorded: bool
    reason: str  # what the two above rest on, in words
    layers: list[LayerScale]
    groups: list[Group]
    findings: list[Finding]
    notes: list[str]
    activations: list[Activation] | None = None  # in running order; only if asked for

    @property
    def verdict(self) -> str:
        return "yes" if self.layerwise_scaled else "no" if self.recorded else "not recorded"

    @property
    def layers_of_note(self) -> list[LayerScale]:
        """The frozen layers, and those with a scale other than 1 where no group shows it."""
        if self.groups:
            return [layer for layer in self.layers if 0 in (layer.scale_w, layer.scale_b)]
        return [layer for layer in self.layers if {layer.scale_w, layer.scale_b} - {None, 1}]


def assess(checkpoint: Checkpoint, statistics: dict[str, Statistics]) -> Scaling:
    """`statistics` are those of `outputs_first(checkpoint)`."""
    contents = checkpoint.contents
    records = contents.read_rates(checkpoint) if contents.read_rates else []
    findings, notes = examine(classify(checkpoint, statistics))
    if unread := [name for name, tensor in checkpoint.tensors.items() if tensor.numel and name not in statistics]:
        notes.append(f"not checked, as they are packed, too large to expand or without values: {listing(unread, 3)}")
    return Scaling(
        layerwise_scaled=any(rates.is_scaled for rates in records),
        recorded=bool(records),
        reason="; ".join(dict.fromkeys(rates.reason for rates in records)) or contents.why_no_rates,
        layers=list(_layers(checkpoint, statistics, records)),
        groups=[group for rates in records for group in rates.groups],
        findings=findings,
        notes=[*(note for rates in records for note in rates.notes), *notes],
    )


def _layers(checkpoint: Checkpoint, statistics: dict[str, Statistics], records: list[Rates]) -> Iterator[LayerScale]:
    """The leaves, and the containers that have tensors of their own."""
    by_tensor = {name: scale for rates in records for name, scale in rates.tensors.items()}
    by_layer = {name: scales for rates in records for name, scales in rates.layers.items()}
    for path, module in checkpoint.named_modules():
        names = {leaf: name for leaf in module.own_tensors() if (name := join(path, leaf)) in checkpoint.tensors}
        if not path and names and checkpoint.contents.is_exported_graph:
            yield from _nameless_layers(checkpoint, list(names), statistics)
        elif names or (module.class_name and not module.children and not module.own_tensors()):
            trained = {leaf: by_tensor.get(name) for leaf, name in names.items() if leaf in module.parameters}
            scales = by_layer.get(path) or (
                _agreed([scale for leaf, scale in trained.items() if "bias" not in leaf]),
                _agreed([scale for leaf, scale in trained.items() if "bias" in leaf]),
            )
            own = {leaf: statistics[name] for leaf, name in names.items() if name in statistics}
            yield LayerScale(path, module.type, *scales, own)


def _nameless_layers(
    checkpoint: Checkpoint, names: list[str], statistics: dict[str, Statistics]
) -> Iterator[LayerScale]:
    """An exporter's names show no layers. Each matrix is one, under its own name, with the vectors that follow it."""
    groups: list[list[str]] = []
    for name in names:
        if not groups or len(checkpoint.tensors[name].shape) > 1:
            groups.append([])
        groups[-1].append(name)
    for group in groups:
        own = {name: statistics[name] for name in group if name in statistics}
        yield LayerScale(group[0] if len(groups) > 1 else "", "", None, None, own)


def _agreed(scales: list[float | None]) -> float | None:
    return scales[0] if len(set(scales)) == 1 else None
