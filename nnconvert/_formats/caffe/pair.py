"""Puts a prototxt and a caffemodel together, whichever of them was named."""

from collections.abc import Callable
from functools import partial

from nnconvert._errors import UnreadableError, UsageError, blaming
from nnconvert._formats.caffe import is_caffemodel, is_prototxt
from nnconvert._formats.caffe.modules import build_net, join_weights, needs_weights, read_rates
from nnconvert._formats.caffe.net import Layer, Net, read_caffemodel, read_prototxt
from nnconvert._formats.foreign import refuse_foreign_file
from nnconvert._formats.parsing import pairs
from nnconvert._model.checkpoint import Contents
from nnconvert._model.risks import Risk
from nnconvert._model.source import Source
from nnconvert._wording import listing

_GRAPH_SUFFIXES = (".prototxt", ".prototxt.txt")
_WEIGHT_SUFFIXES = (".caffemodel",)
# The greater, the better two files go together. None if they do not.
Fit = tuple[int, ...] | None


def read_pair(source: Source, is_graph: bool, weights: Source | None, graph: Source | None) -> Contents:
    pairs.check_companions(is_graph, weights, graph)
    notes: list[str] = []
    if is_graph:
        net = read_prototxt(source)
        saved = _read_weights(weights) if weights else _weights_beside(net, notes)
    else:
        saved = read_caffemodel(source)
        net = read_prototxt(graph) if graph else _graph_beside(saved, notes)
    root, net_notes = build_net(net, *((saved.layers, []) if net is saved else join_weights(net, saved)))
    files = dict.fromkeys(each.shown_as for each in (source, saved.source, net.source))
    metadata = {"name": net.name} if net.name else {}
    contents = Contents("caffe", root, list(files), metadata=metadata, notes=notes + net_notes, read_rates=read_rates)
    contents.read_risks = partial(_risks, net)
    return contents


def _risks(net: Net) -> list[Risk]:
    """Of the two files, only the one that describes the net is built, but in whichever phase its user asks for."""
    layers = (*net.layers, *net.excluded)
    modules = (layer.settings.get("module", "a module") for layer in layers if layer.type == "Python")
    return [Risk("unknown", f"has a Python layer, for which Caffe imports {str(name)[:100]}") for name in modules]


def _read_weights(source: Source) -> Net:
    if not is_caffemodel(source):
        with blaming(source.shown_as):
            refuse_foreign_file(source)
            raise UnreadableError("this is no caffemodel. Name the prototxt's own with --weights.")
    return read_caffemodel(source)


def _weights_beside(graph: Net, notes: list[str]) -> Net:
    candidates = pairs.files_beside(graph.source, _WEIGHT_SUFFIXES)
    best = _best(graph.source, candidates, _read_weights, partial(_fit, graph), notes)
    if len(best) > 1:
        raise UsageError(f"{pairs.several_fit([net.source for net in best], 'weights')}.")
    if not best:
        raise UsageError("this prototxt holds no weights, and no caffemodel beside it fits. Name one with --weights.")
    return best[0]


def _graph_beside(saved: Net, notes: list[str]) -> Net:
    """The prototxt that fits best, or else the net that the caffemodel holds itself."""
    found = pairs.files_beside(saved.source, _GRAPH_SUFFIXES)
    candidates = [each for each in found if b"base_lr" not in each.head or is_prototxt(each)]  # no solvers
    best = _best(saved.source, candidates, read_prototxt, lambda graph: _fit(graph, saved), notes)
    if len(best) == 1:
        return best[0]
    if best:
        saved.problem = pairs.several_fit([net.source for net in best], "graph")
    unfit = f"{listing([each.name for each in candidates], 3)} did not fit it" if candidates else "none lies beside it"
    why = saved.problem or f"{unfit}. Name one with --graph"
    notes.append(f"its layers are those that it was saved with, not a prototxt's: {why}")
    return saved


def _best(
    named: Source, candidates: list[Source], read: Callable[[Source], Net], fit: Callable[[Net], Fit], notes: list[str]
) -> list[Net]:
    """The candidates that fit best. One with the name of the first half needs no proof."""
    if len(candidates) == 1 and pairs.are_namesakes(named, candidates[0]):
        return [read(candidates[0])]
    fits: dict[Net, tuple[int, ...]] = {}
    for candidate in candidates:
        try:
            net = read(candidate)
        except UnreadableError as error:
            if len(candidates) == 1:
                raise
            notes.append(f"passed over {error}")
            continue
        if found := fit(net):
            fits[net] = found
    greatest = max(fits.values(), default=None)
    best = [net for net, found in fits.items() if found == greatest]
    if len(best) == 1:
        notes.append(f"read with {best[0].source.name}, which lies beside it and fits")
    return best


def _fit(graph: Net, saved: Net) -> Fit:
    """Most of the graph's layers must have their weights, and none may have weights of another size."""
    layers, unused = join_weights(graph, saved)
    filled = [layer for layer in layers if layer.blobs]
    missing = sum(needs_weights(layer) and not layer.blobs for layer in layers)
    if len(filled) <= missing or not all(map(_has_its_outputs, filled)):
        return None
    is_deploy = "deploy" in graph.source.name.lower()
    return (
        -missing,
        not graph.is_for_training,
        -len(unused),
        pairs.shared_name_length(graph.source, saved.source),
        is_deploy,
    )


def _has_its_outputs(layer: Layer) -> bool:
    outputs = layer.settings.get("num_output")
    return not outputs or (layer.blobs[0].numel % outputs == 0 and all(b.numel == outputs for b in layer.blobs[1:]))
