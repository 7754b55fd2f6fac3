"""What ONNX nodes say about their tensors: which way round they are, whose they were, and if they are weights."""

import re

from nnconvert._errors import blaming
from nnconvert._formats.parsing import onnx_fields as pb
from nnconvert._formats.parsing.wire import Wire
from nnconvert._model.checkpoint import Checkpoint, TensorUses
from nnconvert._model.source import Source

_TAKING_SETTINGS = frozenset({"Resize", "Upsample", "Clip", "Pad"})
# An exporter that transposes a Linear's weight ahead of time gives the result a name like these.
_MADE_UP = re.compile(r"(onnx::MatMul_|val_)?[0-9]+")


def find_uses(checkpoint: Checkpoint) -> TensorUses:
    source = Source(checkpoint.contents.main_file)
    with blaming(source.shown_as):
        return _uses(Wire(source, "the ONNX model"), f"{checkpoint.part}." if checkpoint.part else "")


def _uses(wire: Wire, prefix: str) -> TensorUses:
    uses, products = TensorUses({}, {}, set()), {}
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
