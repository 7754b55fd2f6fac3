"""Puts a cfg and a weights file together, whichever of them was named, and checks that they fit to the byte."""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from struct import Struct
from typing import NamedTuple

from nnconvert._errors import UnreadableError, UsageError, blaming
from nnconvert._formats.darknet import VERSION, is_cfg, is_weights
from nnconvert._formats.darknet.cfg import Section, parse_cfg
from nnconvert._formats.darknet.modules import build_net
from nnconvert._formats.darknet.plan import Layer, plan_layers
from nnconvert._formats.darknet.rates import read_rates
from nnconvert._formats.foreign import refuse_foreign_file
from nnconvert._formats.parsing import pairs
from nnconvert._formats.parsing.cursor import Cursor
from nnconvert._model.checkpoint import Contents
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.risks import no_risks
from nnconvert._model.source import Source

_SHORT_COUNTER, _LONG_COUNTER = Struct("<I"), Struct("<Q")
_GRAPH_SUFFIXES = (".cfg", ".cfg.txt")
_WEIGHT_SUFFIXES = (".weights", ".backup")


class _Cfg(NamedTuple):
    source: Source
    net: Section
    layers: list[Layer]


class _Weights(NamedTuple):
    source: Source
    version: str
    images_seen: int
    start: int  # of the first tensor


def read_pair(source: Source, is_graph: bool, weights: Source | None, graph: Source | None) -> Contents:
    pairs.check_companions(is_graph, weights, graph)
    if is_graph:
        cfg = _read_cfg(source)
        candidates = [weights] if weights else pairs.files_beside(source, _WEIGHT_SUFFIXES)
        other = _choose(source, candidates, lambda each: _check_fit(cfg, _read_header(each)), "weights")
        stored = _read_header(other)
    else:
        stored = _read_header(source)
        found = [] if graph else pairs.files_beside(source, _GRAPH_SUFFIXES)
        candidates = [graph] if graph else [each for each in found if pairs.are_namesakes(each, source) or is_cfg(each)]
        other = _choose(source, candidates, lambda each: _check_fit(_read_cfg(each), stored), "graph")
        cfg = _read_cfg(other)
    _check_fit(cfg, stored)
    is_obvious = weights or graph or pairs.are_namesakes(source, other)
    return Contents(
        "darknet",
        build_net(cfg.net, cfg.layers, stored.source, stored.start),
        [source.shown_as, other.shown_as],
        metadata={"version": stored.version, "images_seen": stored.images_seen},
        notes=[] if is_obvious else [f"read with {other.name}, which lies beside it and fits"],
        read_rates=read_rates,
        read_risks=no_risks,
    )


def _choose(named: Source, candidates: list[Source], check: Callable[[Source], None], flag: str) -> Source:
    """The candidate that passes `check`, or the nearest in name. If none passes, one whose error is worth showing."""
    if not candidates:
        lack = (
            "this cfg holds no weights" if flag == "weights" else "these Darknet weights have no shapes without a cfg"
        )
        raise UsageError(f"{lack}, and the other file is not beside it. Name it with --{flag}.")
    fitting = []
    for candidate in candidates if len(candidates) > 1 else ():
        with suppress(UnreadableError):
            check(candidate)
            fitting.append(candidate)
    lengths = {each: pairs.shared_name_length(each, named) for each in fitting or candidates}
    longest = max(lengths.values())
    nearest = [each for each, length in lengths.items() if length == longest]
    if len(nearest) == 1:
        return nearest[0]
    if fitting:
        raise UsageError(f"{pairs.several_fit(nearest, flag)}.")
    raise UsageError(f"no file beside it fits its size, so it may be cut off. Name the other half with --{flag}.")


def _read_cfg(source: Source) -> _Cfg:
    with blaming(source.shown_as):
        sections = parse_cfg(pairs.read_text(source))
        return _Cfg(source, sections[0], plan_layers(sections))


def _read_header(source: Source) -> _Weights:
    with blaming(source.shown_as):
        if not is_weights(source):
            refuse_foreign_file(source)
            raise UnreadableError("this is no Darknet weights file of a version up to 0.2. Name one with --weights.")
        cursor = Cursor(source, what="its header")
        major, minor, revision = cursor.unpack(VERSION)
        (seen,) = cursor.unpack(_LONG_COUNTER if minor >= 2 else _SHORT_COUNTER)
    return _Weights(source, f"{major}.{minor}.{revision}", seen, cursor.position)


def _check_fit(cfg: _Cfg, weights: _Weights) -> None:
    """Darknet itself runs a file that is too short or too long, with wrong results."""
    ends = list(accumulate((layer.floats * FLOAT32.itemsize for layer in cfg.layers), initial=weights.start))
    size = weights.source.size
    if size == ends[-1]:
        return
    sizes = f"it has {size:,} bytes, and {cfg.source.name} calls for {ends[-1]:,}"
    with blaming(weights.source.shown_as):
        if size > ends[-1]:
            raise UnreadableError(f"it does not fit its cfg: {sizes}. Name the cfg that it was trained with.")
        index = next(index for index, end in enumerate(ends[1:]) if end > size)
        where = "before" if size == ends[index] else "inside"
        raise UnreadableError(
            f"it ends {where} layer {index}: {sizes}. It is cut off, or was made for another cfg. "
            "Download it again, or name the cfg that it was trained with."
        )
