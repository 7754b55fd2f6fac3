import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

LOADERS = {
    "safetensors": load_file,
    "pth": lambda path: torch.load(path, weights_only=True, mmap=True),
    "npz": lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
}
NUMPY_DTYPES = ["float64", "float32", "float16", "complex64", "int64", "int32", "int8", "uint16", "uint8", "bool"]


def raw(tensors):
    return {
        name: (t.dtype, t.shape, torch.empty(t.numel(), dtype=t.dtype).copy_(t.flatten()).view(torch.uint8).tolist())
        for name, t in tensors.items()
    }


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def state(cli):
    torch.manual_seed(0)
    table = torch.randn(8, 4)
    state = {"module.embed.weight": table, "module.steps": torch.tensor(375_272), "module.head.weight": table}
    torch.save({"epoch": 1, "state_dict": state}, "model.pth")
    return state


@pytest.mark.parametrize("to", LOADERS)
def test_random_tensors_keep_their_bytes_and_the_output_is_reproducible(cli, to):
    rng = random.Random(0)
    torch.manual_seed(0)
    tensors = {}
    for n in range(60):
        dtype = rng.choice(NUMPY_DTYPES + ([] if to == "npz" else ["bfloat16", "float8_e4m3fn", "float8_e5m2"]))
        tensor = (torch.rand([rng.randint(0, 4) for _ in range(rng.randint(0, 3))]) * 9).to(getattr(torch, dtype))
        tensors[f"é.{n}"] = tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))
    torch.save(tensors, "in.pt")
    for name in ("first", "second"):
        assert cli("export", "in.pt", "-o", f"{name}.{to.upper()}").code == 0
    assert raw(LOADERS[to](f"first.{to.upper()}")) == raw(tensors)
    assert Path(f"first.{to.upper()}").read_bytes() == Path(f"second.{to.upper()}").read_bytes()


def test_with_no_file_named_it_says_what_it_took(cli, state):
    torch.save(state, "last.pth")
    code, out, err = cli("export", "--safetensors")
    assert code == 0
    assert "model.safetensors" in out
    assert all(words in err for words in ("exporting model.pth", "'state_dict'", "--strip-prefix module."))
    assert raw(load_file("model.safetensors")) == raw(state)
    Path("model.pth").rename("other.pth")
    assert "last.pth, other.pth" in cli("export", "--safetensors").err


def test_names_dtype_and_ties(cli, state):
    flags = ["--strip-prefix", "module.", "--rename", r"^(embed)\.=\1ding.", "--dtype", "BF16", "--tied", "FIRST"]
    assert cli("export", "model.pth", "--safetensors", *flags).code == 0
    expected = {"embedding.weight": state["module.embed.weight"].bfloat16(), "steps": state["module.steps"]}
    assert raw(load_file("model.safetensors")) == raw(expected)


def test_a_pth_keeps_ties_and_aligns_its_data(cli, state):
    assert cli("export", "model.pth", "-o", "out.pth", "--dtype", "fp16").code == 0
    addresses = [tensor.data_ptr() for tensor in LOADERS["pth"]("out.pth").values()]
    assert addresses[0] == addresses[2]
    assert [address % 64 for address in addresses] == [0, 0, 0]


def test_overflow_is_reported(cli):
    torch.save({"var": torch.tensor([1.0, 7e4, -1e5, float("inf")])}, "model.pth")
    _, out, err = cli("export", "--safetensors", "--dtype", "f16", "--json")
    assert json.loads(out)["overflows"] == {"var": 2}
    assert "overflow" in err


def test_metadata_is_kept_and_marked_pt(cli):
    save_file({"w": torch.ones(1)}, "in.safetensors", {"author": "x"})
    assert cli("export", "in.safetensors", "-o", "out.safetensors").code == 0
    assert safe_open("out.safetensors", "pt").metadata() == {"author": "x", "format": "pt"}


def test_shards_replace_an_earlier_export_whole(cli, state):
    assert cli("export", "model.pth", "--safetensors", "-o", "out/").code == 0
    assert cli("export", "model.pth", "--safetensors", "-o", "out", "--max-shard-size", "100").code == 2
    assert cli("export", "model.pth", "--safetensors", "-o", "out", "--max-shard-size", "100", "--force").code == 0
    assert len(names_in("out")) == 3 + 1
    assert cli("export", "model.pth", "--safetensors", "-o", "out", "--max-shard-size", "0.2kB", "--force").code == 0
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert names_in("out") == [*shards, "model.safetensors.index.json"]
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 128 + 8 + 128}
    assert raw({name: load_file(f"out/{shard}")[name] for name, shard in index["weight_map"].items()}) == raw(state)


def test_sparse_quantized_and_meta_tensors(cli):
    dense = torch.tensor([[0, 1.5], [0, -2]])
    quantized = torch.quantize_per_channel(dense, torch.tensor([0.1, 0.3]), torch.tensor([1, 2]), 1, torch.qint8)
    torch.save({"s": dense.to_sparse(), "q": quantized, "m": torch.empty(2, device="meta")}, "model.pth")
    assert "--dtype f32" in cli("export", "--safetensors").err
    _, _, err = cli("export", "--safetensors", "--dtype", "f32")
    assert all(word in err for word in ("sparse", "quantized", "meta"))
    assert raw(load_file("model.safetensors")) == raw({"s": dense, "q": quantized.dequantize()})


def test_a_failed_crc_names_the_tensor_and_keeps_the_earlier_output(cli, state):
    Path("model.safetensors").write_text("earlier")
    data = Path("model.pth").read_bytes()
    Path("model.pth").write_bytes(data.replace(state["module.embed.weight"].numpy().tobytes()[:8], bytes(8)))
    code, _, err = cli("export", "--safetensors", "--force")
    assert code == 2
    assert "module.embed.weight" in err and "CRC" in err
    assert names_in(".") == ["model.pth", "model.safetensors"]
    assert Path("model.safetensors").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "name the format"),
        (["--pth", "--npz"], "exclude each other"),
        (["--npz", "-o", "out.onnx"], "does not fit"),
        (["--pth", "--force"], "never replaced"),
        (["--npz", "--dtype", "bf16"], "npz cannot hold"),
        (["--npz", "--dtype", "int8"], "--dtype takes"),
        (["--npz", "--rename", "embed"], "REGEX=NEW"),
        (["--npz", "--rename", "(=x"], "regular expression"),
        (["--npz", "--rename", "embed=head"], "both be named"),
        (["--npz", "--opset", "18"], "does not apply"),
        (["--onnx", "--strip-prefix", "module."], "does not apply"),
        (["--safetensors", "--max-shard-size", "big"], "such as 2GB"),
    ],
)
def test_bad_usage_writes_nothing(cli, state, flags, words):
    code, _, err = cli("export", "model.pth", *flags)
    assert code == 2
    assert words in err
    assert names_in(".") == ["model.pth"]
