import random
import struct

import gguf
import numpy as np
import pytest

from nnconvert._errors import UnreadableError, UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import to_array
from nnconvert._model.cast import dequantized
from tests.support.mutations import assert_survives_mutations

MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
SIZED_KINDS = [kind for kind in gguf.GGML_QUANT_SIZES if kind.name != "Q8_1"]  # the package's size is out of date


def write(path, fill, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def small(tmp_path):
    def fill(writer):
        writer.add_array("tokens", [f"token{number}" for number in range(100)])
        writer.add_tensor("first", MATRIX)
        writer.add_tensor("other", np.ones(8, "float32"))

    return write(tmp_path / "small.gguf", fill)


def changed(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    return path


@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
@pytest.mark.parametrize("alignment", [8, 32, 256])
def test_plain_tensors_and_metadata(tmp_path, endianess, alignment):
    rng = np.random.default_rng(alignment)
    dtypes = ["float16", "float32", "float64", "int8", "int16", "int32", "int64"]
    arrays = {d: rng.normal(0, 30, rng.integers(1, 6, rng.integers(1, 5))).astype(d) for d in dtypes}
    scalars = {"uint8": 200, "int8": -3, "uint16": 60_000, "int16": -300, "uint32": 1 << 31, "int32": -70_000}
    scalars |= {"uint64": 1 << 63, "int64": -1 << 40, "float32": 0.5, "float64": 0.1, "bool": True, "string": "é"}

    def fill(writer):
        writer.add_custom_alignment(alignment)
        writer.add_array("tokens", ["é" * (number % 9) for number in range(5_000)])
        writer.add_array("scores", [0.5] * 100)
        writer.add_array("nested", [[1, 2], [3]])
        for kind, value in scalars.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for name, array in arrays.items():
            writer.add_tensor(name, array.copy())

    checkpoint = open_checkpoint(write(tmp_path / "model.gguf", fill, endianess=endianess))
    assert checkpoint.contents.metadata == scalars | {
        "general.architecture": "llama", "general.alignment": alignment,
        "tokens": "<5,000 strings>", "scores": "<100 numbers>", "nested": [[1, 2], [3]],
    }  # fmt: skip
    assert list(checkpoint.tensors) == dtypes
    for name, array in arrays.items():
        np.testing.assert_array_equal(to_array(checkpoint.tensors[name]), array, strict=True)


@pytest.mark.parametrize("kind", SIZED_KINDS, ids=lambda kind: kind.name)
def test_every_ggml_type_is_listed_with_its_bytes(tmp_path, kind):
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (3, 2 * nbytes), "uint8")
    path = write(tmp_path / "model.gguf", lambda writer: writer.add_tensor("w", data, raw_dtype=kind))
    tensor = open_checkpoint(path).tensors["w"]
    assert tensor.shape == (3, 2 * elements)
    assert tensor.read() == data.tobytes()
    assert elements == 1 or tensor.dtype.name == kind.name.lower()


@pytest.mark.parametrize("target", ["--safetensors", "--pth", "--npz"])
def test_converting_a_quantized_tensor_is_refused_by_name(cli, tmp_path, target):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.ones((2, 32), "float32"), kind)
    path = write(tmp_path / "model.gguf", lambda writer: writer.add_tensor("ffn.weight", blocks, raw_dtype=kind))
    outcome = cli("export", path, target)
    assert outcome.code == 2
    assert "ffn.weight" in outcome.err
    assert "q8_0" in outcome.err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("number", "elements", "nbytes"), [(9, 32, 2 + 2 + 32), (42, 64, 2 + 16)])
def test_blocks_have_the_sizes_of_ggmls_own_structs(tmp_path, number, elements, nbytes):
    header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, 1) + b"w" + struct.pack("<IQIQ", 1, 8 * elements, number, 0)
    (tmp_path / "m.gguf").write_bytes(header + bytes(-len(header) % 32) + b"\1" * 8 * nbytes)
    assert open_checkpoint(tmp_path / "m.gguf").tensors["w"].nbytes == 8 * nbytes


@pytest.mark.parametrize("kind", [kind for kind in SIZED_KINDS if "Q" in kind.name or "FP" in kind.name], ids=str)
def test_blocks_decode_as_the_gguf_package_decodes_the_whole(tmp_path, kind):
    rows = 20_000 if kind.name == "Q8_0" else 3  # one that takes several reads, which end inside a block
    data = np.random.default_rng(0).integers(0, 256, (rows, 2 * gguf.GGML_QUANT_SIZES[kind][1]), "uint8")
    path = write(tmp_path / "model.gguf", lambda writer: writer.add_tensor("w", data, raw_dtype=kind))
    tensor = open_checkpoint(path).tensors["w"]
    if kind.name in ("Q8_K", "Q1_0", "Q2_0"):
        assert not tensor.is_quantized
        return
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(to_array(dequantized(tensor)), gguf.dequantize(data, kind), strict=True)


def test_dtype_writes_the_values_that_a_block_stands_for(cli, tmp_path):
    block = np.frombuffer(np.float16(0.25).tobytes() + np.arange(-16, 16, dtype="int8").tobytes(), "uint8")
    kind = gguf.GGMLQuantizationType.Q8_0
    write(tmp_path / "m.gguf", lambda writer: writer.add_tensor("w", block[None], raw_dtype=kind))
    assert cli("export", "m.gguf", "--dtype", "f16", "-o", "out.npz").code == 0
    np.testing.assert_array_equal(np.load("out.npz")["w"], np.arange(-16, 16, dtype="float16")[None] / 4, strict=True)


def write_parts(folder, count):
    def fill(writer):
        for number in range(count):
            writer.add_tensor(f"w{number}", MATRIX + number)

    folder.mkdir()
    write(folder / "m.gguf", fill, split_max_tensors=2)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("named", [".", "m-00001-of-00003.gguf", "m-00003-of-00003.gguf"])
def test_a_split_model_is_joined(tmp_path, named):
    write_parts(tmp_path / "m", 5)
    checkpoint = open_checkpoint(tmp_path / "m" / named)
    assert {name: to_array(t)[0, 0] for name, t in checkpoint.tensors.items()} == {f"w{n}": n for n in range(5)}
    assert checkpoint.contents.metadata["general.architecture"] == "llama"
    assert checkpoint.contents.notes == []


def test_a_missing_part_is_named_and_a_foreign_one_refused(tmp_path):
    first, _, last = write_parts(tmp_path / "m", 5)
    last.unlink()
    assert last.name in open_checkpoint(first).contents.notes[0]
    write_parts(tmp_path / "other", 6)[-1].rename(last)
    with pytest.raises(UnreadableError, match="different saves"):
        open_checkpoint(first)


def test_version_2_is_read_and_version_1_is_named(small):
    np.testing.assert_array_equal(
        to_array(open_checkpoint(changed(small, b"F\x03", b"F\x02")).tensors["first"]), MATRIX
    )
    with pytest.raises(UnsupportedError, match="version 1"):
        open_checkpoint(changed(small, b"F\x02", b"F\x01"))


def test_one_part_of_a_split_model_says_so(small):
    path = small.rename(small.with_name("llama-00002-of-00003.gguf"))
    assert "part 2 of 3" in open_checkpoint(path).contents.notes[0]


def test_data_that_has_shifted_or_overlaps_is_refused(small):
    sound = small.read_bytes()
    with pytest.raises(UnreadableError, match="shifted"):
        open_checkpoint(changed(small, MATRIX.tobytes(), b"\r" + MATRIX.tobytes()))
    small.write_bytes(sound)
    with pytest.raises(UnreadableError, match="overlaps"):
        open_checkpoint(changed(small, struct.pack("<QIQ", 8, 0, 32), struct.pack("<QIQ", 8, 0, 0)))


def test_any_damage_gives_a_result_or_our_error(small, tmp_path):
    assert_survives_mutations(small, tmp_path, rounds=200)


def test_a_file_cut_anywhere_says_so(small):
    data = small.read_bytes()
    for length in [4, len(data) - 1, *random.Random(0).sample(range(4, len(data)), 60)]:
        small.write_bytes(data[:length])
        with pytest.raises(UnreadableError, match="cut off"):
            open_checkpoint(small)


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        (struct.pack("<IQ", 3, 2), struct.pack("<IQ", 3, 10**12), UnreadableError, "too many tensors"),
        (struct.pack("<IQ", 8, 100), struct.pack("<IQ", 8, 10**12), UnreadableError, "cut off"),
        (b"tokens\x09", b"tokens\x63", UnreadableError, "unknown type 99"),
        (b"other", b"first", UnreadableError, "two tensors are named 'first'"),
        (struct.pack("<QQI", 3, 2, 0), struct.pack("<QQI", 3, 2, 99), UnsupportedError, "'first' has the ggml type 99"),
        (struct.pack("<QQI", 3, 2, 0), struct.pack("<QQI", 3, 2, 2), UnreadableError, "whole number of q4_0 blocks"),
    ],
)
def test_damage_is_named(small, old, new, error, cause):
    with pytest.raises(error, match=cause):
        open_checkpoint(changed(small, old, new))
