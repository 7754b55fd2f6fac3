"""Reading cfg files and their weights, and finding each one's other half."""

import shutil
import struct

import pytest

import nnconvert
from nnconvert._errors import UnreadableError, UsageError
from nnconvert._formats.open import open_checkpoint
from tests.generators.darknet_layers import cfg_text
from tests.support.cases import Case, cases
from tests.support.darknet_files import write_net
from tests.support.mutations import assert_survives_mutations

TINY = Case("darknet/yolov4-tiny-route-groups")
CONV = "convolutional filters=2 activation=linear"  # 8 floats on 3 channels


@pytest.mark.parametrize("case", cases("darknet/*"))
def test_weights_and_layers_are_those_that_darknet_holds(case):
    checkpoint = open_checkpoint(case.file)
    found = sorted((t.sha256(), list(t.shape)) for t in checkpoint.tensors.values())
    assert found == sorted((t["sha256"], t["shape"]) for t in case.facts["weights"].values())
    assert [child.type for child in checkpoint.module.children.values()] == case.facts["layers"]


def test_tensors_have_torchs_names_and_order():
    tensors, stored = open_checkpoint(TINY.file).tensors, TINY.facts["weights"]
    names = {
        "weight": "weights",
        "bn.weight": "scales",
        "bn.bias": "biases",
        "bn.running_mean": "rolling_mean",
        "bn.running_var": "rolling_variance",
    }
    assert list(tensors)[:5] == [f"0.{name}" for name in names]
    assert [tensors[f"0.{name}"].sha256() for name in names] == [stored[f"0.{n}"]["sha256"] for n in names.values()]


def test_either_half_names_the_other(tmp_path):
    cfg = TINY.folder / "yolov4-tiny-obj.cfg"
    weights = shutil.copyfile(TINY.file, tmp_path / "last")
    for checkpoint in (
        open_checkpoint(cfg),
        open_checkpoint(cfg, weights=weights),
        open_checkpoint(weights, graph=cfg),
    ):
        assert checkpoint.module.output_names == ("yolo_12", "yolo_19")
    with pytest.raises(UsageError, match=r"without a cfg.*--graph"):
        open_checkpoint(weights)
    with pytest.raises(UnreadableError, match="no Darknet weights file"):
        open_checkpoint(cfg, weights=Case("bigdl/frozen-layer").file)


def test_a_cfg_is_chosen_by_its_size_and_then_by_its_name(tmp_path):
    file = write_net(tmp_path, [CONV], 8).rename(tmp_path / "mine_final.weights")
    (tmp_path / "wider.cfg").write_text(cfg_text((4, 4), ["convolutional filters=3"]))
    (tmp_path / "setup.cfg").write_text("[metadata]\nname=x\n")
    assert open_checkpoint(file).contents.files[1].name == "net.cfg"
    shutil.copyfile(tmp_path / "net.cfg", tmp_path / "other.cfg")
    with pytest.raises(UsageError, match=r"net\.cfg, other\.cfg\. Name one with --graph"):
        open_checkpoint(file)
    shutil.copyfile(tmp_path / "net.cfg", tmp_path / "mine.cfg")
    assert open_checkpoint(file).contents.files[1].name == "mine.cfg"


@pytest.mark.parametrize(
    ("floats", "words"), [(0, "before layer 0"), (8, "before layer 2"), (13, "inside layer 2"), (15, "does not fit")]
)
def test_weights_that_do_not_fit_their_cfg_are_an_error(tmp_path, floats, words):
    file = write_net(tmp_path, [CONV, "maxpool", CONV], floats)
    for half in (file, file.with_suffix(".cfg")):
        with pytest.raises(UnreadableError, match=f"{words}.*has {20 + 4 * floats} bytes.*calls for 76"):
            open_checkpoint(half)


def test_a_file_that_ends_in_its_header_is_cut_off(tmp_path):
    file = write_net(tmp_path, [CONV], 8)
    file.write_bytes(struct.pack("<4i", 0, 2, 5, 0))
    with pytest.raises(UnreadableError, match="cut off"):
        open_checkpoint(file)


@pytest.mark.parametrize("minor", [0, 1])
def test_old_versions_have_a_short_counter(tmp_path, minor):
    file = write_net(tmp_path, [CONV])
    file.write_bytes(struct.pack("<4i8f", 0, minor, 0, 640, *range(8)))
    checkpoint = open_checkpoint(file)
    assert checkpoint.contents.metadata == {"version": f"0.{minor}.0", "images_seen": 640}
    assert checkpoint.tensors["0.bias"].read() == struct.pack("<2f", 0, 1)


def test_a_cfg_is_read_as_darknet_reads_it(tmp_path):
    file = write_net(tmp_path, [CONV], 8)
    text = "\ufeff# a\r\n[network]\r\nwidth = 4\r\nheight=4\r\nchannels=3\r\n"
    text += ";b\r\n[conv] # c\r\nfil ters=2 #3\r\nfilters=9\r\n"
    file.with_suffix(".cfg").write_bytes(text.encode())
    assert open_checkpoint(file.with_suffix(".cfg")).tensors["0.weight"].shape == (2, 3, 1, 1)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        (["lstm output=3"], r"\[lstm\] at line 6 .* does not know"),
        (["convolutional filters=two"], "filters=two, where it takes a whole number"),
        (["convolutional stride=0"], "stride=0"),
        (["convolutional size=9"], "leaves no output"),
        ([CONV, "route layers=-2"], "layers=-2, where it takes the numbers of layers before it"),
        ([CONV, "shortcut"], "has no from"),
        (["convolutional dontload=1"], "dontload"),
        (["convolutional oops"], "line 7 .* 'oops'"),
        (["upsample stride=99999"] * 3, "too large"),
        ([], "no layer"),
    ],
)
def test_a_bad_cfg_names_its_line(tmp_path, sections, words):
    with pytest.raises(UnreadableError, match=words) as raised:
        open_checkpoint(write_net(tmp_path, sections, 8))
    assert raised.value.file.name == "net.cfg"


def test_rates_and_frozen_layers(tmp_path):
    file = write_net(tmp_path, [CONV, "maxpool stopbackward=1", f"{CONV} learning_rate=0.1", CONV], 20)
    result = nnconvert.scaling(file)
    assert result.layerwise_scaled
    assert {each.name: each.scale_w for each in result.layers} == {"0": 0, "1": None, "2": 0.1, "3": 1}
    assert not nnconvert.scaling(TINY.file).layerwise_scaled


@pytest.mark.parametrize("name", ["darknet/yolov2-reorg-region", "darknet-layers/windows", "darknet-layers/branches"])
def test_mutations(tmp_path, name):
    folder = shutil.copytree(Case(name).folder, tmp_path / "net", ignore=shutil.ignore_patterns("*.npz", "*.json"))
    assert_survives_mutations(folder, tmp_path)
