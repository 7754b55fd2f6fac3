"""Against the outputs that Torch7 recorded."""

import random

import onnx
import pytest

from nnconvert._errors import NnconvertError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import exportable_parts, lower
from nnconvert._layers.errors import NeedsCodeError
from tests.support.cases import Case, cases
from tests.support.mutations import mutate
from tests.support.torch7_files import assert_close, exported

RUNNABLE = [case for case in cases("torch7/*", having="io") if not case.values[0].facts.get("needs_code")]
# Their softmax runs along the batch.
SAMPLES_INTERACT = {"torch7/split-table-maptable-bottle", "torch7/reshape-view-batch-modes"}


@pytest.mark.parametrize("case", RUNNABLE)
def test_exports_give_torch7s_outputs(case, tmp_path):
    inputs, outputs = case.arrays("input"), case.arrays("output")
    graph, run = exported(case.file, tmp_path, [x.shape for x in inputs])
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_close(run(*inputs), outputs)
    assert [port.shape for port in graph.outputs] == [y.shape for y in outputs]
    if graph.inputs[0].axes[0] != "batch":
        assert any("fixes" in note for note in graph.notes)
    elif case.name not in SAMPLES_INTERACT:
        for rows in ([-1], [1, 0, 0, 1, 1]):
            assert_close(run(*(x[rows] for x in inputs)), [y[rows] for y in outputs])


@pytest.mark.parametrize("name", ["lenet-tanh-logsoftmax", "gpu-cudnn-resnet", "dcgan-discriminator"])
def test_a_guessed_shape_keeps_the_batch_dynamic(name):
    case = Case(f"torch7/{name}")
    graph = lower_with_guess(open_checkpoint(case.file), None)
    assert graph.outputs[0].axes == ("batch", *case.arrays("output")[0].shape[1:])


@pytest.mark.parametrize(("name", "class_name"), [("layer", "nn.WobbleGate"), ("container", "mylab.BlendBranches")])
def test_a_users_class_is_refused_by_name(name, class_name):
    checkpoint = open_checkpoint(Case(f"torch7/custom-{name}-class").file)
    with pytest.raises(NeedsCodeError, match=class_name) as refusal:
        lower(checkpoint, [(2, 4)])
    parts = exportable_parts(checkpoint.module)
    assert parts
    assert refusal.value.name not in parts


@pytest.mark.parametrize(
    "name", ["nngraph-unet", "sequence-tables-and-reductions", "four-byte-longs-convnet", "v2015-running-std-mlp-ascii"]
)
def test_damage_gives_a_graph_or_our_error(name, tmp_path):
    case, rng, path = Case(f"torch7/{name}"), random.Random(0), tmp_path / "model.t7"
    shapes, data, lowered = [x.shape for x in case.arrays("input")], case.file.read_bytes(), 0
    for _ in range(100):
        path.write_bytes(mutate(data, rng))
        try:
            graph = lower(open_checkpoint(path), shapes)
            lowered += all(len(tensor.read()) == tensor.nbytes for tensor in graph.constants.values())
        except NnconvertError:
            continue
    assert 0 < lowered < 100
