import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nnconvert._errors import UnreadableError
from nnconvert._formats.detect import read_contents
from nnconvert._formats.onnx import matches, read
from nnconvert._model.arrays import to_array
from nnconvert._model.source import Source
from nnconvert._model.storage import FileStorage
from nnconvert._model.tensor import find_ties
from tests.support.mutations import assert_survives_mutations

NUMERIC_TYPES = [number for number in range(1, 27) if number != TensorProto.STRING]


def save(path, initializers=(), nodes=(), sparse=(), **options):
    port = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, None])
    graph = helper.make_graph(nodes, "g", [port], [port], initializers, sparse_initializer=sparse)
    model = helper.make_model(graph, producer_name="maker", producer_version="1.2", ir_version=9)
    model.opset_import[0].version = 20
    helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, path, **options)
    return path


def ramp(name, count):
    return numpy_helper.from_array(np.arange(count, dtype="float32"), name)


def constant(name, count):
    return helper.make_node("Constant", [], [name], value=ramp("", count))


def save_with_side_file(folder):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "side.data", "size_threshold": 0}
    return save(folder / "m.onnx", [ramp("a", 5), ramp("b", 7)], **options)


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("data_type", NUMERIC_TYPES)
def test_every_dtype_reads_alike_from_raw_and_typed_fields(tmp_path, data_type):
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    values = np.random.default_rng(data_type).integers(-100, 100, (3, 5))
    values = (np.abs(values) + 1 if data_type == TensorProto.FLOAT8E8M0 else values).astype(dtype)
    typed = helper.make_tensor("typed", data_type, values.shape, values.ravel())
    raw = numpy_helper.from_array(numpy_helper.to_array(typed), "raw")
    assert not typed.raw_data
    tensors = read_contents(save(tmp_path / "m.onnx", [raw, typed])).root
    assert (tensors["typed"].dtype.onnx, tensors["typed"].shape) == (data_type, (3, 5))
    assert tensors["typed"].read() == tensors["raw"].read() == raw.raw_data


def test_a_long_run_of_varints_is_decoded_across_pieces(tmp_path):
    random = np.random.default_rng(0)
    values = random.integers(-(2**63), 2**63 - 1, 300_000) >> random.integers(0, 63, 300_000)
    path = save(tmp_path / "m.onnx", [helper.make_tensor("w", TensorProto.INT64, values.shape, values)])
    assert np.array_equal(to_array(read_contents(path).root["w"]), values)


def test_floats_are_ranges_of_the_file(tmp_path):
    typed = helper.make_tensor("typed", TensorProto.DOUBLE, [2], [1.5, 2.5])
    tensors = read_contents(save(tmp_path / "m.onnx", [ramp("raw", 4), typed])).root
    assert [type(tensor.storage) for tensor in tensors.values()] == [FileStorage, FileStorage]


def test_metadata(tmp_path):
    nodes = [helper.make_node(op, ["x"], ["y"], domain=domain) for op, domain in [("Relu", "")] * 2 + [("Op", "my")]]
    contents = read_contents(save(tmp_path / "m.onnx", nodes=nodes))
    port = {"name": "x", "dtype": "float32", "shape": ["batch", 3, None]}
    assert (contents.format, contents.writer, contents.root) == ("onnx", "maker 1.2", {})
    assert contents.metadata == {
        "opset": 20,
        "ir_version": 9,
        "inputs": [port],
        "outputs": [port],
        "operators": {"Relu": 2, "my.Op": 1},
        "metadata_props": {"licence": "MIT"},
    }


def test_strings_are_left_out_with_a_note(tmp_path):
    words = helper.make_tensor("words", TensorProto.STRING, [1], [b"a"])
    contents = read_contents(save(tmp_path / "m.onnx", [words, ramp("empty", 0)]))
    assert list(contents.root) == ["empty"]
    assert "words" in contents.notes[0]


@pytest.mark.parametrize("indices", [[5, 1], [[1, 2], [0, 1]]])
def test_sparse_initializers_become_dense(tmp_path, indices):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    tensor = read_contents(save(tmp_path / "m.onnx", sparse=[sparse])).root["w"]
    assert to_array(tensor).tolist() == [[0, 8, 0], [0, 0, 7]]


def test_a_sparse_index_outside_the_shape_is_refused(tmp_path):
    sparse = helper.make_sparse_tensor(ramp("w", 1), numpy_helper.from_array(np.int64([[0, 3]])), [2, 3])
    with pytest.raises(UnreadableError, match="indices do not fit"):
        read_contents(save(tmp_path / "m.onnx", sparse=[sparse])).root["w"].read()


@pytest.mark.parametrize(
    ("initializers", "names"), [([], ["scales", "large"]), ([ramp("w", 5000)], ["w", "large"])], ids=["only", "beside"]
)
def test_constant_nodes_count_where_they_hold_weights(tmp_path, initializers, names):
    path = save(tmp_path / "m.onnx", initializers, [constant("scales", 4), constant("large", 2000)])
    assert list(read_contents(path).root) == names


def test_branches_keep_their_initializers_apart(tmp_path):
    then, other = (helper.make_graph([], "branch", [], [], [ramp("w", count)]) for count in (2, 3))
    node = helper.make_node("If", ["x"], ["y"], then_branch=then, else_branch=other)
    tensors = read_contents(save(tmp_path / "m.onnx", nodes=[node])).root
    assert {name: tensor.shape for name, tensor in tensors.items()} == {"w": (3,), "w#2": (2,)}


def test_external_data(tmp_path):
    contents = read_contents(save_with_side_file(tmp_path))
    assert to_array(contents.root["b"]).tolist() == list(range(7))
    assert [path.name for path in contents.files] == ["m.onnx", "side.data"]


def test_tensors_at_one_place_of_a_side_file_are_tied(tmp_path):
    path = save(tmp_path / "m.onnx", [ramp("a", 5), ramp("b", 5)], save_as_external_data=True, size_threshold=0)
    relocate(path, offset="0")
    assert find_ties(read_contents(path).root) == {"b": "a"}


def test_a_missing_side_file_lists_but_cannot_be_read(tmp_path):
    path = save_with_side_file(tmp_path)
    (tmp_path / "side.data").unlink()
    tensor = read_contents(path).root["a"]
    assert tensor.shape == (5,)
    with pytest.raises(UnreadableError, match=r"side\.data.*missing"):
        tensor.read()


def test_a_short_side_file_is_named(tmp_path):
    path = save_with_side_file(tmp_path)
    (tmp_path / "side.data").write_bytes(bytes(24))
    with pytest.raises(UnreadableError, match=r"side\.data: the file is cut off"):
        read_contents(path)


def test_a_location_never_leaves_the_folder(tmp_path):
    path = save_with_side_file(tmp_path / "model")
    (tmp_path / "model" / "side.data").rename(tmp_path / "side.data")
    relocate(path, location="../side.data")
    with pytest.raises(UnreadableError, match="outside the model's folder"):
        read_contents(path)


def test_data_of_another_size_than_the_shape_is_refused(tmp_path):
    tensor = ramp("w", 6)
    tensor.dims[0] = 5
    with pytest.raises(UnreadableError, match=r"'w' is float32 \[5\] and holds 24 bytes"):
        read_contents(save(tmp_path / "m.onnx", [tensor]))


def test_every_cut_before_the_opset_says_so(tmp_path):
    data = save(tmp_path / "m.onnx", [ramp("w", 6)], [constant("c", 2)]).read_bytes()
    for length in range(4, data.index(b"licence") - 4):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        assert matches(Source(tmp_path / "cut.onnx"))
        with pytest.raises(UnreadableError, match="cut off"):
            read(Source(tmp_path / "cut.onnx"))


def test_a_lone_tensor_is_no_model(tmp_path):
    (tmp_path / "input_0.pb").write_bytes(ramp("x", 3).SerializeToString())
    assert not matches(Source(tmp_path / "input_0.pb"))


def test_damage_gives_a_result_or_our_error(tmp_path):
    typed = [helper.make_tensor(f"t{kind}", kind, [2], [1, 2]) for kind in (TensorProto.INT8, TensorProto.DOUBLE)]
    sparse = helper.make_sparse_tensor(ramp("s", 1), numpy_helper.from_array(np.int64([[0, 1]])), [2, 3])
    path = save(tmp_path / "m.onnx", [ramp("w", 3), *typed], [constant("c", 2)], [sparse])
    assert_survives_mutations(path, tmp_path, rounds=400)
    assert_survives_mutations(save_with_side_file(tmp_path / "pair").parent, tmp_path, rounds=200)
