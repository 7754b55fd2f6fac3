"""Small ONNX files, from the standard's own text form."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import nnconvert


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


def changed(source="m.onnx", **flags):
    """Exports to out.onnx, which has to pass the standard's full check."""
    result = nnconvert.export(source, "out.onnx", force=True, **flags)
    onnx.checker.check_model("out.onnx", full_check=True)
    return result


def assert_same(*inputs, tolerance=1e-5):
    """out.onnx computes what m.onnx does."""
    for found, wanted in zip(run_onnx("out.onnx", *inputs), run_onnx("m.onnx", *inputs), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max())


def operators(path="out.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


def save_convnet(batch="n", opset=20):
    nodes = """c = Conv<pads = [1, 1, 1, 1]>(x, w) b = BatchNormalization(c, gain, shift, shift, variance) r = Relu(b)
        p = GlobalAveragePool(r) f = Reshape(p, flat) y = Gemm<transB = 1>(f, v)"""
    weights = {"w": normal(32, 3, 3, 3), "gain": normal(32), "shift": normal(32, seed=1), "v": normal(10, 32)}
    flat = [-1 if batch == "n" else batch, 32]
    text = f"(float[{batch}, 3, 8, 8] x) => (float[{batch}, 10] y) {{ {nodes} }}"
    return save_onnx(text, opset, flat=flat, variance=1 + normal(32, seed=2) ** 2, **weights)
