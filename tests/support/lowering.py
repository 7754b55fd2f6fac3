"""Builds graphs, from a torch model's file or from layer functions, and runs them in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import torch

import nnconvert
from nnconvert._formats.open import open_checkpoint
from nnconvert._formats.write.onnx import write_onnx
from nnconvert._frontends.lower import lower
from nnconvert._layers.assemble import assemble
from nnconvert._layers.builder import Builder
from nnconvert._layers.value import leaves
from nnconvert._model.module import Module
from tests.support.onnx_files import run_onnx
from tests.support.random_models import flat, forward


def lowered(folder, model, shape, **options):
    torch.save(model, folder / "model.pth")
    return lower(open_checkpoint(folder / "model.pth"), [tuple(shape)], **options)


def built(layers, shape):
    """The graph of `layers(builder, input)`."""
    b = Builder(Module(""), 20)
    return assemble(b, list(leaves(layers(b, b.add_input(shape)))), [])


def runner(folder, graph):
    """A function from input arrays to output arrays. The file must pass ONNX's own strict check."""
    path = folder / "model.onnx"
    write_onnx(path, graph)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda *arrays: session.run(
        None, {port.name: np.asarray(x, port.dtype.name) for port, x in zip(graph.inputs, arrays, strict=True)}
    )


def exported_in_float16(folder, file, x):
    """The outputs for `x` of the file's export with --dtype f16."""
    path = folder / "half.onnx"
    result = nnconvert.export(file, path, dtype="f16", input_shapes=[tuple(x.shape)], verify=False)
    onnx.checker.check_model(path, full_check=True)
    return run_onnx(path, np.asarray(x, result.inputs[0].dtype))


def assert_close(found, wanted, tolerance=2e-4):
    for have, want in zip(found, map(np.asarray, wanted), strict=True):
        assert have.shape == want.shape
        np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * max(np.abs(want).max(), 0.1))


def assert_matches_torch(folder, model, x, other_sizes=3, **options):
    """At the size of `x`, and at others on every axis that the graph declares dynamic. Returns the graph."""
    graph = lowered(folder, model.eval(), x.shape, **options)
    run = runner(folder, graph)
    wanted = flat(forward(model, x))
    assert [port.shape for port in graph.outputs] == [tuple(y.shape) for y in wanted]
    assert_close(run(x), wanted)
    rng = np.random.default_rng(0)
    for _ in range(other_sizes):
        shape = [
            n if isinstance(axis, int) else int(rng.integers(1, n + 6))
            for axis, n in zip(graph.inputs[0].axes, x.shape, strict=True)
        ]
        other = (
            torch.randn(shape) if x.is_floating_point() else torch.randint(graph.inputs[0].index_range[1] + 1, shape)
        )
        if (result := forward(model, other)) is not None:
            assert_close(run(other), flat(result))
            for port, y in zip(graph.outputs, flat(result), strict=True):
                assert all(axis == n for axis, n in zip(port.axes, y.shape, strict=True) if isinstance(axis, int))
    return graph
