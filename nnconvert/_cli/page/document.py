"""One self-contained HTML page about a model. Its module tree is cut where a browser would slow down."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from nnconvert import __version__
from nnconvert._cli.page.charts import BAR_HEIGHT, BINS, depth_chart, first_filters, histogram, loss_curves
from nnconvert._formats.write.output import staged_file
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.names import naturally_sorted
from nnconvert._model.rates import number_text
from nnconvert._ops.inspect import Inspection, ModuleInfo, TensorInfo
from nnconvert._progress import Meter, Progress
from nnconvert._weights.scaling.assess import assess
from nnconvert._weights.scaling.roles import classify, outputs_first
from nnconvert._weights.statistics import Statistics, measure
from nnconvert._wording import bytes_text, count_text, printable, shape_text

_MOST_BARE_LAYERS = 2500  # those without tensors, such as activations
_ALL_OPEN_UP_TO = 40


class Row(NamedTuple):
    tensor: TensorInfo
    statistics: Statistics | None
    histogram: str
    is_flagged: bool


class Node(NamedTuple):
    step: str
    module: ModuleInfo
    rows: list[Row]
    children: list["Node"]
    has_finding: bool
    is_open: bool

    @property
    def options(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.module.options.items())


def build_tree(
    modules: list[ModuleInfo], rows: dict[str, Row], in_order: Callable[[Iterable[str]], list[str]]
) -> Node | None:
    """A small tree starts open. In a large one containers start closed, but on the way to a finding."""
    by_name = {module.name: module for module in modules}
    room = _MOST_BARE_LAYERS

    def node_at(name: str, parent: str, is_only_child: bool) -> Node | None:
        nonlocal room
        module = by_name[name]
        own = [rows[tensor] for tensor in module.tensors if tensor in rows]
        found = (node_at(child, name, len(module.children) == 1) for child in in_order(module.children))
        children = list(filter(None, found))
        is_bare_layer = not (module.tensors or module.children)
        room -= is_bare_layer
        if not (own or children or (is_bare_layer and room >= 0)):
            return None
        has_finding = any(row.is_flagged for row in own) or any(child.has_finding for child in children)
        is_open = has_finding or is_only_child or not children or len(rows) <= _ALL_OPEN_UP_TO
        return Node(name.removeprefix(f"{parent}."), module, own, children, has_finding, is_open)

    return node_at("", "", True) if modules else None


_MOST_TENSORS = 2500
_MOST_LISTED = 30
_MOST_FACTS = 12
_LONGEST_TEXT = 240


class _Asset(NamedTuple):
    text: str
    hash: str  # by which the content security policy admits it, and nothing else


def write_page(
    checkpoint: Checkpoint, inspection: Inspection, out: Path, *, force: bool, progress: Progress | None = None
) -> None:
    with staged_file(out, force=force, inputs=checkpoint.contents.files) as path:
        path.write_bytes(_template().render(_content(checkpoint, inspection, progress)).encode())


def _content(checkpoint: Checkpoint, inspection: Inspection, progress: Progress | None) -> dict[str, Any]:
    statistics = measure(outputs_first(checkpoint), progress)
    scaling = assess(checkpoint, statistics)
    flagged = list(dict.fromkeys(finding.tensor for finding in scaling.findings))[:_MOST_TENSORS]
    # A writer that sorts its names has lost the model's order, and has put block 10 before block 2.
    commonest = next(iter(inspection.dtypes), None)
    names = [tensor.name for tensor in inspection.tensors if tensor.dtype == commonest]
    is_sorted = names == sorted(names) or not checkpoint.contents.keeps_order
    in_order = naturally_sorted if is_sorted else list[str]
    weights = {weight.name: weight for weight in classify(checkpoint, statistics)}
    layers = [weights[name] for name in in_order(weights)]
    shown = set(islice(dict.fromkeys([*flagged, *in_order(checkpoint.tensors)]), _MOST_TENSORS))
    rows = _rows(checkpoint, inspection, statistics, shown, set(flagged), progress)
    return {
        "title": checkpoint.path.absolute().name,
        "model": inspection,
        "part": checkpoint.part,
        "facts": _facts(inspection),
        "scaling": scaling,
        "scaled_layers": scaling.layers_of_note,
        "depth": depth_chart(layers, set(flagged)),
        "order": "by name and number, as the file keeps no other order" if is_sorted else "in the model's order",
        "filters": first_filters(layers),
        "curves": loss_curves(checkpoint),
        "tree": build_tree(inspection.modules, rows, in_order),
        "left_out": len(inspection.tensors) - len(rows),
    }


def _rows(
    checkpoint: Checkpoint,
    inspection: Inspection,
    statistics: dict[str, Statistics],
    shown: set[str],
    flagged: set[str],
    progress: Progress | None,
) -> dict[str, Row]:
    infos = [info for info in inspection.tensors if info.name in shown]
    meter = Meter(progress, sum(info.bytes for info in infos))
    rows = {}
    for info in infos:
        found = statistics.get(info.name)
        bars = histogram(checkpoint.tensors[info.name], found) if found else ""
        rows[info.name] = Row(info, found, bars, info.name in flagged)
        meter.advance(info.bytes)
    return rows


def _facts(inspection: Inspection) -> list[tuple[str, object]]:
    """The short values beside the weights. Nested ones, such as a run's arguments, tend to hold private paths."""
    facts: list[tuple[str, object]] = [
        (name, f"{value:.5g}" if isinstance(value, float) else value)
        for name, value in inspection.metadata.items()
        if isinstance(value, int | float) or (isinstance(value, str) and _is_plain_word(value))
    ]
    if len(inspection.dtypes) > 1:
        facts.insert(0, ("values", ", ".join(f"{count_text(n)} {dtype}" for dtype, n in inspection.dtypes.items())))
    return facts[:_MOST_FACTS]


def _is_plain_word(text: str) -> bool:
    return 0 < len(text) <= 40 and not set(text) & set("/\\")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "bytes": bytes_text,
        "count": count_text,
        "number": number_text,
        "shape": shape_text,
    }
    constants = {"version": __version__, "most_listed": _MOST_LISTED, "histogram_box": f"{BINS} {BAR_HEIGHT}"}
    assets = {"style": _asset("page.css"), "script": _asset("page.js")}
    return environment.from_string(_read("page.html"), constants | assets)


def _as_text(value: object) -> object:
    """Before a value is escaped, its control characters are spelt out and its length is capped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = printable(value[: _LONGEST_TEXT + 1])
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _asset(name: str) -> _Asset:
    text = _read(name)
    return _Asset(text, f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}")


def _read(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
