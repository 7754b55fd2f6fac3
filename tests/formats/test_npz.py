"""npz and npy files, against the numpy that wrote them."""

import io

import numpy as np
import pytest

import nnconvert
from nnconvert._errors import UnreadableError
from nnconvert._formats.detect import read_contents
from nnconvert._model.arrays import to_array
from tests.support.mutations import assert_survives_mutations
from tests.support.torch_files import write_zip

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    **{f"as {code}": GRID.astype(code) for code in ("?", "i1", "u2", ">i4", "f2", "f4", ">f8", ">c8", "c16")},
    "layer/fortran.weight": np.asfortranarray(GRID),
    "scalar": np.array(2.5),
    "empty": GRID[:0],
}


def npy(array, version=None):
    np.lib.format.write_array(data := io.BytesIO(), array, version)
    return data.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numbers_are_read_and_the_rest_is_noted(save, tmp_path):
    arrays = ARRAYS | {"several chunks": np.arange(300_000)}
    save(tmp_path / "m.npz", text=np.array(["a"]), objects=np.array([{}]), records=np.zeros(2, "i1,f4"), **arrays)
    contents = read_contents(tmp_path / "m.npz")
    assert (contents.format, list(contents.root)) == ("npz", list(arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(to_array(contents.root[name]), array.astype(array.dtype.name), strict=True)
    assert "text, objects, records" in contents.notes[0]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_lone_npy(version, tmp_path):
    (tmp_path / "m").write_bytes(npy(GRID, version))
    np.testing.assert_array_equal(to_array(read_contents(tmp_path / "m").root["arr_0"]), GRID)


def test_python_2_wrote_long_integers(tmp_path):
    (tmp_path / "m").write_bytes(npy(GRID).replace(b"(2, 3, 4), }   ", b"(2L, 3L, 4L), }"))
    assert read_contents(tmp_path / "m").root["arr_0"].shape == (2, 3, 4)


@pytest.mark.parametrize("length", [7, 50, -1])
def test_a_short_array_is_refused(length, tmp_path):
    with pytest.raises(UnreadableError, match="cut off"):
        read_contents(write_zip(tmp_path / "m", {"w.npy": npy(GRID)[:length]}))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, lambda file, **_: np.save(file, GRID.T)])
def test_damage_gives_a_result_or_our_error(save, tmp_path):
    with (tmp_path / "m").open("wb") as file:
        save(file, **ARRAYS)
    assert_survives_mutations(tmp_path / "m", tmp_path, rounds=200)


def test_a_dict_saved_as_npy(tmp_path):
    layers = {name: [np.full((50, 50), n, "float32"), np.ones(2)] for n, name in enumerate(["conv1", "fc"])}
    np.save(tmp_path / "vgg.npy", layers)
    tensors = nnconvert.open(tmp_path / "vgg.npy").tensors
    assert list(tensors) == ["conv1.0", "conv1.1", "fc.0", "fc.1"]
    assert tensors["fc.0"].read() == layers["fc"][0].tobytes()
