"""hf:// addresses, with the Hub's client pointed at servers of our own on loopback."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

import nnconvert
from tests.support.loopback import Hub, Reply, running


def repository(value):
    shards = {f"fc{n}.weight": f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
    return {shard: save({name: np.full((512, 512), value, "float32")}) for name, shard in shards.items()} | {
        "model.safetensors.index.json": json.dumps({"weight_map": shards}).encode(),
        "config.json": b'{"model_type": "bert"}',
        "vocab.txt": b"",
        "1_Pooling/config.json": b"{}",
        "onnx/model.onnx": b"another format",
    }


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running() as front, running() as content:
        settings = {
            "ENDPOINT": front.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": front.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / ".cache"),
            "HF_TOKEN_PATH": str(tmp_path / ".token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        hub = Hub(front, content)
        hub.commit(repository(1))
        yield hub
        huggingface_hub.close_session()


def values_of(checkpoint):
    return {np.frombuffer(tensor.read(), "float32")[-1] for tensor in checkpoint.tensors.values()}


def tokens(server):
    return {request.headers.get("authorization") for request in server.requests}


def test_a_repository_is_listed_from_its_headers_and_only_the_hub_gets_the_token(cli, hub):
    listed = json.loads(cli("inspect", "hf://org/tiny", "--json").out)
    assert (listed["file"], listed["parameters"]) == ("hf://org/tiny", 3 * 512 * 512)
    assert listed["metadata"]["config"] == {"model_type": "bert"}
    assert len(hub.content.requests) == 6  # the index, three shards, and each config once
    assert hub.content.sent < 100_000
    assert values_of(nnconvert.open("hf://org/tiny")) == {1}
    assert (tokens(hub.front), tokens(hub.content)) == ({"Bearer hf_s3cret"}, {None})


def test_a_plain_address_gets_no_token_and_knows_no_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.content.files["org/tiny/resolve/main/m"] = save({"w": np.ones(1, "float32")})
    assert values_of(nnconvert.open(f"{hub.content.url}/org/tiny/resolve/main/m")) == {1}
    assert tokens(hub.content) == {None}


def test_a_next_page_on_another_host_gets_no_token(cli, hub):
    hub.front.answer = lambda _: Reply(200, {"Link": f'<{hub.content.url}/2>; rel="next"'}, b'[{"path":"a","type":""}]')
    assert cli("inspect", "hf://org/tiny").code == 2
    assert tokens(hub.content) == {None}


@pytest.mark.parametrize(
    ("address", "value"),
    [
        ("hf://org/tiny/", 2),
        (f"hf://org/tiny@{1:040}", 1),
        ("hf://org/tiny/model.safetensors.index.json", 2),
        ("hf://org/tiny@main/v1.0", 3),
        ("{}/org/tiny/blob/main/v1.0/m.safetensors", 3),
        ("{}/org/tiny/resolve/main/v1.0/m.safetensors?download=true", 3),
    ],
)
def test_revisions_paths_and_pages(hub, address, value):
    hub.commit(repository(2) | {"v1.0/m.safetensors": save({"w": np.full(1, 3, "float32")})})
    checkpoint = nnconvert.open(address.format(hub.front.url))
    assert (str(checkpoint.path), values_of(checkpoint)) == (address.format(hub.front.url), {value})


def test_a_commit_that_lands_meanwhile_is_not_mixed_in(hub):
    def answer(request):
        if "-of-" in request.path and len(hub.commits) == 1:
            hub.commit(repository(2))
        return hub.answer(request)

    hub.front.answer = answer
    assert values_of(nnconvert.open("hf://org/tiny")) == {1}


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://org/other", "does not exist, or it is private"),
        ("hf://org/tiny@v9", "no such revision"),
        ("hf://org/tiny/model.bin", "no such file"),
        ("hf://org/tiny/../x", "hf://ORG/REPO"),
        ("hf://", "hf://ORG/REPO"),
    ],
)
def test_a_wrong_address(cli, hub, address, words):
    code, _, err = cli("inspect", address)
    assert code == 2
    assert f"{address}:" in err
    assert words in " ".join(err.split())


def test_a_repository_becomes_a_file_here_or_a_whole_folder(cli, hub):
    assert cli("export", "hf://org/tiny@main", "--safetensors").code == 0
    assert len(load_file("tiny.safetensors")) == 3
    assert cli("copy", "tiny.safetensors", "hf://org/tiny", "-o", "out/").code == 0
    written = {path.relative_to("out").as_posix(): path.read_bytes() for path in Path("out").rglob("*.*")}
    assert written | {"onnx/model.onnx": b"another format"} == repository(1)
    assert not Path("out/onnx").exists()


def test_the_cache_is_filled_and_read_and_serves_offline(cli, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "offline mode" in " ".join(cli("inspect", "hf://org/tiny").err.split())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert nnconvert.open("hf://org/tiny").contents.main_file.is_relative_to(constants.HF_HUB_CACHE)
    assert tokens(hub.content) == {None}
    hub.content.sent = 0
    assert values_of(nnconvert.open("hf://org/tiny")) == {1}
    assert hub.content.sent < 100
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.front.requests.clear()
    assert values_of(nnconvert.open("hf://org/tiny")) == {1}
    assert hub.front.requests == []


def test_a_repository_of_several_models_gives_a_table_from_one_commit(cli, hub):
    hub.commit({f"{name}.safetensors": save({"w": np.ones(size, "float32")}) for name, size in [("a", 2), ("b", 3)]})
    rows = json.loads(cli("inspect", "hf://org/tiny", "--json").out)["files"]
    assert [(row["file"], row["parameters"]) for row in rows] == [
        ("hf://org/tiny/a.safetensors", 2),
        ("hf://org/tiny/b.safetensors", 3),
    ]
    assert sum("/resolve/main/" in request.path for request in hub.front.requests) == 1


def test_a_model_is_built_from_its_remote_config_and_weights(hub, tmp_path):
    import transformers

    sizes = {"vocab_size": 50_000, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    model.save_pretrained(tmp_path / "m")
    hub.commit({file.name: file.read_bytes() for file in (tmp_path / "m").iterdir()})
    result = nnconvert.export("hf://org/tiny", f"{tmp_path}/out/", to="onnx")
    assert result.proof.level == "torch"
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.onnx", "config.json"}
