"""Against the outputs that Caffe and OpenCV recorded, and against arithmetic for what they do not have."""

import random
import re
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

import nnconvert
from nnconvert._errors import NnconvertError, UnsupportedError, UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.caffe import CLASS_NAMES
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from tests.generators.caffe_layers import conv, layer, pool
from tests.support.caffe_files import field, saved_layer, write_net
from tests.support.cases import Case, cases
from tests.support.lowering import assert_close, exported_in_float16, runner

RECORDED = cases("caffe*/*")
X = np.random.default_rng(0).standard_normal((2, 2, 5, 4), np.float32)


def lowered(folder, layers, shape=X.shape, **weights):
    return lower(open_checkpoint(write_net(folder, shape, layers, **weights)), [shape])


@pytest.mark.parametrize("case", RECORDED)
def test_exports_give_caffes_outputs(case, tmp_path):
    inputs = case.arrays("input")
    graph = lower(open_checkpoint(case.file), [x.shape for x in inputs], opset=17)
    run = runner(tmp_path, graph)
    assert [port.name for port in graph.outputs] == case.facts["output_names"]
    assert_close(run(*inputs), case.arrays("output"), 2e-5)
    if "other_size" in case.facts:
        assert_close(run(*case.arrays("input", "other_size")), case.arrays("output", "other_size"), 2e-5)


def test_every_layer_has_a_recorded_output():
    recorded = {m.type for case in RECORDED for _, m in open_checkpoint(case.values[0].file).named_modules()}
    assert set(CLASS_NAMES) - recorded == {"Clip", "Swish"}  # newer than Caffe 1.0


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (layer("Clip", "y", "data", "clip", "min: -0.5 max: 0.25"), X.clip(-0.5, 0.25)),
        (layer("Swish", "y", "data", "swish", "beta: 3"), X / (1 + np.exp(-3 * X))),
        (layer("Permute", "y", "data", "permute", "order: 3"), X.transpose(3, 0, 1, 2)),
        (
            pool("y", "pool: AVE kernel_size: 2 stride: 2 round_mode: FLOOR"),
            X[:, :, :4].reshape(2, 2, 2, 2, 2, 2).mean((3, 5)),
        ),
        (layer("Interp", "y", "data", "interp", "shrink_factor: 4"), X[:, :, ::4, :1]),
    ],
)
def test_layers_against_arithmetic(tmp_path, text, wanted):
    assert_close(runner(tmp_path, lowered(tmp_path, [text]))(X), [wanted], 2e-5)


def test_a_copy_is_not_changed_by_work_in_place_on_it(tmp_path):
    layers = [layer("Dropout", "copy"), layer("ReLU", "relu", "copy", tops="copy"), layer("TanH", "tanh")]
    assert_close(runner(tmp_path, lowered(tmp_path, layers))(X), [X.clip(0), np.tanh(X)], 2e-5)


def test_the_model_has_the_blobs_names_and_the_declared_shapes(tmp_path):
    graph = lower_with_guess(open_checkpoint(Case("caffe/shared-params-siamese").file), None)
    assert [(port.name, port.shape) for port in graph.inputs] == [("left", (2, 2, 7, 5)), ("right", (2, 2, 7, 5))]
    assert not any("guess" in note for note in graph.notes)
    with pytest.raises(UsageError, match=r"takes 2 inputs \(left, right\), but gets 1"):
        lower_with_guess(open_checkpoint(Case("caffe/shared-params-siamese").file), [(2, 2, 7, 5)])
    graph = lowered(tmp_path, [layer("ReLU", "relu", tops="data")])
    assert [port.name for port in (*graph.inputs, *graph.outputs)] == ["data", "data_1"]


def test_a_snapshot_has_no_size_so_one_is_guessed():
    graph = lower_with_guess(open_checkpoint(Case("caffe/snapshot-alone").file), None)
    assert [port.name for port in graph.inputs] == ["data"]
    assert "is a guess" in graph.notes[0]
    assert any("mean_value [128.0]" in note for note in graph.notes)


def test_a_count_of_detections_is_open_and_bounded():
    (output,) = lower(open_checkpoint(Case("caffe/ssd-face-detector").file), [(2, 3, 21, 27)]).outputs
    assert (output.axes, output.shape) == ((1, 1, None, 7), (1, 1, 2 * 200, 7))


def test_a_detector_exports_in_float16(tmp_path):
    case = Case("caffe/ssd-face-detector")
    (x,), (wanted,) = case.arrays("input"), case.arrays("output")
    (found,) = exported_in_float16(tmp_path, case.file, x)
    assert found.dtype == np.float16
    assert_close([found[0, 0, 0]], [wanted[0, 0, 0]], 1e-2)


@pytest.mark.parametrize(
    ("text", "blobs", "words"),
    [
        (layer("ROIPooling", "y"), [], r"y \(ROIPooling\) is a Caffe layer"),
        (layer("Python", "y", "data", "python", "module: 'm' layer: 'Flip'"), [], "runs m.Flip"),
        (layer("Dropout", "y", "data", "dropout", "scale_train: false"), [], "sets scale_train"),
        (layer("ReLU", "y", "data", "quantization", "bw: 8"), [], "sets quantization_param"),
        (layer("DetectionOutput", "y", "data", "detection_output", "nms_param { soft: true }"), [], "sets soft"),
        (pool("y", "pool: STOCHASTIC kernel_size: 2"), [], "pool is 'STOCHASTIC'"),
        (pool("y", "kernel_size: 2 kernel_h: 2 kernel_w: 2"), [], "kernel_h"),
        (layer("Pooling", "y", "data", "pooling", "kernel_size: 2", "y mask"), [], "2 tops"),
        (layer("ReLU", "y", "data data"), [], "2 bottoms"),
        (layer("ReLU", "y", "nowhere"), [], "reads 'nowhere'"),
        (layer("Scale", "y", "data", "scale", "filler { value: 2 }"), [], "holds no weight for it"),
        (conv("y", "num_output: 1 kernel_size: 1"), [np.ones((1, 2, 1, 1))], "holds no bias"),
        (
            conv("y", "num_output: 1 kernel_size: 1 bias_term: false"),
            [np.ones((1, 2, 1, 1)), [1]],
            "no use for its bias",
        ),
        (conv("y", "num_output: 2 kernel_size: 1"), [np.ones((1, 2, 1, 1))], "num_output is 2"),
        (conv("y", "num_output: 1 kernel_size: 1 axis: 2"), [np.ones((1, 2, 1, 1))], "axis is 2"),
        (
            layer("InnerProduct", "y", "data", "inner_product", "num_output: 2"),
            [np.ones((40, 2))],
            r"call for \[2, 40\]",
        ),
    ],
)
def test_what_is_in_doubt_is_refused_by_name(tmp_path, text, blobs, words):
    with pytest.raises(UnsupportedError, match=words):
        lowered(tmp_path, [text], y=blobs)


def test_an_unknown_layer_that_no_output_needs_is_no_obstacle(tmp_path):
    layers = [layer("ReLU", "y"), layer("Mystery", "side"), 'layer { type: "Silence" bottom: "side" }']
    assert [each.name for each in lowered(tmp_path, layers).layers] == ["y"]


@pytest.mark.parametrize(
    ("kind", "more", "words"),
    [
        ("Pooling", field(121, field(2, 2) + field(13, 0)), "sets field 13"),  # round_mode, or a fork's ceil_mode
        ("TanH", field(8, field(1, 0)), "in training"),
        ("BatchNorm", field(10, 0) + field(139, field(1, 0)), "in training"),
    ],
)
def test_a_caffemodel_alone_may_need_its_prototxt(tmp_path, kind, more, words):
    (tmp_path / "m").write_bytes(saved_layer("data", "Data", bottom=None) + saved_layer("y", kind, more=more))
    with pytest.raises(UnsupportedError, match=f"{words}.*--graph"):
        lower(open_checkpoint(tmp_path / "m"), [X.shape])


@pytest.mark.parametrize(
    "name", ["caffe-layers/windows", "caffe-layers/shaping", "caffe-layers/weighted", "caffe-layers/detections"]
)
def test_any_number_in_a_prototxt_gives_a_graph_or_one_of_our_errors(tmp_path, name):
    case, rng = Case(name), random.Random(0)
    text = (case.folder / "model.prototxt").read_text()
    for _ in range(40):
        start, end = rng.choice([match.span() for match in re.finditer(r"(?<=: )[-\d.]+", text)])
        number = rng.choice(("0", "1", "-1", "7", "-7", "2147483647", "99999999999", "inf", "nan", "1e-40"))
        (tmp_path / "net.prototxt").write_text(text[:start] + number + text[end:])
        with suppress(NnconvertError):
            lower(open_checkpoint(case.file, graph=tmp_path / "net.prototxt"), [case.arrays("input")[0].shape])


def test_a_reshape_to_one_sample_fixes_the_batch_and_pictures_get_the_declared_size(tmp_path):
    net = write_net(tmp_path, (1, 3, 4, 6), [layer("Reshape", "y", "data", "reshape", "shape {dim: 1 dim: -1 dim: 2}")])
    pictures = [tmp_path / f"{level}.png" for level in (51, 102, 255)]
    for number, picture in enumerate(pictures):
        Image.new("RGB", (9 + number, 7), (int(picture.stem),) * 3).save(picture)
    (found,) = nnconvert.run(net, *pictures, keep=True, device="cpu").arrays()
    np.testing.assert_allclose(found, np.broadcast_to(np.array([0.2, 0.4, 1])[:, None, None], (3, 36, 2)), 1e-6)
    assert nnconvert.export(net, tmp_path / "net.onnx").inputs[0].shape[0] == 1
