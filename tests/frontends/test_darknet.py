"""Against the outputs that Darknet recorded, and against arithmetic for what only pjreddie's fork computes."""

import random
import re
from contextlib import suppress

import numpy as np
import pytest

import nnconvert
from nnconvert._errors import NnconvertError, UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.darknet import CLASS_NAMES
from nnconvert._frontends.input_shape import lower_with_guess
from nnconvert._frontends.lower import lower
from tests.support.cases import Case, cases
from tests.support.darknet_files import write_net
from tests.support.lowering import assert_close, runner

RECORDED = cases("darknet*/*")
HEAD = "convolutional filters=6 activation=linear"  # 24 floats
YOLO = "yolo classes=1 anchors=1,2"


def tolerance(case):
    return 2e-4 if "pjreddie" in case.facts["written_by"] else 2e-5  # that fork has another epsilon


@pytest.mark.parametrize("case", RECORDED)
def test_exports_give_darknets_outputs(case, tmp_path):
    graph = lower_with_guess(open_checkpoint(case.file), None, opset=17)
    (x,) = case.arrays("input")
    assert graph.inputs[0].shape == (1, *x.shape[1:])
    assert_close(runner(tmp_path, graph)(x), case.arrays("output"), tolerance(case))


@pytest.mark.parametrize("name", ["darknet/yolov2-reorg-region", "darknet/yolov4-tiny-route-groups"])
def test_boxes_are_right_at_another_size_than_the_exports(name, tmp_path):
    case = Case(name)
    run = runner(tmp_path, lower(open_checkpoint(case.file), [(1, 3, 32, 32)]))
    assert_close(run(*case.arrays("input")), case.arrays("output"), tolerance(case))


def test_profile_takes_the_cfgs_size_for_no_guess():
    result = nnconvert.profile(Case("darknet/scale-channels-sam").file, runs=1)
    assert [layer.name for layer in result.layers] == list("0123456")
    assert not any("guess" in note for note in result.notes)


def test_every_layer_has_a_recorded_output():
    recorded = {m.type for case in RECORDED for _, m in open_checkpoint(case.values[0].file).named_modules()}
    assert set(CLASS_NAMES) - recorded == {"empty"}


def test_a_shortcut_from_larger_maps_takes_every_second_cell(tmp_path):
    file = write_net(tmp_path, ["empty", "maxpool size=2 stride=2", "shortcut from=0"])
    x = np.random.default_rng(0).random((2, 3, 4, 4), np.float32)
    wanted = x.reshape(2, 3, 2, 2, 2, 2).max((3, 5)) + x[:, :, ::2, ::2]
    assert_close(runner(tmp_path, lower(open_checkpoint(file), [x.shape]))(x), [wanted], 1e-6)


@pytest.mark.parametrize(
    ("sections", "floats", "words"),
    [
        ([HEAD, "Gaussian_yolo"], 24, r"1 \(Gaussian_yolo\) is a Darknet layer"),
        ([f"{HEAD} xnor=1"], 24, "xnor is 1"),
        ([f"{HEAD} antialiasing=1"], 24, "antialiasing is 1"),
        ([f"{HEAD} novel=1"], 24, "sets novel"),
        (["convolutional activation=leaky#0.1"], 4, "activation is 'leaky#0.1'"),  # which Darknet takes for relu
        (["convolutional activation="], 4, "activation is ''"),
        (["convolutional filters=3", "convolutional filters=3 share_index=0 batch_normalize=1"], 12, "it shares"),
        (["convolutional size=3 dilation=2"], 28, "dilated"),
        (["activation activation=mish"], 0, "mish, which Darknet does not compute"),
        (["softmax tree=9k.tree"], 0, "sets tree"),
        (["empty", "shortcut from=0 alpha=2"], 0, "alpha is 2"),
        (["empty", "shortcut from=0 weights_type=per_channel"], 6, "weights_type"),
        ([HEAD, "region classes=1 anchors=1,2"], 24, "no softmax=1"),
        ([HEAD, f"{YOLO} mask=1"], 24, "mask is 1"),
        ([HEAD, f"{YOLO} num=2"], 24, "anchors are not 2 pairs"),
        ([HEAD, "yolo classes=2 anchors=1,2"], 24, "call for filters=7"),
        ([HEAD, YOLO, "maxpool"], 24, "reads the output of the head 1"),
    ],
)
def test_what_is_in_doubt_is_refused_by_name(tmp_path, sections, floats, words):
    checkpoint = open_checkpoint(write_net(tmp_path, sections, floats))
    with pytest.raises(UnsupportedError, match=words):
        lower(checkpoint, [(1, 3, 4, 4)])


@pytest.mark.parametrize("case", cases("darknet-layers/*"))
def test_any_number_in_a_cfg_gives_a_graph_or_one_of_our_errors(tmp_path, case):
    text, rng = (case.folder / "model.cfg").read_text(), random.Random(0)
    for _ in range(40):
        start, end = rng.choice([match.span() for match in re.finditer(r"(?<=[=,])[-\d.]+", text)])
        number = rng.choice(("0", "1", "-1", "7", "-7", "2147483647", "99999999999", "1e999", "0.5", "1,2", "x"))
        (tmp_path / "net.cfg").write_text(text[:start] + number + text[end:])
        with suppress(NnconvertError):
            lower(open_checkpoint(case.file, graph=tmp_path / "net.cfg"), [case.arrays("input")[0].shape])
