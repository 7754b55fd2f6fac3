"""What ONNX nodes say about their tensors: which way round they are, whose they were, and if they are weights."""

import re
from dataclasses import dataclass, field

from nnconvert._errors import blaming
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.wire import Wire
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.source import Source

_TAKING_SETTINGS = frozenset({"Resize", "Upsample", "Clip", "Pad"})
# An exporter that transposes a Linear's weight ahead of time gives the result a name like these.
_MADE_UP = re.compile(r"(onnx::MatMul_|val_)?[0-9]+")


@dataclass
class Uses:
    transposed: dict[str, bool] = field(default_factory=dict)  # whether a layer's matrix is stored as [in, out]
    implied_names: dict[str, str] = field(default_factory=dict)  # for a made-up name, the one that its bias implies
    settings: set[str] = field(default_factory=set)  # what only configures an operator


def find_uses(checkpoint: Checkpoint) -> Uses:
    source = Source(checkpoint.contents.main_file)
    with blaming(source.shown_as):
        return _uses(Wire(source, "the ONNX model"), f"{checkpoint.part}." if checkpoint.part else "")


def _uses(wire: Wire, prefix: str) -> Uses:
    uses, products = Uses(), {}
    for node in wire.root().message(pb.Model.GRAPH).messages(pb.Graph.NODES):
        operator = node.text(pb.Node.OPERATOR)
        inputs = [name.removeprefix(prefix) for name in node.texts(pb.Node.INPUTS)]
        if len(inputs) < 2:
            continue
        if operator in ("MatMul", "Gemm") and (inputs[1].endswith("weight") or _MADE_UP.fullmatch(inputs[1])):
            uses.transposed[inputs[1]] = not any(
                attribute.text(pb.Attribute.NAME) == "transB" and attribute.integer(pb.Attribute.INTEGER)
                for attribute in node.messages(pb.Node.ATTRIBUTES)
            )
            products[node.text(pb.Node.OUTPUTS)] = inputs[1]
        elif operator == "Add":
            for product, bias in (inputs[:2], inputs[1::-1]):
                if bias.endswith("bias") and _MADE_UP.fullmatch(products.get(product, "")):
                    uses.implied_names[products[product]] = bias.removesuffix("bias") + "weight"
        elif operator in _TAKING_SETTINGS:
            uses.settings.update(inputs[1:])
    return uses
