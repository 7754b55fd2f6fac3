"""Against the outputs that BigDL recorded, and against arithmetic for what it can no longer write."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from nnconvert._errors import NnconvertError, UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.bigdl import CLASS_NAMES
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from nnconvert._layers.errors import NeedsCodeError
from nnconvert._model.module import Module, Step
from tests.support.cases import Case, cases
from tests.support.lowering import assert_close, runner
from tests.support.mutations import mutate

EXPORTED = [case for case in cases("bigdl*/*") if not case.values[0].facts.get("may_refuse")]
# They reshape or select across the batch.
SAMPLES_INTERACT = ("axes", "windows")
X = np.float32([[-1, 2], [3, -4]])


def layer(kind, *children, steps=None, **settings):
    named = {str(position): child for position, child in enumerate(children)}
    return Module(f"com.intel.analytics.bigdl.nn.{kind}", "bigdl", children=named, attributes=settings, steps=steps)


def lowered(module, shape=X.shape):
    return lower(replace(open_checkpoint(Case("bigdl/frozen-layer").file), stored_module=module), [shape])


def shapes_of(case):
    return [x.shape for x in case.arrays("input")]


@pytest.mark.parametrize("case", EXPORTED)
def test_exports_give_bigdls_outputs(case, tmp_path):
    inputs, outputs = case.arrays("input"), case.arrays("output")
    graph = lower(open_checkpoint(case.file), shapes_of(case))
    run = runner(tmp_path, graph)
    assert_close(run(*inputs), outputs, 2e-5)
    assert [port.shape for port in graph.outputs] == [y.shape for y in outputs]
    if not case.folder.name.startswith(SAMPLES_INTERACT):
        for rows in ([-1], [1, 0, 0, 1, 1]):
            assert_close(run(*(x[rows] for x in inputs)), [y[rows] for y in outputs], 2e-5)


def test_every_class_has_a_recorded_output():
    recorded = {m.type for case in EXPORTED for _, m in open_checkpoint(case.values[0].file).named_modules()}
    assert set(CLASS_NAMES) - recorded == {"Graph"}  # the name of StaticGraph in 0.3


@pytest.mark.parametrize("name", ["lenet5-sequential", "vgg-batchnorm-ceil-pool", "nhwc-global-pool-weight-file-v2-4"])
def test_a_guessed_shape_keeps_the_batch_dynamic(name):
    case = Case(f"bigdl/{name}")
    graph = lower_with_guess(open_checkpoint(case.file), None)
    assert graph.outputs[0].axes == ("batch", *case.arrays("output")[0].shape[1:])


def test_a_view_keeps_a_batch_of_one():
    assert lowered(layer("View", sizes=[6]), (1, 2, 3)).outputs[0].axes == ("batch", 6)


@pytest.mark.parametrize(
    ("name", "problem"), [("recurrent-java", r"layer 0 \(Recurrent\)"), ("two-items-v2-4", "edges the file does not")]
)
def test_what_the_file_leaves_open_is_refused(name, problem):
    case = Case(f"bigdl-layers/{name}")
    with pytest.raises(NeedsCodeError, match=problem):
        lower(open_checkpoint(case.file), shapes_of(case))


def test_a_namesake_from_another_package_is_refused():
    with pytest.raises(NeedsCodeError, match=r"nn\.mkldnn\.ReLU"):
        lowered(layer("mkldnn.ReLU"))


WINDOW = {"kW": 2, "kH": 2, "dW": 3, "dH": 3, "padW": 0, "padH": 0}


@pytest.mark.parametrize(
    ("module", "problem"),
    [
        (layer("SoftMax", pos=2), "its pos is 2"),
        (layer("View", sizes=[-1]), r"its sizes is \[-1\]"),
        (layer("ELU", alpha="one"), "its alpha is one"),
        (layer("LeakyReLU"), "its negval is missing"),
        (layer("SelectTable", index=-1), "its index is -1"),
        (layer("SpatialCrossMapLRN", size=4), "its size is 4"),
        (layer("SpatialBatchNormalization", affine=False, eps=0.1), "no running_mean"),
        (layer("SpatialConvolution", **WINDOW | {"dW": 1, "padW": 2}), "as wide as its kernel"),
        (layer("SpatialAveragePooling", **WINDOW, ceilMode=True, countIncludePad=True), "last window is empty"),
    ],
)
def test_an_option_in_doubt_is_refused_by_name(module, problem):
    with pytest.raises(UnsupportedError, match=problem):
        lowered(module, (2, 1, 6, 6))


def test_a_copy_shields_its_input_from_a_layer_in_place(tmp_path):
    branch = layer("Sequential", layer("Dropout", scale=True), layer("ReLU", inplace=True))
    run = runner(tmp_path, lowered(layer("ConcatTable", branch, layer("Identity"))))
    assert_close(run(X), [np.maximum(X, 0), X])


def test_a_layer_that_runs_again_overwrites_its_first_output(tmp_path):
    shared = layer("Exp")
    run = runner(tmp_path, lowered(layer("ConcatTable", shared, layer("Sequential", layer("Abs"), shared))))
    assert_close(run(X), [np.exp(np.abs(X))] * 2)
    with pytest.raises(UnsupportedError, match="its own output"):
        lowered(layer("Sequential", shared, shared))


def test_an_earlier_result_of_an_instance_in_place_is_refused():
    shared = layer("ReLU", inplace=True)
    with pytest.raises(UnsupportedError, match=r"earlier result of layer 1\.1 \(ReLU\)"):
        lowered(layer("ConcatTable", shared, layer("Sequential", layer("Negative"), shared)))


def test_a_graph_in_place_is_exported_only_where_its_edges_fix_the_order(tmp_path):
    def graph(*steps):
        nodes = layer("Input"), layer("Abs"), layer("ReLU", inplace=True), layer("CAddTable", inplace=True)
        return layer("StaticGraph", *nodes, steps=(Step("0", (-1,)), *steps))

    residual = graph(Step("1", (0,)), Step("3", (0, 1)), Step("2", (2,)))
    assert_close(runner(tmp_path, lowered(residual))(X), [np.maximum(X + np.abs(X), 0)])
    for first, second in ("12", "21"):
        with pytest.raises(NeedsCodeError, match="when its node 2 runs"):
            lowered(graph(Step(first, (0,)), Step(second, (0,)), Step(None, (1, 2))))


@pytest.mark.parametrize("name", ["windows-v2-4", "axes-v2-4", "activations-v2-4", "graph-v2-4", "volumes-java"])
def test_damage_gives_a_graph_or_our_error(name, tmp_path):
    case, rng, path = Case(f"bigdl-layers/{name}"), random.Random(0), tmp_path / "model"
    shapes, data, graphs = shapes_of(case), case.file.read_bytes(), []
    for _ in range(60):
        path.write_bytes(mutate(data, rng))
        with suppress(NnconvertError):
            graphs.append(lower(open_checkpoint(path), shapes))
    assert 0 < len(graphs) < 60


@pytest.mark.parametrize("name", ["windows", "axes", "activations", "tables", "volumes", "channels-last"])
def test_any_value_of_a_setting_gives_a_graph_or_our_error(name):
    case, rng, refused = Case(f"bigdl-layers/{name}-v2-4"), random.Random(0), 0
    checkpoint, shapes = open_checkpoint(case.file), shapes_of(case)
    values = [None, 0, 1, -1, -7, 5, 2**31 - 1, -(2**31), 1e308, -0.5, True, "x", [], [0], [-1, -1], [9, 9], [[0, 1]]]
    for branch in checkpoint.module.children.values():
        for _, module in branch.named_modules():
            for setting, sound in list(module.attributes.items()):
                for module.attributes[setting] in rng.sample(values, 6):
                    try:
                        lower(replace(checkpoint, stored_module=branch), shapes)
                    except NnconvertError:
                        refused += 1
                module.attributes[setting] = sound
    assert refused
