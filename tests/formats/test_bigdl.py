import shutil
import struct

import pytest

from nnconvert._errors import UnreadableError, UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._formats.parsing.wire import field_header
from nnconvert._model.tensor import find_ties
from tests.support.cases import Case, cases
from tests.support.mutations import assert_survives_mutations

SPLIT = Case("bigdl/scale-set-on-container")
JAVA_START = b"\xac\xed\x00\x05"


def opened(name):
    return open_checkpoint(Case(name).file)


def hashes(checkpoint):
    return sorted(tensor.sha256() for tensor in checkpoint.tensors.values())


def recorded_hashes(case):
    return sorted(tensor["sha256"] for tensor in case.facts["weights"].values())


@pytest.fixture
def lone_model(tmp_path):
    return shutil.copyfile(SPLIT.file, tmp_path / "net.bigdl")


@pytest.mark.parametrize("case", cases("bigdl*/*"))
def test_weights_and_layers_are_those_that_bigdl_holds(case):
    checkpoint = open_checkpoint(case.file)
    found = sorted((t.sha256(), t.dtype.name, list(t.shape)) for t in checkpoint.tensors.values())
    assert found == sorted((t["sha256"], t["dtype"], t["shape"]) for t in case.facts["weights"].values())
    assert checkpoint.format == ("bigdl-java" if "java" in case.name else "bigdl")
    if "layers" in case.facts:
        leaves = [m.type for _, m in checkpoint.named_modules() if not m.children and m.type != "Input"]
        order = list if case.facts.get("layers_ordered", True) else sorted
        assert order(leaves) == order(case.facts["layers"])


@pytest.mark.parametrize("name", ["windows", "channels-last", "volumes", "axes", "tables", "graph", "trained"])
def test_both_formats_give_the_same_tree(name):
    def outline(checkpoint):
        return [
            (path, m.type, list(m.parameters), list(m.buffers), m.steps, m.options | {"scaleW": None})
            for path, m in checkpoint.named_modules()
        ]

    assert outline(opened(f"bigdl-layers/{name}-java")) == outline(opened(f"bigdl-layers/{name}-v2-4"))


def test_only_java_streams_hold_scales():
    scales = {
        name: {"w": m.attributes["scaleW"], "b": m.attributes["scaleB"]}
        for name, m in opened("bigdl/java-layers").named_modules()
    }
    changed = {name: scale for name, scale in scales.items() if scale != {"w": 1, "b": 1}}
    assert changed == Case("bigdl/java-layers").facts["scaled"]
    assert not any("scaleW" in m.attributes for _, m in opened("bigdl/frozen-layer").named_modules())


def test_a_graphs_nodes_are_in_running_order_under_their_users_names():
    children = opened("bigdl-layers/graph-v2-4").module.children
    assert list(children) == ["0", "same", "split", "3", "4", "5", "fc", "7", "8"]
    assert children["5"].attributes["name"] == "a.b"


def test_options_have_their_axes_in_the_tensors_order():
    layer = opened("bigdl-layers/volumes-v2-4").module.children["1"]
    assert layer.options == {"kernel": [2, 2, 3], "stride": [2, 3, 2], "padding": [0, 0, 1]}


def test_slices_of_one_storage_are_not_tied_but_shared_weights_are():
    assert not find_ties(opened("bigdl/flat-storage-after-forward").tensors)
    assert len(find_ties(opened("bigdl/graph-two-inputs-shared-conv-v2-4").tensors)) == 2
    first, _, last = opened("bigdl/same-module-twice-v0-3").module.children.values()
    assert first is last


def test_the_weight_file_is_found_by_its_storage_ids(lone_model):
    shutil.copyfile(SPLIT.folder / "model.bin", lone_model.with_name("anything"))
    shutil.copyfile(Case("bigdl/lenet-graph-weight-file-v0-5").folder / "model.bin", lone_model.with_name("net.bin"))
    checkpoint = open_checkpoint(lone_model)
    assert [path.name for path in checkpoint.contents.files] == ["net.bigdl", "anything"]
    assert hashes(checkpoint) == recorded_hashes(SPLIT)


def test_without_its_weight_file_a_model_lists_but_cannot_be_read(lone_model):
    checkpoint = open_checkpoint(lone_model)
    assert len(checkpoint.tensors) == len(SPLIT.facts["weights"])
    with pytest.raises(UnreadableError, match=r"weight file is missing.*--weights"):
        hashes(checkpoint)
    assert hashes(open_checkpoint(lone_model, weights=SPLIT.folder / "model.bin")) == recorded_hashes(SPLIT)


def test_of_several_fitting_weight_files_only_a_namesake_is_taken(lone_model):
    for name in ("epoch1.bin", "epoch2.bin"):
        shutil.copyfile(SPLIT.folder / "model.bin", lone_model.with_name(name))
    with pytest.raises(UnreadableError, match=r"epoch1\.bin, epoch2\.bin"):
        hashes(open_checkpoint(lone_model))
    assert open_checkpoint(lone_model.rename(lone_model.with_stem("epoch2"))).contents.files[1].name == "epoch2.bin"


@pytest.mark.parametrize(
    ("change", "problem"),
    [(lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:], "MD5"), (lambda data: data[:-30], "cut off")],
)
def test_a_broken_weight_file_is_named(lone_model, change, problem):
    lone_model.with_name("w.bin").write_bytes(change((SPLIT.folder / "model.bin").read_bytes()))
    with pytest.raises(UnreadableError, match=rf"w\.bin.*{problem}"):
        hashes(open_checkpoint(lone_model))


@pytest.mark.parametrize(
    ("model", "weights", "problem"),
    [
        ("scale-set-on-container", "lenet-graph-weight-file-v0-5/model.bin", "another model's"),
        ("scale-set-on-container", "frozen-layer/model.bigdl", "no BigDL weight file"),
        ("frozen-layer", "scale-set-on-container/model.bin", "holds its own weights"),
        ("java-frozen", "scale-set-on-container/model.bin", "holds its own weights"),
    ],
)
def test_a_wrong_weights_option_says_why(model, weights, problem):
    with pytest.raises(UsageError, match=problem):
        open_checkpoint(Case(f"bigdl/{model}").file, weights=SPLIT.folder.parent / weights)


def test_a_weight_file_is_told_what_it_is():
    with pytest.raises(UnreadableError, match="BigDL weight file"):
        open_checkpoint(SPLIT.folder / "model.bin")


@pytest.mark.parametrize("name", ["frozen-layer", "java-frozen"])
def test_a_cut_off_file_says_so(tmp_path, name):
    data = Case(f"bigdl/{name}").file.read_bytes()
    for length in range(100, len(data) - 400, len(data) // 40):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(UnreadableError, match="cut off"):
            open_checkpoint(tmp_path / "cut")


def java_class(name):
    """A serialisable class without fields or superclass."""
    return b"\x72" + struct.pack(">H", len(name)) + name + bytes(8) + b"\x02\x00\x00\x78\x70"


def nested_containers(depth):
    name = b"com.intel.analytics.bigdl.nn.Sequential"
    message = ending = field_header(7, len(name)) + name + field_header(9, 1) + b"1"
    for _ in range(depth):
        message = field_header(2, len(message)) + message + ending
    return message


def nested_arrays(depth):
    one_item = struct.pack(">i", 1)
    return JAVA_START + b"\x75" + java_class(b"[Lx;") + one_item + (b"\x75\x71\x00\x7e\x00\x00" + one_item) * depth


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (nested_containers(200), "levels of nested modules"),
        (nested_arrays(30_000), "levels of nesting"),
        (nested_arrays(10_000) + b"\x70", "not a BigDL model"),
        (JAVA_START + b"\x75" + java_class(b"[D") + struct.pack(">i", 2**31 - 1), "cut off"),
        (JAVA_START + b"\x71\x00\x7e\x00\x05", "object that it does not hold"),
        (JAVA_START + b"\x73" + java_class(b"com.intel.analytics.bigdl.optim.SGD"), r"optim\.SGD, not a BigDL model"),
    ],
    ids=["containers", "arrays", "arrays-within-limit", "declared-size", "reference", "optimizer"],
)
def test_refusals(tmp_path, data, problem):
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(UnreadableError, match=problem):
        open_checkpoint(tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["bigdl/same-module-twice-v0-3", "bigdl/java-layers", "bigdl-layers/graph-v2-4", "bigdl-layers/graph-java"]
)
def test_damage_gives_a_result_or_our_error(tmp_path, name):
    assert_survives_mutations(Case(name).file, tmp_path)


def test_a_damaged_weight_file_gives_a_result_or_our_error(tmp_path):
    (tmp_path / "pair").mkdir()
    for name in ("model.bigdl", "model.bin"):
        shutil.copyfile(SPLIT.folder / name, tmp_path / "pair" / name)
    assert_survives_mutations(tmp_path / "pair", tmp_path)
