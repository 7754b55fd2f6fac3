"""`inspect` as text."""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from nnconvert._cli.config_view import library_configs
from nnconvert._cli.terminal import Cell, Line, Styled, heading, screen_width, table
from nnconvert._ops.inspect import Inspection, TensorInfo
from nnconvert._ops.inspect.safety import Safety
from nnconvert._wording import bytes_text, count_text, listing, plural, printable, shape_text

_LABEL_WIDTH = 10
_WIDEST_FACT = 160
_MOST_DETAIL_LINES = 8
_MOST_REFERENCES = 40
_MOST_REASONS = 4
_VERDICT_STYLES = {"safe": "green", "unknown": "yellow", "dangerous": "bold red"}
# What nearly every PyTorch file refers to, and the tree shows anyway.
_ORDINARY_REFERENCES = re.compile(
    r"torch\.(nn\.(modules|parameter|backends)\..*|_utils\._rebuild_\w+|(cuda\.|storage\.)?\w+(Storage|Tensor)|Size|device)"
    r"|collections\.\w+|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|builtins\.set|_codecs\.encode"
    r"|(nn|cudnn|nngraph|graph)\.\w+|com\.intel\.analytics\..*"
)


def report(inspection: Inspection, *, modules: bool, params: bool, depth: int | None) -> list[Line]:
    facts = ", ".join(filter(None, [inspection.format, inspection.writer, bytes_text(inspection.bytes)]))
    title: Line = [Styled(inspection.file.name or str(inspection.file), "bold"), f"  {facts}"]
    sections = [[title, *_labelled(_weights(inspection))]]
    if inspection.modules and (depth is not None or not (modules or params)):
        from nnconvert._cli.module_tree import tree_rows

        sections.append(table(tree_rows(inspection, depth), "<<>", shrink=1))
    if modules and inspection.modules:
        sections.append(_module_list(inspection))
    if params and inspection.tensors:
        sections.append(_tensor_list(inspection.tensors))
    sections.append([*_labelled(_the_rest(inspection)), *safety_lines(inspection.safety)])
    return [line for section in sections if section for line in ("", *section)][1:]


def safety_lines(safety: Safety) -> list[Line]:
    """The verdict, then why. Every dangerous reason comes before the others."""
    label = Styled(f"{'safety':{_LABEL_WIDTH}} ", "dim")
    if not safety.reasons:
        return [[label, verdict_cell(safety), ": only tensors, plain data and known layers"]]
    reasons = safety.reasons
    if len(reasons) > _MOST_REASONS:
        reasons = [*reasons[: _MOST_REASONS - 1], "and more (--json)"]
    return [[label, verdict_cell(safety)], *_labelled((" ", reason) for reason in reasons)]


def verdict_cell(safety: Safety) -> Styled:
    return Styled(safety.verdict, _VERDICT_STYLES[safety.verdict])


def _weights(inspection: Inspection) -> Iterator[tuple[str, str]]:
    tensors = inspection.tensors
    if not tensors:
        yield "weights", "none"
        return
    if inspection.key:
        yield "key", inspection.key
    noun = "parameter" if inspection.parameters == 1 else "parameters"
    buffers = f" + {count_text(inspection.buffers)} in buffers" if inspection.buffers else ""
    yield "weights", f"{count_text(inspection.parameters)} {noun}{buffers}, {plural(len(tensors), 'tensor')}"
    dtypes = ", ".join(f"{dtype} {count_text(count)}" for dtype, count in inspection.dtypes.items())
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.device))
    yield "stored as", dtypes + (f"; on {listing(devices)}" if devices else "")
    if ties := [f"{tensor.name} = {tensor.tied_to}" for tensor in tensors if tensor.tied_to]:
        yield "tied", listing(ties, 2)
    if adapter := inspection.adapter:
        ranks = f"rank {adapter.rank}" if len(adapter.ranks) == 1 else f"ranks {listing(adapter.ranks)}"
        alpha = "" if adapter.alpha is None else f", alpha {adapter.alpha:g}"
        base = adapter.base_model or "a model that it does not name"
        yield "adapter", f"LoRA of {ranks}{alpha}, in {plural(adapter.layers, 'layer')} of {base[:_WIDEST_FACT]}"
    if match := inspection.architecture:
        yield "fits", match.flags + (f" (or {listing(match.lookalikes)})" if match.lookalikes else "")


def _the_rest(inspection: Inspection) -> Iterator[tuple[str, str]]:
    metadata = {key: value for key, value in inspection.metadata.items() if value not in (None, {}, [])}
    for key, config in library_configs(inspection.metadata):
        del metadata[key]
        yield "config", ", ".join(f"{name}={_nested_text(value)[:60]}" for name, value in config.items())
    if isinstance(log := metadata.get("log_history"), list):
        metadata["log_history"] = f"<{plural(len(log), 'item')}>"
    details = [f"{key}: {_value_text(value)}" for key, value in metadata.items() if isinstance(value, dict | list)]
    plain = [
        f"{key}={_value_text(value)[:60]}" for key, value in metadata.items() if not isinstance(value, dict | list)
    ]
    lines = [*_filled(plain), *details]
    if len(lines) > _MOST_DETAIL_LINES:
        lines[_MOST_DETAIL_LINES - 1 :] = ["and more (--json)"]
    yield from (("" if n else "also", line) for n, line in enumerate(lines))
    if others := [f"{key} ({plural(count, 'tensor')})" for key, count in inspection.others.items()]:
        yield "left", f"{listing(others, 4)}; see --key, --all"
    if inspection.references:
        yield "refers to", ", ".join(_references(inspection))


def _references(inspection: Inspection) -> list[str]:
    """Every unusual name is spelt out, since one of them may be what an unsafe loader would have run."""
    names = [name for name in inspection.references if not _ORDINARY_REFERENCES.fullmatch(name)]
    ordinary = len(inspection.references) - len(names)
    if len(names) > _MOST_REFERENCES:
        names[_MOST_REFERENCES:] = [f"{len(names) - _MOST_REFERENCES:,} more (--json)"]
    if ordinary:
        names.append(plural(ordinary, "standard name"))
    return [*names[:-1], f"{names[-1]} (none was run)"]


def _value_text(value: Any) -> str:
    if isinstance(value, dict) and isinstance(groups := value.get("param_groups"), list) and groups:
        rates = dict.fromkeys(_value_text(group.get("lr")) for group in groups if isinstance(group, dict))
        return f"{plural(len(groups), 'group')}, lr {listing(list(rates))}"
    if isinstance(value, dict):
        return ", ".join(f"{key}={_nested_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return listing([_nested_text(item) for item in value], 8)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _nested_text(value: Any) -> str:
    text = _value_text(value)
    return f"{{{text}}}" if isinstance(value, dict) else f"[{text}]" if isinstance(value, list) else text


def _room() -> int:
    return min(screen_width(), _WIDEST_FACT) - _LABEL_WIDTH - 1


def _filled(items: list[str]) -> list[str]:
    """The items, as many on a line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= _room():
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines


def _labelled(facts: Iterator[tuple[str, str]]) -> list[Line]:
    """Free-form metadata is cut to the screen; what we say ourselves is given whole."""
    lines: list[Line] = []
    for label, text in facts:
        if label in ("also", ""):
            parts = [f"{text[: _room() - 1]}…" if len(text) > _room() else text]
        else:
            parts = textwrap.wrap(printable(text), _room(), break_long_words=False, break_on_hyphens=False)
        lines += ([Styled(f"{'' if n else label:{_LABEL_WIDTH}} ", "dim"), part] for n, part in enumerate(parts))
    return lines


def _module_list(inspection: Inspection) -> list[Line]:
    from nnconvert._cli.module_tree import describe

    tensors = {tensor.name: tensor for tensor in inspection.tensors}
    rows = [heading("module", "parameters", "")]
    for module in inspection.modules:
        text = describe(module, [tensors[name] for name in module.tensors])
        rows.append([module.name or "(model)", f"{module.parameters:,}", Styled(text, "cyan")])
    return table(rows, "<><")


def _tensor_list(tensors: list[TensorInfo]) -> list[Line]:
    with_stats, with_hashes = any(tensor.stats for tensor in tensors), any(tensor.sha256 for tensor in tensors)
    titles = ["tensor", "dtype", "shape", *["mean", "std", "min", "max"] * with_stats, *["sha256"] * with_hashes]
    rows, shapes = [heading(*titles, "")], {shape: shape_text(shape) for shape in {t.shape for t in tensors}}
    for tensor in tensors:
        row: list[Cell] = [tensor.name, tensor.dtype, shapes[tensor.shape]]
        if with_stats:
            s = tensor.stats
            row += [f"{number:.3g}" for number in (s.mean, s.std, s.min, s.max)] if s else [""] * 4
        if with_hashes:
            row.append(tensor.sha256 or "")
        rows.append([*row, _remarks(tensor)])
    return table(rows, "<<<" + ">>>>" * with_stats + "<" * with_hashes + "<")


def _remarks(tensor: TensorInfo) -> Cell:
    if tensor.stats and (tensor.stats.nan or tensor.stats.inf):
        return Styled(f"{tensor.stats.nan:,} NaN, {tensor.stats.inf:,} infinite", "red")
    if tensor.tied_to:
        return f"tied to {tensor.tied_to}"
    return "no data" if tensor.device == "meta" else "" if tensor.layout == "strided" else tensor.layout
