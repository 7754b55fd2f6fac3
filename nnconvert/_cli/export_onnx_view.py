"""What an ONNX export wrote, and last of all what was proved."""

from nnconvert._cli.terminal import Line, Styled, print_lines, table
from nnconvert._forward.export import OnnxExport, OnnxPart
from nnconvert._forward.onnx_model import axes_text
from nnconvert._forward.proof import WORDINGS, Changes, Proof
from nnconvert._model.names import without_numbers
from nnconvert._weights.pairing.layers import grouped
from nnconvert._wording import bytes_text, plural, shape_text

_MOST_PORTS = 20


def show(result: OnnxExport) -> None:
    for part in result.parts:
        _show_graph(part)
    if not result.parts:
        _show_graph(result)


def _show_graph(result: OnnxExport | OnnxPart) -> None:
    model, *data = result.files
    beside = f" with its weights in {data[0].name}" if data else ""
    guess = [Styled(", fixed at a guessed input size", "yellow")] if result.fixed_at_guess else []
    lines: list[Line] = [
        ["wrote ", Styled(str(model), "bold"), f"{beside}: {bytes_text(result.bytes)}, opset {result.opset}", *guess]
    ]
    rows = [[f"  {value.name}", value.dtype, axes_text(value.shape)] for value in (*result.inputs, *result.outputs)]
    if len(rows) > _MOST_PORTS:  # as with a cache, which has four for each layer
        alike = grouped(rows, lambda row: (without_numbers(row[0]), *row[1:]))
        rows = [[f"{name} ({len(own)}x)", *rest] if own[1:] else own[0] for (name, *rest), own in alike.items()]
    verdict = _verdict(result.proof) if result.proof else [Styled("not verified", "yellow")]
    changes = _changes(result.changes, result.bytes) if result.changes else []
    print_lines([*lines, *table(rows, "<<<"), *changes, *verdict])


def _changes(changes: Changes, size: int) -> list[Line]:
    nodes = f"{changes.nodes_before:,} to {changes.nodes:,} nodes"
    sizes = f"{bytes_text(changes.bytes_before)} to {bytes_text(size)} ({size / changes.bytes_before:.0%})"
    facts = [f"{', '.join(changes.passes)}: {nodes}, {sizes}"]
    if changes.error:
        rms = f", {changes.rms_error:.1e} in rms" if changes.rms_error else ""
        facts.append(f"that moved the outputs by {changes.error:.1e} of their scale{rms}")
    if changes.top_agreement is not None:
        facts.append(f"the top class agrees for {changes.top_agreement:.1%} of {plural(changes.samples, 'sample')}")
    return list(facts)


def _verdict(proof: Proof) -> list[Line]:
    runs = " and ".join(dict.fromkeys(shape_text(shapes[0]) for shapes in proof.input_shapes if shapes))
    found = [f"compared {plural(proof.layers_compared, 'layer')}"] if proof.layers_compared else []
    found += [] if proof.error is None else [f"outputs are within {proof.error:.1e} of their scale"]
    facts = [f"ran {runs or 'it'} on {proof.device}", *(["; ".join(found)] if found else [])]
    style = "bold green" if proof.level != "shapes" and proof.wording == WORDINGS[proof.level] else "yellow"
    return [*(Styled(fact, "dim") for fact in facts), Styled(proof.wording, style)]
