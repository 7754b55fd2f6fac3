import json
import shutil
import subprocess
import sys
import zipfile
from collections import Counter

import h5py
import numpy as np
import pytest

import nnconvert
from nnconvert import _limits
from nnconvert._frontends.facts import stored_layouts
from nnconvert._model.arrays import to_array
from tests.support import loopback
from tests.support.cases import FIXTURES, Case, cases
from tests.support.keras_files import assert_gives, import_keras, predicted, saved
from tests.support.keras_models import example, randomise
from tests.support.mutations import assert_survives_mutations
from tests.support.torch_files import write_zip

keras = import_keras()
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")
PAIR, NESTED, ZIP = (
    Case(f"keras/{name}") for name in ("k2-json-convnet", "k2-h5-nested-frozen-base", "k213-keras-first-zip-layout")
)


def hashes(checkpoint):
    return Counter(tensor.sha256() for tensor in checkpoint.tensors.values())


def assert_holds(checkpoint, case):
    assert hashes(checkpoint) == Counter(tensor["sha256"] for tensor in case.facts["weights"].values())


@pytest.mark.parametrize("case", cases("keras/*"))
def test_the_weights_and_layers_are_those_that_keras_lists(case):
    checkpoint = nnconvert.open(case.file)
    assert_holds(checkpoint, case)
    assert set(case.facts["layers"]) <= {module.type for _, module in checkpoint.named_modules()}


def test_a_nested_model_gets_its_own_weights_by_their_names_or_their_order(tmp_path):
    wanted = {name.replace("/", ".").removeprefix("base."): facts for name, facts in NESTED.facts["weights"].items()}
    with h5py.File(shutil.copy(NESTED.file, tmp_path / "m.h5"), "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"stem', '"renamed_stem')
    for path in (NESTED.file, tmp_path / "m.h5"):
        tensors = nnconvert.open(path).tensors
        found = {name.removeprefix("base.").removeprefix("renamed_"): t.sha256() for name, t in tensors.items()}
        assert found == {name: facts["sha256"] for name, facts in wanted.items()}


def test_names_do_not_decide_which_group_is_a_layers(tmp_path):
    model = keras.Sequential([keras.Input((3,)), *(layers.Dense(3, name=n) for n in ("dense_1", "dense", "dense_3"))])
    tensors = nnconvert.open(saved(randomise(model), tmp_path / "m.keras")).tensors
    for layer in model.layers:
        np.testing.assert_array_equal(to_array(tensors[f"{layer.name}.kernel"]), layer.get_weights()[0])


def test_a_layer_shared_across_models_is_stored_once_and_runs_twice(tmp_path):
    x, shared = keras.Input((3,)), layers.Dense(3, "tanh")
    model = randomise(keras.Model(x, layers.Dense(2)(shared(keras.Sequential([layers.Dense(3), shared])(x)))))
    assert len(nnconvert.open(saved(model, tmp_path / "m.keras")).tensors) == 6
    assert_gives(tmp_path, tmp_path / "m.keras", example(model), predicted(model, example(model)))


@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_a_custom_layer_keeps_its_weights_and_is_refused_by_name(suffix, tmp_path, cli):
    class Gain(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=(3,), name="gain")

        def call(self, x):
            return x * self.gain

    inner = keras.Sequential([keras.Input((3,)), Gain(name="own"), layers.Dense(2, name="head")], name="inner")
    file = saved(randomise(keras.Sequential([keras.Input((3,)), inner])), tmp_path / f"m.{suffix}")
    assert [t.shape for t in nnconvert.open(file).tensors.values()] == [(3,), (3, 2), (2,)]
    assert cli("export", file, "--safetensors").code == 0
    refusal = cli("export", file, "--onnx")
    assert (refusal.code, "inner.own (Gain)" in refusal.err) == (2, True)


def test_weights_alone_are_named_for_their_layers(tmp_path):
    own = [
        layers.GRU(2, name="memory"),
        layers.BatchNormalization(name="norm"),
        layers.Dense(1, use_bias=False, name="a"),
    ]
    keras.Sequential([keras.Input((4, 3)), *own]).save_weights(tmp_path / "m.weights.h5")
    checkpoint = nnconvert.open(tmp_path / "m.weights.h5")
    assert {"memory.recurrent_kernel", "norm.moving_variance", "a.kernel"} < checkpoint.tensors.keys()
    with pytest.raises(nnconvert.UnsupportedError, match="--graph"):
        nnconvert.export(checkpoint, tmp_path / "m.onnx")


def test_keras_1_gives_its_weights(tmp_path):
    config = {"class_name": "Sequential", "config": [{"class_name": "Convolution2D", "config": {"name": "c_1"}}]}
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.attrs.update(keras_version=np.bytes_("1.2.2"), model_config=np.bytes_(json.dumps(config)))
        file.create_group("model_weights").attrs["layer_names"] = np.array([b"c_1"])
        file.create_group("model_weights/c_1").attrs["weight_names"] = np.array([b"c_1_W:0", b"c_1_b:0"])
        file["model_weights/c_1/c_1_W:0"], file["model_weights/c_1/c_1_b:0"] = np.ones((3, 3, 1, 2), "f"), [1.0, 2.0]
    assert list(nnconvert.open(tmp_path / "m.h5").tensors) == ["c_1.kernel", "c_1.bias"]
    assert "flipped" in stored_layouts(nnconvert.open(tmp_path / "m.h5").module)["c_1.kernel"].doubt


def test_either_half_finds_the_other_or_is_told(tmp_path, cli):
    assert_holds(nnconvert.open(PAIR.folder / "model.json"), PAIR)
    weights, graph = shutil.copy(PAIR.file, tmp_path / "best.hdf5"), tmp_path / "apart" / "net.json"
    graph.parent.mkdir()
    graph.write_text((PAIR.folder / "model.json").read_text(), "utf-16")
    assert "no weights" in cli("inspect", graph).err
    assert nnconvert.open(weights).module.type == ""
    assert nnconvert.open(weights, graph=graph).module.type == "Sequential"
    assert_holds(nnconvert.open(graph, weights=weights), PAIR)
    assert "are not those of net.json" in cli("inspect", graph, "--weights", NESTED.file).err
    for name in ("one.json", "two.json"):
        shutil.copy(graph, tmp_path / name)
    assert "several files beside it fit" in nnconvert.open(weights).contents.notes[0]


def test_an_h5_in_a_folder_gives_way_to_another_model_file(tmp_path):
    shutil.copy(NESTED.file, tmp_path / "data.h5")
    assert nnconvert.open(tmp_path).format == "keras-h5"
    shutil.copy(FIXTURES / "demo" / "model.pth", tmp_path / "net.pth")
    assert nnconvert.open(tmp_path).format == "pytorch-zip"


def test_a_zip_may_be_deflated_unpacked_or_written_on_windows(tmp_path):
    with zipfile.ZipFile(ZIP.file) as archive:
        archive.extractall(tmp_path / "model")
    assert_holds(nnconvert.open(tmp_path / "model"), ZIP)
    with h5py.File(tmp_path / "model" / "model.weights.h5", "r+") as file:
        for name in list(file["_layer_checkpoint_dependencies"]):
            file.move(f"_layer_checkpoint_dependencies/{name}", f"_layer_checkpoint_dependencies\\{name}")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "model")
    assert_gives(tmp_path, again, ZIP.arrays("input"), ZIP.arrays("output"))


@pytest.mark.parametrize("case", [NESTED, ZIP])
def test_a_file_at_an_address_is_read_through_its_ranges(case):
    with loopback.running() as server:
        server.files["m"] = case.file.read_bytes()
        assert_holds(nnconvert.open(f"{server.url}/m"), case)


def test_changed_values_in_a_zip_fail_its_checksum(tmp_path):
    data, values = ZIP.file.read_bytes(), bytes(nnconvert.open(ZIP.file).tensors["dense.kernel"].read())
    (tmp_path / "m.keras").write_bytes(data.replace(values, bytes(len(values))))
    with pytest.raises(nnconvert.UnreadableError, match="CRC"):
        nnconvert.export(tmp_path / "m.keras", tmp_path / "m.safetensors")


@pytest.mark.parametrize("options", [{"dtype": ">f4"}, {"chunks": (2, 2), "compression": "gzip", "shuffle": True}])
def test_any_way_of_storing_numbers_gives_the_same_values(options, tmp_path):
    values = np.arange(15, dtype="f").reshape(3, 5)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("layer/w", data=values, **options)
    np.testing.assert_array_equal(to_array(nnconvert.open(tmp_path / "m.h5").tensors["layer.w"]), values)


def virtual(file, other):
    layout = h5py.VirtualLayout((2,), "f")
    layout[:] = h5py.VirtualSource(str(other), "secret", shape=(2,))
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda file, other: file.__setitem__("w", h5py.ExternalLink(other, "secret")), "is a link"),
        (lambda file, _: file.__setitem__("w", h5py.SoftLink("/elsewhere")), "is a link"),
        (lambda file, other: file.create_dataset("w", (2,), "f", external=[(other, 0, 8)]), "another file"),
        (virtual, "another file"),
        (lambda file, _: file.create_group("a").__setitem__("b", file["a"]), "inside itself"),
        (lambda file, _: file.create_dataset("w", (1 << 38,), "f"), "never written"),
        (lambda file, _: file.create_dataset("w", (1 << 20,), "f", chunks=(2,)).__setitem__(0, 1), "never written"),
        (lambda file, _: file.create_group("/".join("a" * 102)), "nested deeper"),
    ],
)
def test_only_hard_links_and_stored_data_are_read(add, words, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["secret"] = np.float32([1, 2])
    with h5py.File(tmp_path / "m.h5", "w") as file:
        add(file, tmp_path / "other.h5")
    with pytest.raises(nnconvert.UnreadableError, match=words):
        nnconvert.open(tmp_path / "m.h5")


@pytest.mark.parametrize("case", [NESTED, ZIP])
def test_a_file_that_is_cut_off_says_so(case, tmp_path):
    for share in (0.001, 0.3, 0.99):
        (tmp_path / "cut").write_bytes(case.file.read_bytes()[: int(share * case.file.stat().st_size)])
        with pytest.raises(nnconvert.UnreadableError, match="cut off"):
            nnconvert.open(tmp_path / "cut")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no timer for CPU time")
def test_damage_that_hangs_the_hdf5_library_is_an_error(tmp_path):
    data = bytearray(NESTED.file.read_bytes())
    heap = data.index(b"GCOL") + 16
    data[heap : heap + 16] = bytes(16)  # an object of no size, which the library never gets past
    (tmp_path / "m.h5").write_bytes(data)
    with pytest.raises(nnconvert.UnreadableError, match="damaged"):
        nnconvert.open(tmp_path / "m.h5")
    assert_holds(nnconvert.open(NESTED.file), NESTED)


@pytest.mark.parametrize("path", [NESTED.file, ZIP.file, PAIR.folder / "model.json"])
def test_mutations(path, tmp_path):
    assert_survives_mutations(path, tmp_path, rounds=25, weights=PAIR.file if path.suffix == ".json" else None)


def test_inspect_of_another_format_imports_neither_h5py_nor_numpy():
    code = "import sys, nnconvert; [nnconvert.inspect(f) for f in sys.argv[1:]]; print(*sys.modules)"
    files = [FIXTURES / "demo" / "model.pth", cases("torch7/*")[0].values[0].file]
    loaded = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True, check=True).stdout
    assert not {"h5py", "numpy"} & set(loaded.split())


def test_a_description_of_too_many_objects_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "RECORDS", _limits.RECORDS._replace(most=1000))
    records = {"config.json": json.dumps([[]] * 1000), "model.weights.h5": ""}
    with pytest.raises(nnconvert.UnreadableError, match="too many stored objects"):
        nnconvert.open(write_zip(tmp_path / "m.keras", records))


def test_a_type_that_numpy_lacks_is_not_called_damage(tmp_path):
    three_bytes = h5py.h5t.STD_I32LE.copy()
    three_bytes.set_size(3)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        h5py.h5d.create(file.id, b"odd", three_bytes, h5py.h5s.create_simple((2,)))
    with pytest.raises(nnconvert.UnreadableError, match="cannot make sense of its HDF5 structure"):
        nnconvert.open(tmp_path / "m.h5")
