"""Decides which tensor of SRC fills which of DST, and why the others stay open."""

from collections.abc import Iterable
from typing import NamedTuple

from nnconvert._model.names import in_model_order, without_wrappers
from nnconvert._model.tensor import Shape, find_ties
from nnconvert._weights.pairing.layers import ROLES, LayerWeights, grouped, layers_of
from nnconvert._weights.pairing.names import comparable_names, renumbered
from nnconvert._weights.pairing.structure import MOST_CANDIDATES, is_reordered, match_layers, nearest_candidates
from nnconvert._weights.pairing.weights import Weight, adapted, shape_misfit

# In trials, different networks shared up to a third of their layers by chance, and true pairs over 80%.
_LEAST_COVERAGE = 0.75


class Pair(NamedTuple):
    source: Weight
    target: Weight
    how: str
    axes: Shape | None = None  # from a map
    parts: tuple["Pair", ...] = ()  # where the target is filled slice by slice, those pairs in order

    @property
    def pieces(self) -> tuple["Pair", ...]:
        return self.parts or (self,)

    @property
    def users_axes(self) -> Shape | None:
        """From a map, or else from --transpose or --permute."""
        return self.axes or self.source.axes or self.target.axes


class Plan:
    def __init__(self, sources: list[Weight], targets: list[Weight]) -> None:
        self.pairs: dict[Weight, Pair] = {}  # by target
        self.reasons: dict[Weight, str] = {}
        self.closed: set[Weight] = set()  # targets that the map has had its say about
        self._namesakes: set[Weight] = set()  # on both sides, whether they fit or not
        self._untrusted: dict[LayerWeights, list[LayerWeights]] = {}
        self.set_weights(sources, targets)

    def set_weights(self, sources: list[Weight], targets: list[Weight]) -> None:
        self.sources, self.targets = sources, targets
        self.source_layers = layers_of(weight for weight in sources if not weight.is_constant)
        self.target_layers = layers_of(weight for weight in targets if not weight.is_constant)

    def unused(self) -> list[Weight]:
        used = {piece.source.whole for pair in self.pairs.values() for piece in pair.pieces}
        return [source for source in self.sources if source not in used]

    def add(self, pairs: Iterable[Pair]) -> bool:
        """Adds all of a layer's pairs, or none."""
        misfits = {pair: next(filter(None, map(_misfit, pair.pieces)), None) for pair in pairs}
        culprit = next((pair for pair, misfit in misfits.items() if misfit and not pair.target.is_counter), None)
        for pair, misfit in misfits.items():
            if misfit:
                self.reasons[pair.target] = misfit
            elif culprit:
                self.reasons[pair.target] = f"it stays with {culprit.target.name}"
            else:
                self.pairs[pair.target] = pair
        return culprit is None

    def pair_by_name(self, *, strictly: bool) -> None:
        """`strictly` takes names at their word: it neither doubts their numbers nor swaps one prefix for another."""
        sources, targets = ({w.alias: w for w in side} for side in (self.sources, self.targets))
        first, second = comparable_names(sources, targets, strictly=strictly)
        doubtful = set() if strictly else renumbered(first, second) | self._reordered(first, second)
        unused = set(self.unused())
        pairs = {}
        for name in first.keys() & second.keys():
            source, target = sources[first[name]], targets[second[name]]
            if source not in unused or not self._is_open(target):
                continue
            if name in doubtful:
                self.reasons[target] = "SRC has this name, but numbers its layers otherwise; --by name trusts it"
            else:
                pairs[target] = Pair(source, target, "name")
                self._namesakes |= {source, target}
        for layer in self.target_layers:
            self.add([pairs[target] for target in layer.weights.values() if target in pairs])
        for target, pair in pairs.items():  # a lone number in a graph may be a trained scale
            if target.is_constant and target.tensor.numel == 1 and not target.is_whole_numbers:
                self.add([pair])

    def _reordered(self, first: dict[str, str], second: dict[str, str]) -> set[str]:
        """Names that are equal only once the word before their number is gone, if those numbers are in doubt."""
        sources, targets = (
            {weight.alias: layer for layer in layers for weight in layer.weights.values()}
            for layers in (self.source_layers, self.target_layers)
        )
        pairs = {
            name: (sources[first[name]], targets[second[name]])
            for name in first.keys() & second.keys()
            if name[:1].isdigit() and first[name] in sources and second[name] in targets
            if without_wrappers(first[name]) != without_wrappers(second[name])
        }
        in_order = sorted(set(pairs.values()), key=lambda pair: pair[1].order)
        families = grouped(in_order, lambda pair: pair[1].family).values()
        return set(pairs) if any(map(is_reordered, families)) else set()

    def pair_by_structure(self) -> None:
        sources, targets = self.open_layers()
        if not (sources and targets):
            return
        ways = {x: {self.pairs[w].how for w in x.weights.values() if w in self.pairs} for x in self.target_layers}
        named = [layer for layer, how in ways.items() if "name" in how]
        if 2 * len(named) > len(ways):  # the same naming, so a namesake that does not fit is a layer that was changed
            sources, targets = (_without(side, self._namesakes) for side in (sources, targets))
        found, doubtful = match_layers(sources, targets, named)
        # One side may list a tied layer twice and the other once, so what is left gets a second chance without repeats.
        source_repeats, target_repeats = _repeats(self.source_layers), _repeats(self.target_layers)
        if source_repeats or target_repeats:
            taken = {*source_repeats, *target_repeats, *found, *found.values()}
            sources, targets = ([layer for layer in side if layer not in taken] for side in (sources, targets))
            more, more_doubtful = match_layers(sources, targets, named)
            found, doubtful = found | more, doubtful | more_doubtful
        covered = {*(layer for layer, how in ways.items() if how), *found, *target_repeats}
        coverage = len(covered) / max(len(self.target_layers), 1)
        for target, source in found.items():
            if target in doubtful and source.name != target.name:
                self.reasons |= dict.fromkeys(target.weights.values(), doubtful[target])
            elif coverage >= _LEAST_COVERAGE or source.name == target.name:
                self.add(_layer_pairs(source, target, "name" if source.name == target.name else "structure"))
            else:
                reason = f"shapes alone are not trusted, as only {coverage:.0%} of DST's layers fit"
                self.reasons |= dict.fromkeys(target.weights.values(), reason)
                self._untrusted[target] = [source]

    def pair_by_position(self) -> None:
        sources, targets = map(_positions, self.open_layers())
        for index, ((source_role, source), (role, target)) in enumerate(zip(sources, targets, strict=False)):
            if source_role != role and {source_role, role} <= set(ROLES):
                self.reasons[target] = f"{source.name} stands at its position"
            elif self.add([Pair(source, target, "position")]):
                continue
            if len(sources) != len(targets):
                reason = f"the two orders part at {target.name}"
                self.reasons |= {later: reason for _, later in targets[index + 1 :]}
                break
        self._pair_counters()

    def candidates(self) -> dict[Weight, list[str]]:
        """For each open tensor, those of SRC that it could be."""
        by_shape = grouped(self.unused(), lambda source: source.layout.shape)
        found = {w: by_shape.get(w.layout.shape, [])[:MOST_CANDIDATES] for w in self.targets if self._is_open(w)}
        for layer, sources in (nearest_candidates(*self.open_layers()) | self._untrusted).items():
            for role, target in layer.weights.items():
                found[target] = [source.weights[role] for source in sources if role in source.weights]
        return {target: [source.name for source in sources] for target, sources in found.items()}

    def _pair_counters(self) -> None:
        """They take no position, as older models lack them, and follow their layer's running mean."""
        owners = {layer.weights.get("running_mean"): layer for layer in self.source_layers}
        for layer in self.target_layers:
            mean = layer.weights.get("running_mean")
            if mean in self.pairs and (source := owners.get(self.pairs[mean].source)):
                self.add(pair for pair in _layer_pairs(source, layer, "position") if self._is_open(pair.target))

    def _is_open(self, target: Weight) -> bool:
        return target not in self.pairs and target not in self.closed

    def open_layers(self) -> tuple[list[LayerWeights], list[LayerWeights]]:
        unused = set(self.unused())
        return (
            [layer for layer in self.source_layers if unused.issuperset(layer.weights.values())],
            [layer for layer in self.target_layers if all(map(self._is_open, layer.weights.values()))],
        )


def _misfit(pair: Pair) -> str | None:
    source, target = pair.source.tensor, pair.target.tensor
    if misfit := shape_misfit(pair.source, pair.target, pair.axes):
        return misfit
    if source.storage is None:
        return f"{pair.source.name} was saved on the meta device and has no values"
    if pair.target.is_derived:
        return "DST stores it in another form, such as a sum, which a copy cannot write"
    if target.is_quantized and not _keeps_its_encoding(pair):
        return "it is quantized, and new values would need a new scale"
    if target.dtype.kind == "packed" and (pair.source.part or pair.target.part):
        return f"{target.dtype} is packed, and cannot be sliced"
    kinds = {"float" if source.is_quantized else source.dtype.kind, target.dtype.kind}
    is_mask = "bool" in kinds and kinds <= {"bool", "float", "int", "uint"}
    if source.dtype == target.dtype or is_mask or kinds in ({"float"}, {"complex"}) or kinds <= {"int", "uint"}:
        return None
    return f"{source.dtype} against {target.dtype}"


def _keeps_its_encoding(pair: Pair) -> bool:
    """True if the source's bytes mean the same in the target, as between two float8 models with their scales."""
    source, target = pair.source.tensor, pair.target.tensor
    is_alike = source.decoder and target.decoder and (source.dtype, source.shape) == (target.dtype, target.shape)
    return bool(is_alike) and not pair.target.part and not adapted(pair.source, pair.target, pair.axes)[1]


def _layer_pairs(source: LayerWeights, target: LayerWeights, how: str) -> list[Pair]:
    return [
        Pair(source.weights[role], weight, how) for role, weight in target.weights.items() if role in source.weights
    ]


def _without(layers: list[LayerWeights], weights: set[Weight]) -> list[LayerWeights]:
    return [layer for layer in layers if weights.isdisjoint(layer.weights.values())]


def _repeats(layers: list[LayerWeights]) -> set[LayerWeights]:
    """The layers that hold nothing but the tensors of earlier ones."""
    ties = find_ties({weight.name: weight.tensor for layer in layers for weight in layer.weights.values()})
    return {layer for layer in layers if all(weight.name in ties for weight in layer.weights.values())}


def _positions(layers: list[LayerWeights]) -> list[tuple[str, Weight]]:
    by_name = {next(iter(layer.weights.values())).name: layer for layer in layers}
    in_order = (by_name[name].in_order() for name in in_model_order(list(by_name)))
    return [(role, weight) for weights in in_order for role, weight in weights if not weight.is_counter]
