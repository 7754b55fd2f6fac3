"""Small ONNX files, from the standard's own text form."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def save_onnx(text, opset=20, path="m.onnx", **weights):
    """`text` is a graph without its name: '(float[2] x) => (float[2] y) { y = Relu(x) }'."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> model {text}')
    for name, values in weights.items():
        array = np.asarray(values)
        model.graph.initializer.append(
            numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name)
        )
    onnx.save(model, path)
    return Path(path)


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
