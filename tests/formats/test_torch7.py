import random
import struct

import numpy as np
import pytest

from nnconvert import _limits
from nnconvert._errors import UnreadableError
from nnconvert._formats import torch7
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import to_array
from nnconvert._model.module import Module, Step
from nnconvert._model.record import Record
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from tests.support.cases import Case, cases
from tests.support.mutations import assert_survives_mutations
from tests.support.torch7_files import Function, Instance, Storage, Table, View, graph, layer, node, save

DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
SPELLINGS = {"binary": {}, "ascii": {"text": True}, "four-byte-longs": {"long_bytes": 4}}
ONES = np.ones((2, 3), "float32")


@pytest.fixture(params=SPELLINGS)
def round_trip(request, tmp_path):
    return lambda root: torch7.read(Source(save(tmp_path / "model.t7", root, **SPELLINGS[request.param]))).root


def read_bytes(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return torch7.read(Source(tmp_path / "file"))


@pytest.mark.parametrize("case", cases("torch7/*"))
def test_fixtures_hold_what_torch7_says(case):
    checkpoint = open_checkpoint(case.file)
    found = {name: (t.dtype.name, list(t.shape), t.sha256()) for name, t in checkpoint.tensors.items()}
    assert found == {name: (t["dtype"], t["shape"], t["sha256"]) for name, t in case.facts["weights"].items()}
    assert checkpoint.key == case.facts.get("key")
    assert checkpoint.format == ("torch7-ascii" if "ascii" in case.name else "torch7")
    if "layers" in case.facts:
        assert [module.type for _, module in checkpoint.named_modules() if not module.children] == case.facts["layers"]


def test_flattened_parameters_share_one_place_in_the_file():
    tensors = open_checkpoint(Case("torch7/flattened-parameters-convnet").file).tensors
    parameters = [tensor for name, tensor in tensors.items() if "running" not in name]
    assert len({id(tensor.storage) for tensor in parameters}) == 1
    assert isinstance(parameters[0].storage, FileStorage)
    assert [tensor.offset for tensor in parameters[:2]] == [0, parameters[0].numel]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device", ["", "Cuda"])
def test_random_views_match_numpy(round_trip, dtype, device):
    rng = np.random.default_rng(0)
    values = rng.uniform(0 if dtype == "uint8" else -120, 120, 200).astype(dtype)
    storage, views = Storage(values, device), []
    for rank in rng.integers(1, 5, 10):
        views.append(View(storage, *rng.integers([[1], [0]], [[5], [12]], (2, rank)).tolist(), int(rng.integers(50))))
    for view, tensor in zip(views, round_trip(views), strict=True):
        strides = [stride * values.itemsize for stride in view.strides]
        wanted = np.lib.stride_tricks.as_strided(values[view.offset :], view.shape, strides)
        np.testing.assert_array_equal(to_array(tensor), wanted, strict=True)
        assert tensor.device == (device.lower() or "cpu")


def test_views_anywhere_in_a_long_line_of_numbers(round_trip):
    values = np.random.default_rng(0).normal(size=20_000).astype("float32")
    values[:4] = np.nan, np.inf, -np.inf, 1e-42
    storage, spans = Storage(values), [(0, 20_000), (1, 7), (2_999, 9_000), (19_999, 1)]
    tensors = round_trip([View(storage, [length], [1], start) for start, length in spans])
    for tensor, (start, length) in zip(tensors, spans, strict=True):
        assert tensor.read() == values[start : start + length].tobytes()


def test_plain_values_and_keys(round_trip):
    root = {"list": {2: "b", 1: "a"}, "gap": {1: 0.5, 3: float("inf")}, "text": ["", "a\n1 \n", "é\udcff"], "none": {}}
    found = round_trip(root | {"flags": {True: 2.0, False: False}, "size": Storage([3, -1]), "key": {Table(): 1}})
    assert found == {
        "list": ["a", "b"], "gap": root["gap"], "text": root["text"], "none": [], "size": [3, -1],
        "flags": {"<true>": 2, "<false>": False}, "key": {"<object 0>": 1},
    }  # fmt: skip
    assert type(found["flags"]["<true>"]) is int


def test_a_list_may_hold_itself(round_trip):
    root = [1]
    root.append(root)
    found = round_trip(root)
    assert found[1] is found


@pytest.mark.parametrize("tag", [6, 7, 8])
def test_a_function_may_hold_the_first_copy_of_a_tensor(round_trip, tag):
    function, tensor = round_trip([Function(ONES, tag=tag), ONES])
    assert function.class_name == "function"
    np.testing.assert_array_equal(to_array(tensor), ONES)
    assert round_trip(Function(1, tag=tag)).class_name == "function"


def test_tds_collections(round_trip):
    vector, table = round_trip([Instance("tds.Vec", 1, [2]), Instance("tds.Hash", "net", layer("Tanh"))])
    assert vector.elements == [1, [2]]
    assert isinstance(table.items["net"], Module)


@pytest.mark.parametrize(
    ("class_name", "header", "version"),
    [
        ("nn.DataParallelTable", [[1, 2]], 3),
        ("nn.DataParallelTable", [], 1),
        ("nn.GPU", [["torch.CudaTensor", 2]], 1),
        ("nn.Sequential", [], None),
    ],
)
def test_what_a_class_writes_before_its_fields(round_trip, class_name, header, version):
    module = round_trip(Instance(class_name, *header, {"modules": [layer("Linear", weight=ONES)]}, version=version))
    assert module.class_name == class_name
    assert module.children["0"].parameters["weight"].shape == (2, 3)


def test_criteria_and_other_classes_are_no_modules(round_trip):
    criterion = layer("ClassNLLCriterion", output=0, gradInput=ONES)
    found = round_trip([criterion, Instance("optim.Logger", {"name": "log"}), layer("my.Layer")])
    assert [type(value) for value in found] == [Record, Record, Module]


def test_children_go_by_the_users_names_unless_ambiguous(round_trip):
    names = ["conv", "twice", "twice", "a.b", "1", "", 7]
    found = round_trip(layer("Sequential", *[layer("Tanh", name=name) for name in names]))
    assert list(found.children) == ["conv", "1", "2", "3", "4", "5", "6"]


def test_weights_scratch_and_options(round_trip):
    fields = {"weight": ONES, "gradWeight": ONES, "gate": ONES, "gradGate": ONES, "finput": ONES, "bias": np.zeros(0)}
    module = round_trip(layer("my.Layer", **fields, kW=3, kH=5, _cache=1, iwidth=9, inplace=False, p=0.5))
    assert list(module.parameters) == ["weight", "gate"]
    assert {"gradWeight", "finput", "kW"} <= module.attributes.keys()
    assert module.options == {"kernel": [5, 3], "p": 0.5}


def test_running_std_becomes_running_var(round_trip):
    module = round_trip(layer("BatchNormalization", running_std=np.float32([0.5, 2]), eps=0.125))
    np.testing.assert_array_equal(to_array(module.buffers["running_var"]), np.float32([3.875, 0.125]), strict=True)
    assert to_array(module.attributes["running_std"]).tolist() == [0.5, 2]


def test_graph_steps_keep_argument_order_and_names(round_trip):
    start = node()
    second, first = node(None, start, selectindex=2), node(None, start, selectindex=1)
    difference = node(layer("CSubTable"), first, second, annotations={"name": "gap"})
    module = round_trip(graph(start, second, first, difference, node(None, difference)))
    wanted = (Step(None, (-1,)), Step(None, (0,), 1), Step(None, (0,), 0), Step("gap", (2, 1)), Step(None, (3,)))
    assert module.steps == wanted


def test_a_graph_nested_thousands_deep(round_trip):
    nodes = [node()]
    for _ in range(700):
        nodes.append(node(layer("Tanh"), nodes[-1]))
    module = round_trip(graph(*nodes))
    assert module.steps[1:] == tuple(Step(str(position), (position,)) for position in range(700))


def test_nesting_has_a_limit(tmp_path):
    root = []
    for _ in range(_limits.NESTING.most):
        root = [root]
    with pytest.raises(UnreadableError, match="levels of nesting"):
        open_checkpoint(save(tmp_path / "deep.t7", root))


def test_the_number_of_objects_has_a_limit(tmp_path):
    pairs = _limits.RECORDS.most // 2 + 1
    with pytest.raises(UnreadableError, match="stored objects"):
        read_bytes(tmp_path, struct.pack("<3i", 3, 1, pairs) + bytes(8 * pairs))


def test_a_module_inside_itself_is_refused(round_trip):
    module = layer("Sequential", layer("Tanh"))
    module.fields["modules"].append(module)
    with pytest.raises(UnreadableError, match="nested modules"):
        round_trip(module)


def test_a_view_must_fit_its_storage(round_trip):
    with pytest.raises(UnreadableError, match="past the end of its storage"):
        round_trip(View(Storage(ONES), [2, 3], [3, 1], 1))


@pytest.mark.parametrize("name", ["lenet-tanh-logsoftmax", "four-byte-longs-convnet", "function-field-ascii"])
def test_a_file_cut_anywhere_says_so(tmp_path, name):
    data = Case(f"torch7/{name}").file.read_bytes()
    for length in [16, len(data) - 1, *random.Random(0).sample(range(16, len(data)), 40)]:
        with pytest.raises(UnreadableError, match="cut off"):
            read_bytes(tmp_path, data[:length])


@pytest.mark.parametrize("name", ["function-old-tag-7", "tensor-views-in-a-list", "tensors-of-each-type-ascii"])
def test_any_damage_gives_a_result_or_our_error(tmp_path, name):
    assert_survives_mutations(Case(f"torch7/{name}").file, tmp_path)


def test_damage_is_named(tmp_path):
    data = Case("torch7/lenet-tanh-logsoftmax").file.read_bytes()
    with pytest.raises(UnreadableError, match=r"type tag 42 .* nn\.Sequential"):
        read_bytes(tmp_path, data.replace(b"nn.Sequential\x03", b"nn.Sequential\x2a"))
    with pytest.raises(UnreadableError, match="bytes follow the end"):
        read_bytes(tmp_path, data + data)


def test_text_that_is_no_number_is_found_on_reading(tmp_path):
    data = save(tmp_path / "model.t7", np.float32([1.5, 2.5]), text=True).read_bytes()
    tensor = read_bytes(tmp_path, data.replace(b"2.5", b"2,5")).root
    with pytest.raises(UnreadableError, match="no float32 number"):
        tensor.read()
    with pytest.raises(UnreadableError, match="declares 2 values and holds 3"):
        read_bytes(tmp_path, data.replace(b"2.5", b"2 5"))


def test_changed_line_ends_read_the_same_or_are_named(tmp_path):
    case = Case("torch7/ascii-batchnorm-double")
    module = read_bytes(tmp_path, case.file.read_bytes().replace(b"\n", b"\r\n") + b" \r\n").root
    assert module.children["0"].parameters["weight"].sha256() == case.facts["weights"]["0.weight"]["sha256"]
    data = save(tmp_path / "bytes.t7", np.uint8([1, 10, 10]), text=True).read_bytes()
    with pytest.raises(UnreadableError, match="line ends"):
        read_bytes(tmp_path, data.replace(b"\n", b"\r\n"))


def test_other_files_are_not_claimed(tmp_path):
    rng = random.Random(0)
    noise = [bytes([tag, 0, 0, 0]) + rng.randbytes(60) for tag in range(9) for _ in range(20)]
    for data in [b"", bytes(64), b"3\n1\n4\n1\n5\n9\n", b"4\n1\n2\n3\n", *noise]:
        (tmp_path / "file").write_bytes(data)
        assert not torch7.matches(Source(tmp_path / "file"))
