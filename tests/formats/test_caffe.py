"""Reading caffemodels and prototxts, and finding each one's other half."""

import shutil

import numpy as np
import pytest

import nnconvert
from nnconvert import _limits
from nnconvert._errors import UnreadableError, UnsupportedError, UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.lower import lower
from nnconvert._model.arrays import to_array
from tests.generators.caffe_layers import conv, layer, prototxt
from tests.support.caffe_files import blob, field, saved_layer, write_net
from tests.support.cases import Case, cases
from tests.support.mutations import assert_survives_mutations

SYNTAX = Case("caffe/prototxt-syntax")
SHAPE = (1, 1, 2, 2)
KERNEL = np.full((1, 1, 1, 1), 2)
CONV = conv("conv", "num_output: 1 kernel_size: 1 bias_term: false")


def types(checkpoint):
    return [child.type for child in checkpoint.module.children.values()]


@pytest.mark.parametrize("case", cases("caffe/*"))
def test_weights_and_layers_are_those_that_caffe_holds(case):
    checkpoint = open_checkpoint(case.file)
    found = sorted((t.sha256(), t.dtype.name, list(t.shape)) for t in checkpoint.tensors.values())
    assert found == sorted((t["sha256"], t["dtype"], t["shape"]) for t in case.facts["weights"].values())
    assert [step.child for step in checkpoint.module.steps if step.child]
    assert set(types(checkpoint)) >= set(case.facts["layers"])
    assert list(checkpoint.module.output_names) == case.facts["output_names"]


def test_either_half_gives_the_same_model(tmp_path):
    weights = shutil.copyfile(SYNTAX.file, tmp_path / "weights.bin")
    (tmp_path / "elsewhere").mkdir()
    graph = shutil.copyfile(SYNTAX.folder / "model.prototxt", tmp_path / "elsewhere" / "net.txt")
    opened = [
        open_checkpoint(SYNTAX.folder / "model.prototxt"),
        open_checkpoint(weights, graph=graph),
        open_checkpoint(graph, weights=weights),
    ]
    for checkpoint in opened:
        assert types(checkpoint) == ["Input", "Convolution", "ReLU", "Pooling", "Power"]
        assert checkpoint.tensors["conv.weight"].sha256() == SYNTAX.facts["weights"]["conv.0"]["sha256"]
        assert len(checkpoint.contents.files) == 2
    with pytest.raises(UsageError, match=r"no caffemodel beside it.*--weights"):
        open_checkpoint(graph)
    with pytest.raises(UsageError, match="other half with --graph"):
        open_checkpoint(weights, weights=weights)
    with pytest.raises(UnreadableError, match="no caffemodel"):
        open_checkpoint(graph, weights=Case("bigdl/frozen-layer").file)


def test_the_prototxt_that_fits_is_taken_and_deploy_before_training(tmp_path):
    file = write_net(tmp_path, SHAPE, [CONV, layer("TanH", "tanh", "conv")], conv=[KERNEL])
    (tmp_path / "net.prototxt").rename(tmp_path / "Mine.PROTOTXT")
    others = {
        "train_val": [CONV, layer("EuclideanLoss", "loss", "conv data")],
        "wider": [conv("conv", "num_output: 3 kernel_size: 1")],
        "unrelated": [conv("other", "num_output: 1 kernel_size: 1")],
    }
    for name, layers in others.items():
        (tmp_path / f"{name}.prototxt").write_text(prototxt(SHAPE, layers))
    (tmp_path / "solver.prototxt").write_text('net: "train_val.prototxt"\nbase_lr: 0.1\n')
    checkpoint = open_checkpoint(file)
    assert checkpoint.module.output_names == ("tanh",)
    assert checkpoint.contents.notes == ["read with Mine.PROTOTXT, which lies beside it and fits"]


def test_of_two_prototxts_that_fit_neither_is_guessed(tmp_path):
    file = write_net(tmp_path, SHAPE, [CONV], conv=[KERNEL])
    (tmp_path / "net.prototxt").rename(tmp_path / "a.prototxt")
    (tmp_path / "b.prototxt").write_text(prototxt(SHAPE, [CONV, layer("TanH", "tanh", "conv")]))
    checkpoint = open_checkpoint(file)
    assert list(checkpoint.tensors) == ["conv.weight"]
    with pytest.raises(UnsupportedError, match=r"a\.prototxt, b\.prototxt\. Name one with --graph"):
        lower(checkpoint, [SHAPE])
    shutil.copyfile(file, tmp_path / "later.caffemodel")
    with pytest.raises(UsageError, match=r"later\.caffemodel, net\.caffemodel\. Name one with --weights"):
        open_checkpoint(tmp_path / "a.prototxt")


def test_weights_that_the_prototxt_leaves_out_are_kept(tmp_path):
    checkpoint = open_checkpoint(write_net(tmp_path, SHAPE, [CONV], conv=[KERNEL], head=[KERNEL, [1]]))
    assert list(checkpoint.tensors) == ["conv.weight", "head.weight", "head.bias"]
    assert "does not use the weights of 1 layer: head" in checkpoint.contents.notes[0]
    assert [each.name for each in lower(checkpoint, [SHAPE]).layers] == ["conv"]


def test_a_layer_takes_a_shared_blob_from_the_one_that_stores_it(tmp_path):
    towers = [each.replace("convolution_param", 'param { name: "w" } convolution_param') for each in (CONV, CONV)]
    towers[1] = towers[1].replace('"conv"', '"twin"')
    tensors = open_checkpoint(write_net(tmp_path, SHAPE, towers, conv=[KERNEL])).tensors
    assert tensors["twin.weight"] is tensors["conv.weight"]


def test_names_may_repeat_and_hold_dots(tmp_path):
    layers = [
        layer("ReLU", "features.0", tops="a"),
        CONV.replace('name: "conv"', 'name: "features.0"').replace('"data"', '"a"'),
        layer("ReLU", "", "conv", tops="b"),
    ]
    checkpoint = open_checkpoint(write_net(tmp_path, SHAPE, layers, **{"features.0": [KERNEL]}))
    assert list(checkpoint.module.children) == ["data", "features.0_1", "features.0", "ReLU_3"]
    assert [each.name for each in nnconvert.inspect(checkpoint).tensors] == ["features.0.weight"]


@pytest.mark.parametrize(
    ("rule", "state", "is_kept"),
    [
        ("include { phase: TRAIN } include { phase: TEST }", "", True),
        ("exclude { phase: TRAIN }", "", True),
        ("include { not_stage: 'a' }", "state { stage: 'a' }", False),
        ("include { stage: 'a' stage: 'b' }", "state { stage: 'a' }", False),
        ("include { stage: 'a' min_level: 1 }", "state { stage: 'a' level: 1 }", True),
        ("exclude { max_level: 0 }", "", False),
    ],
)
def test_rules_choose_the_layers(tmp_path, rule, state, is_kept):
    ruled = layer("TanH", "tanh", "conv")[:-1] + rule + "}"
    file = write_net(tmp_path, SHAPE, [CONV, ruled, state], conv=[KERNEL])
    assert ("TanH" in types(open_checkpoint(file))) == is_kept


def test_a_deploy_net_reports_the_rates_that_it_was_trained_with(tmp_path):
    file = write_net(tmp_path, SHAPE, [CONV], conv=[KERNEL])
    file.write_bytes(saved_layer("conv", blobs=[KERNEL], more=field(6, field(3, 0.1))))
    result = nnconvert.scaling(file)
    assert result.layerwise_scaled
    assert [(each.name, each.scale_w, each.scale_b) for each in result.layers][1:] == [("conv", 0.1, None)]


def test_doubles_and_unpacked_floats(tmp_path):
    doubles = field(8, np.float64([1.5, 2]).tobytes()) + field(7, field(1, 2))
    unpacked = field(5, 3.0) + field(5, 4.0) + field(7, field(1, 2))
    (tmp_path / "m").write_bytes(saved_layer("a", more=field(7, doubles) + field(7, unpacked)))
    found = [to_array(tensor).tolist() for tensor in open_checkpoint(tmp_path / "m").tensors.values()]
    assert found == [[1.5, 2], [3, 4]]


def test_weights_from_before_v1_run_under_a_current_prototxt(tmp_path):
    file = write_net(tmp_path, SHAPE, [CONV])
    file.write_bytes(field(2, field(1, field(1, "conv") + field(2, "conv") + field(50, blob(KERNEL))) + field(3, "c")))
    assert to_array(open_checkpoint(file).tensors["conv.weight"]).item() == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('layer { top: "a"\n', "line 1 .* never closed"),
        ('layer { top: "a" }\n}', "line 2 .* '}' where a field's name"),
        ("layer { top: a }", "top as 'a', where it takes a string in quotes"),
        ('layer { top: "a" name: "a"\n name: "b" }', "line 2 .* name a second time"),
        ('layer { top: "a" pooling_param { stride: 1.5 } }', "stride as '1.5', where it takes a whole number"),
        ('layer { top: "a" pooling_param { pool: "MAX" } }', "a name with no quotes"),
        ('layer { top: "a }', "where a value belongs"),
        ('layer { top: "\\x" }', "backslash"),
        ('layer { top: "a" } layers { top: "b" }', "mixes"),
        ('layer { top: "a" ' + "x { " * 200, "limit of 100"),
    ],
)
def test_a_bad_prototxt_names_its_line(tmp_path, text, words):
    (tmp_path / "net.prototxt").write_text(text)
    with pytest.raises(UnreadableError, match=words) as raised:
        open_checkpoint(SYNTAX.file, graph=tmp_path / "net.prototxt")
    assert raised.value.file.name == "net.prototxt"


def test_a_huge_prototxt_is_refused_unread(tmp_path):
    (tmp_path / "net.prototxt").write_text('layer { top: "a" }' + " " * _limits.GRAPH_TEXT_BYTES.most)
    with pytest.raises(UnreadableError, match="bytes in a prototxt"):
        open_checkpoint(tmp_path / "net.prototxt")


@pytest.mark.parametrize("values", [1, 3])
def test_a_blob_must_fill_its_shape(tmp_path, values):
    (tmp_path / "m").write_bytes(saved_layer("a", more=field(7, field(5, bytes(4 * values)) + field(7, field(1, 2)))))
    with pytest.raises(UnreadableError, match="damaged"):
        open_checkpoint(tmp_path / "m")


@pytest.mark.parametrize("name", ["snapshot-alone", "v1-no-prototxt"])
def test_a_file_that_ends_inside_a_layer_is_cut_off(tmp_path, name):
    data = Case(f"caffe/{name}").file.read_bytes()
    for length in (len(data) // 3, len(data) // 2, len(data) * 3 // 4):
        (tmp_path / "net.caffemodel").write_bytes(data[:length])
        with pytest.raises(UnreadableError, match="cut off"):
            open_checkpoint(tmp_path / "net.caffemodel")


@pytest.mark.parametrize(
    ("text", "words"), [("version https://git-lfs.github.com/spec/v1\n", "Git LFS"), ("", "empty")]
)
def test_a_caffemodel_that_is_a_failed_download_is_named(tmp_path, text, words):
    file = write_net(tmp_path, SHAPE, [CONV])
    file.write_text(text)
    with pytest.raises(UnreadableError, match=rf"net\.caffemodel: .*{words}"):
        open_checkpoint(tmp_path / "net.prototxt")
    with pytest.raises(UnreadableError, match=words):
        open_checkpoint(file, graph=tmp_path / "net.prototxt")


@pytest.mark.parametrize("name", ["snapshot-alone", "v1-no-prototxt", "prototxt-syntax", "train-val-phases"])
def test_mutations(tmp_path, name):
    folder = shutil.copytree(
        Case(f"caffe/{name}").folder, tmp_path / name, ignore=shutil.ignore_patterns("*.npz", "*.json")
    )
    assert_survives_mutations(folder, tmp_path)


@pytest.mark.parametrize("rule", ["", "include { phase: TRAIN }", 'include { stage: "other" }'])
def test_a_python_layer_of_any_phase_is_not_safe(tmp_path, rule):
    python = f'layer {{ name: "p" type: "Python" top: "p" {rule} python_param {{ module: "mine" }} }}'
    safety = nnconvert.inspect(write_net(tmp_path, SHAPE, [layer("ReLU", "y"), python])).safety
    assert (safety.verdict, safety.reasons) == ("unknown", ["has a Python layer, for which Caffe imports mine"])
