"""The safety verdict. A pickle here that acts would only make an empty folder, and none is ever loaded."""

import argparse
import gzip
import io
import json
import os
import pickle
import pkgutil
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import nnconvert
from nnconvert._formats.keras.risks import read_risks as keras_risks
from nnconvert._formats.parsing.pickle_names import HARMLESS, effect_of
from tests.support.cases import FIXTURES

WEIGHTS = {"fc.weight": torch.ones(2, 3)}


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class Settings:
    pass


ACT = Calls(os.mkdir, "ran")


@pytest.fixture(autouse=True)
def nothing_runs(cli):
    yield
    assert not Path("ran").exists()


def safety(path):
    return nnconvert.inspect([path]).files[0].safety


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def records(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def numpy_file(save, *args, **arrays):
    buffer = io.BytesIO()
    save(buffer, *args, **arrays)
    return buffer.getvalue()


CONTAINERS = {
    "zip": lambda x: saved(WEIGHTS | {"x": x}),
    "legacy": lambda x: saved(WEIGHTS | {"x": x}, _use_new_zipfile_serialization=False),
    **{f"protocol {n}": lambda x, n=n: pickle.dumps(WEIGHTS | {"x": x}, n) for n in (0, 2, 5)},
    "gzip": lambda x: gzip.compress(saved({"x": x})),
    "second value": lambda x: pickle.dumps(WEIGHTS) + pickle.dumps(x),
    "after the storages": lambda x: saved(WEIGHTS, _use_new_zipfile_serialization=False) + pickle.dumps(x),
    "npz": lambda x: numpy_file(np.savez, w=np.ones(2), text=np.array(["a"]), x=np.array([x, None], object)),
    "compressed npz": lambda x: numpy_file(np.savez_compressed, w=np.ones(2), x=np.array([x, None], object)),
    "npy": lambda x: numpy_file(np.save, {"w": np.ones(2), "x": x}),
    "beside the model in a zip": lambda x: zipped({"model.pth": saved(WEIGHTS), "notes": pickle.dumps(x)}),
    "beside the model in a tar": lambda x: tarred({"model.pth": saved(WEIGHTS), "training_args.bin": saved(x)}),
    "another folder of the zip": lambda x: zipped({"a/b/DATA.PKL": pickle.dumps(x)} | records(saved(WEIGHTS))),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_pickle_in_a_file_counts(container):
    values = {"safe": argparse.Namespace(data=Path("a"), lr=np.float32(1)), "unknown": Settings(), "dangerous": ACT}
    for verdict, value in values.items():
        Path("m").write_bytes(CONTAINERS[container](value))
        found = nnconvert.inspect("m").safety
        assert found.verdict == verdict, found
        assert [{"unknown": "Settings", "dangerous": "mkdir"}[verdict] in reason for reason in found.reasons] == (
            [] if verdict == "safe" else [True]
        )


def test_code_is_unknown_and_the_pickles_beside_it_count():
    torch.jit.script(nn.Linear(2, 2)).save("script.pt")
    (reason,) = safety("script.pt").reasons
    assert "TorchScript" in reason
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)), "m.pt2")
    members = records(Path("m.pt2").read_bytes())
    (inputs,) = (name for name in members if "sample_inputs" in name)
    for verdict, value in (("unknown", torch.ones(2)), ("dangerous", ACT)):
        Path("m.pt2").write_bytes(zipped(members | {inputs: saved(value)}))
        assert safety("m.pt2").verdict == verdict


def test_a_model_of_torch_s_own_layers_is_safe_until_it_has_a_hook():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.TransformerEncoderLayer(2, 1, 2), nn.LSTM(1, 1))
    torch.save(model, "m.pth")
    assert safety("m.pth").verdict == "safe"
    model.register_forward_hook(print)
    torch.save(model, "m.pth")
    assert safety("m.pth").reasons == ["names builtins.print, which is not known to be harmless"]


NESTED = saved(ACT, _use_new_zipfile_serialization=False)
LOADER = torch.storage._load_from_bytes
MKDIR = b"(Vran\ntR."


@pytest.mark.parametrize(
    "data",
    [
        b"cos\nmkdir\n" + MKDIR,  # without the memo that Python writes
        b"\x80\x02(Vran\nios\nmkdir\n.",
        b"\x80\x02(cos\nmkdir\nVran\no.",
        b"\x80\x04\x8c\x04glob\x8c\x08os.mkdir\x93" + MKDIR,
        b"\x80\x02cbuiltins\ngetattr\n(cpathlib\nPath\n(Vran\ntRVmkdir\ntR)R.",
        b"\x80\x02cbuiltins\neval\n(V1\ntR.",
        b"\x80\x02ctypes\nFunctionType\n)R)R.",
        pickle.dumps(Calls(map, os.mkdir, ["ran"])),
        pickle.dumps(Calls(LOADER, NESTED)),
        pickle.dumps([ACT, list(range(100))])[:-50],
        pickle.dumps(ACT)[:-1] + b"\xff",
        zipped({"archive/data.pkl": pickle.dumps(ACT)[:-1] + b"\xff", "archive/version": "3"}),
    ],
    ids=range(12),
)
def test_ways_to_spell_a_call(cli, data):
    Path("m.pkl").write_bytes(data)
    assert safety("m.pkl").verdict == "dangerous"
    done = cli("inspect", "m.pkl")
    assert "dangerous" in (done.err if done.code else done.out)


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02ctorch.nn.modules.linear\nPayload\n.",
        b"\x80\x02ctorch.evil\nFloatStorage\n.",
        b"\x80\x02ccollections\nOrderedDict\n}b.",  # sets attributes of the class itself
        b"\x80\x02cargparse\nNamespace\n)R)R.",
        b"\x80\x02c_codecs\nencode\n(Vabc\nVrot13\ntR.",
        pickle.dumps(argparse.Namespace(append=LOADER)),
        pickle.dumps(Calls(LOADER, saved(ACT))),
        b"\x80\x02\x82\x01.",  # a name from the extension registry
        b"\x80\x04Va\np" + b"0" * 30 + b"1\n.",
    ],
    ids=range(9),
)
def test_what_only_looks_harmless(data):
    Path("m.pkl").write_bytes(data)
    assert safety("m.pkl").verdict != "safe"


def test_no_cut_of_a_pickle_is_safe():
    data = pickle.dumps({"w": np.ones(3), "epoch": 3, "t": torch.ones(2)}, 4)
    for length in [*random.Random(0).sample(range(len(data)), 40), len(data) - 1, len(data)]:
        Path("m.pkl").write_bytes(data[:length])
        assert safety("m.pkl").verdict == ("safe" if length == len(data) else "unknown")


def test_a_safetensors_file_that_is_also_a_pickle():
    """Its header's length spells a string of 255 bytes, after which the unpickler is in the header's metadata."""
    start = (0xFF55).to_bytes(8, "little") + b'{"__metadata__":{"a":"'
    skip_to_data = b"x" * (2 + 255 - len(start)) + b"V"  # a text that ends with the header's line
    header = (start + skip_to_data + b'"},"w":{"dtype":"U8","shape":[99],"data_offsets":[0,99]}}').ljust(0xFF55 + 7)
    for name, verdict in (("m.safetensors", "safe"), ("m.bin", "dangerous")):
        Path(name).write_bytes(header + b"\n" + (b"cos\nmkdir\n" + MKDIR).ljust(99))
        assert (nnconvert.open(name).format, safety(name).verdict) == ("safetensors", verdict)


def test_a_folder_counts_every_pickle_and_config(cli):
    Path("m/deep").mkdir(parents=True)
    save_file(WEIGHTS, "m/model.safetensors")
    Path("m/README.md").write_text("cos\nand sin")
    Path("m/config.json").write_text('{"model_type": "bert"}')
    torch.save(WEIGHTS, "m/pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert cli("inspect", "m", "--strict").code == 0
    extras = {
        "training_args.bin": (saved(Settings()), "unknown"),
        "optimizer.pt": (saved(WEIGHTS)[:100], "unknown"),
        "tokenizer_config.json": (b'{"auto_map": {"AutoTokenizer": ["mine.Tokenizer", null]}}', "unknown"),
        "modules.json": (b'[{"path": "", "type": "mine.Pooling"}]', "unknown"),
        "rng_state.pth": (saved(ACT), "dangerous"),
        "deep/vocabulary.dat": (pickle.dumps(ACT), "dangerous"),
        ".hidden.pkl": (pickle.dumps(ACT), "dangerous"),
    }
    for name, (data, verdict) in extras.items():
        Path("m", name).write_bytes(data)
        found = nnconvert.inspect("m").safety
        assert (found.verdict, found.reasons[0].partition(":")[0]) == (verdict, name)
        assert nnconvert.inspect("m/model.safetensors").safety.verdict == "safe"
        Path("m", name).unlink()


def test_each_shard_and_part_counts():
    Path("m/unet").mkdir(parents=True)
    torch.save(WEIGHTS, "m/unet/a.bin")
    torch.save({"b": torch.ones(1), "x": ACT}, "m/unet/b.bin")
    index = Path("m/unet/diffusion_pytorch_model.bin.index.json")
    index.write_text(json.dumps({"weight_map": {"fc.weight": "a.bin", "b": "b.bin"}}))
    Path("m/model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')
    assert [safety(path).verdict for path in (index, "m/unet", "m")] == ["dangerous"] * 3


@pytest.mark.parametrize("domain, verdict", [("", "safe"), ("ai.onnx.contrib", "unknown")])
def test_an_onnx_file_is_safe_without_custom_operators(domain, verdict):
    node = onnx.helper.make_node("Relu", ["x"], ["y"], domain=domain)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "graph", [], [])), "m.onnx")
    assert safety("m.onnx").verdict == verdict


@pytest.mark.parametrize(
    "entry, words",
    [
        ({"module": "keras.layers", "class_name": "Dense", "config": {}}, None),
        ({"module": "builtins", "class_name": "function", "config": "relu"}, None),
        ({"class_name": "TFOpLambda", "config": {"function": "math.add"}}, None),
        ({"class_name": "TFOpLambda", "config": {"function": "io.gfile.mkdir"}}, "tf.io.gfile.mkdir"),
        ({"class_name": "Custom>Adam", "config": {}}, None),
        ({"module": "keras.layers", "class_name": "Lambda", "config": {}}, "Lambda"),
        ({"module": "keras.utils", "class_name": "get_file", "config": {}}, "get_file"),
        ({"module": "builtins", "class_name": "function", "config": "eval"}, "eval"),
        ({"module": "mine", "class_name": "Dense", "config": {}}, "mine.Dense"),
        ({"module": "keras.src.ops.nn", "class_name": "function", "config": "relu6"}, None),
        ({"module": "keras.src.backend.torch.optimizers.torch_adam", "class_name": "Adam", "config": {}}, None),
        ({"module": "keras", "class_name": "function", "config": "utils.get_file"}, "keras.utils.get_file"),
        ({"module": "keras.models", "class_name": "load_model", "config": {}}, "load_model"),
        ({"module": "keras.models", "class_name": "A", "registered_name": "load_model"}, "load_model"),
        ({"module": "keras.layers", "class_name": "A", "registered_name": "Lambda"}, "Lambda"),
        ({"module": "keras.layers", "class_name": "StringLookup", "config": {"vocabulary": "words.txt"}}, "a path"),
    ],
)
def test_each_object_in_a_keras_description_counts(entry, words):
    reasons = [risk.reason for risk in keras_risks({"class_name": "Sequential", "config": {"layers": [entry]}})]
    assert [words in reason for reason in reasons] == ([True] if words else [])


def test_strict(cli):
    for name, value in {"safe": 1, "unknown": Settings(), "dangerous": ACT}.items():
        torch.save(WEIGHTS | {"x": value}, name)
        assert cli("inspect", name).code == 0
        done = cli("inspect", name, "--strict", "--json")
        assert (done.code, json.loads(done.out)["safety"]["verdict"]) == (int(name != "safe"), name)
        assert cli("inspect", "safe", name, "--strict").code == int(name != "safe")
    with pytest.raises(nnconvert.MismatchError, match="mkdir"):
        nnconvert.inspect("dangerous", strict=True)


def test_the_lists_agree_with_each_other_and_with_torch():
    assert [name for name in HARMLESS if effect_of(name)] == []
    layers = [name for name in HARMLESS if name.startswith("torch.nn.modules.") and "._" not in name]
    assert all(issubclass(pkgutil.resolve_name(name), nn.Module) for name in layers)


def test_every_reader_states_its_risks_and_no_fixture_is_dangerous():
    by_format = {}
    for case in FIXTURES.glob("*/*/case.json"):
        facts = json.loads(case.read_text("utf-8"))
        if "file" in facts and not facts.get("refuse"):
            (row,) = nnconvert.inspect([case.with_name(facts["file"])]).files
            assert (row.safety.verdict == "dangerous") == ("guard" in case.parent.name), case
            by_format.setdefault(row.format, set()).update(row.safety.reasons)
    reasons = {name: " ".join(found) for name, found in by_format.items()}
    assert not any("cannot tell" in text for text in reasons.values())
    assert "Lua functions" in reasons["torch7"] and "Java" in reasons["bigdl-java"]
    assert reasons["bigdl"] == reasons["darknet"] == ""
