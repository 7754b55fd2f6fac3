"""What an ONNX graph's nodes say about its matrices: which way round they are, and whose they were."""

import re

from nnconvert._errors import UnsupportedError, blaming
from nnconvert._formats.wire import Wire
from nnconvert._model.checkpoint import Checkpoint
from nnconvert._model.source import Source

# Field numbers from onnx.proto, a message to a line.
_GRAPH = 7
_NODES = 1
_INPUTS, _OUTPUTS, _OPERATOR, _ATTRIBUTES = 1, 2, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_INTEGER = 1, 3

# An exporter that transposes a Linear's weight ahead of time gives the result a name like these.
_MADE_UP = re.compile(r"(onnx::MatMul_|val_)?[0-9]+")


def describe_matrices(checkpoint: Checkpoint) -> tuple[dict[str, bool], dict[str, str]]:
    """Whether each layer's matrix is stored as [in, out]; and for a made-up name, the one that its bias implies."""
    source = Source(checkpoint.contents.files[0])
    with blaming(source.shown_as):
        if source.head[:1] != b"\x08":
            raise UnsupportedError("this ONNX model is inside an archive. Unpack it, and name the .onnx file.")
        return _describe(Wire(source, "the ONNX model"), f"{checkpoint.part}." if checkpoint.part else "")


def _describe(wire: Wire, prefix: str) -> tuple[dict[str, bool], dict[str, str]]:
    transposed, products, names = {}, {}, {}
    for node in wire.root().message(_GRAPH).messages(_NODES):
        operator, inputs = node.text(_OPERATOR), [name.removeprefix(prefix) for name in node.texts(_INPUTS)]
        if len(inputs) < 2:
            continue
        if operator in ("MatMul", "Gemm") and (inputs[1].endswith("weight") or _MADE_UP.fullmatch(inputs[1])):
            transposed[inputs[1]] = not any(
                attribute.text(_ATTRIBUTE_NAME) == "transB" and attribute.integer(_ATTRIBUTE_INTEGER)
                for attribute in node.messages(_ATTRIBUTES)
            )
            products[node.text(_OUTPUTS)] = inputs[1]
        elif operator == "Add":
            for product, bias in (inputs[:2], inputs[1::-1]):
                if bias.endswith("bias") and _MADE_UP.fullmatch(products.get(product, "")):
                    names[products[product]] = bias.removesuffix("bias") + "weight"
    return transposed, names
