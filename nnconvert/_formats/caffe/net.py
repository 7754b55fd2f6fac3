"""A net from either file, as one list of layers: V1 is upgraded, and only what runs in the TEST phase is kept."""

from collections import Counter
from dataclasses import dataclass, field

from nnconvert import _limits
from nnconvert._errors import UnreadableError, blaming
from nnconvert._formats.caffe import text
from nnconvert._formats.caffe.messages import UNKNOWN, Fields, from_text, from_wire
from nnconvert._formats.caffe.schema import BLOCKS, NET, V1_TYPES
from nnconvert._formats.parsing.pairs import read_text
from nnconvert._formats.parsing.wire import Wire
from nnconvert._model.source import Source
from nnconvert._model.tensor import Tensor
from nnconvert._wording import listing

_BLOCK_OF_TYPE = {kind: name for name, (_, _, kinds, _) in BLOCKS.items() for kind in kinds}
_METRICS = ("Accuracy", "DetectionEvaluate")


@dataclass(eq=False)
class Layer:
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    settings: Fields  # its own block, with those inside it merged in
    blobs: list[Tensor] = field(default_factory=list)
    params: list[Fields] = field(default_factory=list)  # each blob's shared name and lr_mult, as far as given
    transform: Fields = field(default_factory=dict)  # what a data layer does to its images
    is_loss: bool = False  # or a metric
    problem: str | None = None  # why it cannot be exported, as far as that shows here


@dataclass(eq=False)
class Net:
    source: Source
    name: str | None
    layers: list[Layer]
    problem: str | None = None
    excluded: list[Layer] = field(default_factory=list)  # those of other phases, levels and stages

    @property
    def is_for_training(self) -> bool:
        return any(layer.is_loss for layer in self.layers)


def read_prototxt(source: Source) -> Net:
    with blaming(source.shown_as):
        fields = from_text(text.parse(read_text(source)), NET)
        state = fields.get("state", {})
        stored = _stored_layers(fields)
        net = _net(source, fields, [_layer(layer) for layer in stored if _is_included(layer, state)])
        net.excluded = [_layer(layer) for layer in stored if not _is_included(layer, state)]
    if unknown := fields.get(UNKNOWN):
        net.problem = f"its prototxt sets {listing(unknown)}, which nnconvert does not know"
    return net


def read_caffemodel(source: Source) -> Net:
    """Caffe saves the layers of one phase only, with the Split layers that it inserted for its own use."""
    with blaming(source.shown_as):
        fields = from_wire(Wire(source, "a layer").root(), NET)
        layers = [_saved_layer(layer) for layer in _stored_layers(fields)]
        return _net(source, fields, _without_inserted_splits(layers))


def _stored_layers(fields: Fields) -> list[Fields]:
    if "layer" in fields and "layers" in fields:
        raise UnreadableError("it mixes `layer` with the older `layers`, which Caffe refuses too. Use one of them.")
    layers = fields.get("layer") or [_upgraded(layer) for layer in fields.get("layers", ())]
    if not layers:
        raise UnreadableError("it holds no layers, so it is no Caffe net. If it is a solver, name the net's own file.")
    _limits.GRAPH_NODES.check(len(layers))
    return layers


def _upgraded(v1: Fields) -> Fields:
    """A V1 layer in today's fields. Of a still older one, which lies inside it, we read only the weights."""
    names, rates = v1.get("param", []), v1.get("blobs_lr", [])
    params: list[Fields] = [{} for _ in range(max(len(names), len(rates)))]
    for key, values in (("name", names), ("lr_mult", rates)):
        for param, value in zip(params, values, strict=False):
            param[key] = value
    kind = v1.get("type", "NONE")
    return v1 | {"type": V1_TYPES.get(kind, f"V1 type {kind}"), "param": params, **v1.get("layer", {})}


def _is_included(layer: Fields, state: Fields) -> bool:
    if "include" in layer:
        return any(_meets(rule, state) for rule in layer["include"])
    return not any(_meets(rule, state) for rule in layer.get("exclude", ()))


def _meets(rule: Fields, state: Fields) -> bool:
    level, stages = state.get("level", 0), set(state.get("stage", ()))
    is_in_range = rule.get("min_level", level) <= level <= rule.get("max_level", level)
    has_stages = stages.issuperset(rule.get("stage", ())) and stages.isdisjoint(rule.get("not_stage", ()))
    return bool(rule.get("phase", "TEST") == "TEST" and is_in_range and has_stages)


def _layer(fields: Fields) -> Layer:
    kind = fields.get("type", "")
    settings = dict(fields.get(_BLOCK_OF_TYPE.get(kind, ""), {}))
    unknown = [*fields.get(UNKNOWN, ()), *settings.pop(UNKNOWN, ())]
    for name in [name for name, value in settings.items() if isinstance(value, dict)]:
        settings |= settings.pop(name)
        unknown += settings.pop(UNKNOWN, ())
    return Layer(
        name=fields.get("name", ""),
        type=kind,
        bottoms=fields.get("bottom", []),
        tops=fields.get("top", []),
        settings=settings,
        blobs=fields.get("blobs", []),
        params=fields.get("param", []),
        transform=fields.get("transform_param", {}),
        is_loss=_is_loss(kind, fields),
        problem=f"it sets {listing(unknown)}, which nnconvert does not know" if unknown else None,
    )


def _is_loss(kind: str, fields: Fields) -> bool:
    return "Loss" in kind or kind in _METRICS or (kind == "Python" and any(fields.get("loss_weight", ())))


def _saved_layer(fields: Fields) -> Layer:
    """A layer of a caffemodel, which is refused where the deployed net may well have another."""
    layer = _layer(fields)
    has_batch_statistics = fields.get("phase") == "TRAIN" and layer.settings.get("use_global_stats") is False
    if has_batch_statistics or (_is_only_for_training(fields) and layer.type != "Dropout"):
        layer.problem = "the caffemodel holds it as it runs in training"
    if layer.problem:
        layer.problem += ". Name the deploy prototxt with --graph"
    return layer


def _is_only_for_training(layer: Fields) -> bool:
    """By phase alone, since a saved layer has met its other rules."""
    included, excluded = ({rule.get("phase") for rule in layer.get(key, ())} for key in ("include", "exclude"))
    return included == {"TRAIN"} or "TEST" in excluded


def _without_inserted_splits(layers: list[Layer]) -> list[Layer]:
    originals: dict[str, str] = {}
    readers = Counter(bottom for layer in layers for bottom in layer.bottoms)
    kept = []
    for layer in layers:
        layer.bottoms = [originals.get(bottom, bottom) for bottom in layer.bottoms]
        is_inserted = layer.type == "Split" and layer.name.endswith("_split") and len(layer.bottoms) == 1
        if is_inserted and all(readers[top] and top.startswith(f"{layer.name}_") for top in layer.tops):
            originals |= dict.fromkeys(layer.tops, layer.bottoms[0])
        else:
            kept.append(layer)
    return kept


def _net(source: Source, fields: Fields, layers: list[Layer]) -> Net:
    """The inputs that old nets list at the top become an Input layer, as in Caffe."""
    if names := fields.get("input"):
        dims = fields.get("input_dim", [])
        shapes = fields.get("input_shape") or [{"dim": dims[at : at + 4]} for at in range(0, len(dims), 4)]
        layers = [Layer("input", "Input", [], names, {"shape": shapes}), *layers]
    return Net(source, fields.get("name"), layers)
