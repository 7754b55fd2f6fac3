"""Stores an embedding once where the head shares it. The tracer writes a transposed copy, up to a third of the file."""

import numpy as np
import onnx_ir


def tie_embeddings(graph: onnx_ir.Graph) -> None:
    """The copy becomes a Transpose node, which runtimes fold as they load."""
    stored = {value: value.const_value for value in graph.initializers.values() if value.const_value is not None}
    tables = {node.inputs[0] for node in graph if node.op_type == "Gather"}
    for product in [node for node in graph if node.op_type == "MatMul"]:
        copy = product.inputs[1]
        if copy not in stored or copy in tables:
            continue
        for table in (value for value in stored if value in tables):
            if _is_transposed(stored[copy], stored[table]):
                graph.insert_before(product, transpose := onnx_ir.node("Transpose", [table], {"perm": [1, 0]}))
                product.replace_input_with(1, transpose.outputs[0])
                break


def _is_transposed(copy: onnx_ir.TensorProtocol, table: onnx_ir.TensorProtocol) -> bool:
    is_alike = len(table.shape) == 2 and copy.shape.numpy() == table.shape.numpy()[::-1] and copy.dtype == table.dtype
    return is_alike and np.array_equal(copy.numpy(), table.numpy().T)
