"""The text of `scaling`: the recorded scales first, and the findings last, where the eye lands."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

from nnconvert._cli.terminal import Cell, Line, Styled, bar, cell_width, heading, screen_width, table
from nnconvert._model.module import is_running_statistic, join
from nnconvert._model.rates import Group, number_text
from nnconvert._weights.scaling.assess import Activation, LayerScale, Scaling
from nnconvert._weights.scaling.health import Finding
from nnconvert._wording import listing, plural

_MOST_ROWS = 12
_MOST_FINDINGS = 30
_BAR_WIDTH = 14
_SEVERITY_STYLES = {"error": "bold red", "warning": "yellow"}


def report(result: Scaling, every_layer: bool) -> Iterator[Line]:
    """Without `every_layer`, long lists are cut."""
    yield [Styled("Layerwise scaled: ", "bold"), result.verdict]
    yield from _wrapped(result.reason)
    most = None if every_layer else _MOST_ROWS
    if result.groups:
        yield from _section(_groups(result.groups), most, "group")
    if every_layer:
        yield from _section(_statistics(result.layers), None, "row")
    elif scaled := result.layers_of_note:
        yield from _section(_scales(scaled), most, "layer")
    if result.activations:
        yield from _section(_activations(result.activations), None, "layer")
    yield ""
    shown = result.findings[: None if every_layer else _MOST_FINDINGS]
    for finding in shown:
        yield from _finding(finding)
    yield _summary(result, len(result.findings) - len(shown))


def _section(lines: list[Line], most: int | None, noun: str) -> Iterator[Line]:
    title, *rows = lines
    yield from ("", title, *rows[:most])
    if most and len(rows) > most:
        yield Styled(f"and {plural(len(rows) - most, f'more {noun}')} (see --layers)", "dim")


def _groups(groups: list[Group]) -> list[Line]:
    has_several = len({group.optimizer for group in groups}) > 1
    rows = [heading("optimizer" if has_several else "", "lr", "weight decay", "tensors", "names")]
    for group in groups:
        names: Cell = Styled("not recorded", "dim") if group.names is None else listing(group.names, 1)
        optimizer = group.optimizer if has_several else ""
        rows.append([optimizer, number_text(group.lr), number_text(group.weight_decay), f"{group.size:,}", names])
    return table(rows, "<>>><")


def _scales(layers: list[LayerScale]) -> list[Line]:
    rows: list[list[Cell]] = [[x.name or "(top)", x.type, _scale(x.scale_w), _scale(x.scale_b)] for x in layers]
    has_types = any(layer.type for layer in layers)
    return table([heading("layer", "type" if has_types else "", "weight scale", "bias scale"), *rows], "<<>>")


def _statistics(layers: list[LayerScale]) -> list[Line]:
    has_scales = any({layer.scale_w, layer.scale_b} != {None} for layer in layers)
    rows = [heading("tensor", "scale" if has_scales else "", "mean", "rms", "peak", "zeros")]
    for layer in layers:
        for leaf, found in layer.statistics.items():
            scale = _scale(layer.scale_b if "bias" in leaf else layer.scale_w)
            numbers = map(number_text, (found.mean, found.rms, found.peak))
            zeros = f"{found.zeros / found.count:.0%}" if found.zeros else ""
            is_trained = has_scales and not is_running_statistic(leaf)
            name = leaf if layer.name in layer.statistics else join(layer.name, leaf)  # a layer named after its weight
            rows.append([name, scale if is_trained else "", *numbers, zeros])
    return table(rows, "<>>>>>")


def _activations(layers: list[Activation]) -> list[Line]:
    """The bars are logarithmic, from a tenth of the least rms to the greatest."""
    levels = {layer.name: math.log10(rms) for layer in layers if (rms := layer.statistics.rms) > 0}
    low, high = min(levels.values(), default=0) - 1, max(levels.values(), default=0)
    rows = [heading("layer", "output rms", "", "peak", "gain")]
    for layer in layers:
        found = layer.statistics
        level = Styled(bar((levels.get(layer.name, low) - low) / (high - low), _BAR_WIDTH), "cyan")
        peak: Cell = Styled("NaN" if found.nan else "inf", "red") if found.nan or found.inf else number_text(found.peak)
        gain = "" if layer.gain is None else number_text(layer.gain)
        rows.append([layer.name or "(top)", number_text(found.rms), level, peak, gain])
    return table(rows, "<><>>")


def _finding(finding: Finding) -> Iterator[Line]:
    """One line where it fits, as it always does in a pipe."""
    title: list[Cell] = [Styled(f"{finding.severity}: ", _SEVERITY_STYLES[finding.severity])]
    title.append(Styled(f"{finding.tensor}:", "bold"))
    if sum(map(cell_width, title)) + len(finding.message) < screen_width():
        yield [*title, f" {finding.message}"]
    else:
        yield title
        yield from _wrapped(finding.message)


def _summary(result: Scaling, hidden: int) -> Line:
    sizes = [len(layer.statistics) for layer in result.layers if layer.statistics]
    layers = f"{plural(len(sizes), 'layer')} ({plural(sum(sizes), 'tensor')})"
    if not result.findings:
        return Styled(f"no findings in {layers}", "green")
    counts = Counter(finding.severity for finding in result.findings)
    found = " and ".join(plural(count, severity) for severity, count in counts.items())
    return f"{found} in {layers}" + (f"; {hidden:,} not shown (see --layers)" if hidden else "")


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, screen_width(), initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _scale(scale: float | None) -> str:
    return "frozen" if scale == 0 else number_text(scale)
