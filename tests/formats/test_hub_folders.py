"""Folders as transformers, PEFT, diffusers and the Hub's cache lay them out, with no need for those libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import nnconvert
from nnconvert._formats.hub_names import index_name, without_index


def weights(value=1, names=("fc.weight",)):
    return save({name: np.full((4, 4), value, "float32") for name in names})


def fill(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


CONFIG = {"architectures": ["BertModel"], "model_type": "bert"}
MODEL = {"config.json": CONFIG, "model.safetensors": weights()}
PIPELINE = {
    "model_index.json": {"_class_name": "P", "unet": ["diffusers", "U"], "vae": ["d", "V"], "scheduler": ["d", "S"]},
    "unet/config.json": {"_class_name": "U"},
    "unet/diffusion_pytorch_model.safetensors": weights(1, ["a.weight", "b.weight"]),
    "vae/config.json": {"_class_name": "V"},
    "vae/diffusion_pytorch_model.safetensors": weights(2),
    "scheduler/scheduler_config.json": {},
}


@pytest.mark.parametrize(
    ("single", "index"),
    [
        ("model.safetensors", "model.safetensors.index.json"),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("unet/diffusion_pytorch_model.non_ema.bin", "unet/diffusion_pytorch_model.bin.index.non_ema.json"),
        ("mine.v2.safetensors", "mine.v2.safetensors.index.json"),
    ],
)
def test_the_name_of_an_index(single, index):
    assert (index_name(single), without_index(index)) == (index, single)


@pytest.mark.parametrize(
    ("name", "flag", "expected"),
    [
        ("model.safetensors", "--pth", "pytorch_model.bin"),
        ("model.fp16.safetensors", "--safetensors", "model.fp16.safetensors"),
        ("adapter_model.safetensors", "--pth", "adapter_model.bin"),
        ("diffusion_pytorch_model.fp16.safetensors", "--safetensors", "diffusion_pytorch_model.fp16.safetensors"),
        ("best.safetensors", "--safetensors", "model.safetensors"),
    ],
)
def test_an_output_folder_gets_the_name_that_the_library_looks_for(cli, name, flag, expected):
    fill("m", {"config.json": CONFIG, name: weights()})
    assert cli("export", "m", flag, "-o", "out/").code == 0
    assert names_in("out") == {"config.json", expected, *(["m.pth"] if flag == "--pth" else [])}
    assert cli("diff", "m", "out").code == 0


@pytest.mark.parametrize("line", ["export m --safetensors", "copy m m", "copy m m --safetensors"])
def test_what_goes_with_the_model_is_copied_and_nothing_else(cli, line):
    wanted = MODEL | {
        "spiece.model": b"pieces",
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "../private"}],
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": weights(2),
        "additional_chat_templates/tools.jinja": b"{{ x }}",
    }
    stale = ["tf_model.h5", "pytorch_model.bin", "optimizer.pt", "onnx/model.onnx", "onnx/config.json", "runs/a/events"]
    fill("m", wanted | dict.fromkeys([*stale, ".git/config", "../private/key"], b"x"))
    Path("m/vocab.txt").symlink_to("../private/key")
    code, _, err = cli(*line.split(), "-o", "out/")
    assert code == 0
    assert names_in("out") == set(wanted)
    assert Path("out/2_Dense/model.safetensors").read_bytes() == weights(2)
    assert "onnx/" in err
    assert "vocab.txt" in err


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_config_in_the_output_folder_stays(cli, force):
    fill("m", MODEL | {"vocab.txt": b"a"})
    fill("out", {"config.json": {"mine": 1}, "vocab.txt": b"a"})
    code, _, err = cli("export", "m", "--safetensors", "-o", "out/", *force)
    assert code == 0
    assert json.loads(Path("out/config.json").read_text()) == {"mine": 1}
    assert "config.json" in err
    assert "vocab.txt" not in err


def test_an_output_inside_the_folder_is_not_copied_into_itself(cli):
    fill("m", MODEL | {"half/notes.txt": b"x"})
    assert cli("export", "m", "--safetensors", "-o", "m/half/").code == 0
    assert names_in("m/half") == {*MODEL, "notes.txt"}


def test_a_named_file_gets_no_companions(cli):
    fill("m", MODEL)
    assert cli("export", "m/model.safetensors", "--safetensors", "-o", "out/").code == 0
    assert names_in("out") == {"model.safetensors"}


def test_the_config_names_the_weights_and_goes_on_naming_the_right_ones(cli):
    config = CONFIG | {"transformers_weights": "tuned.safetensors"}
    fill("m", MODEL | {"config.json": config, "tuned.safetensors": weights(7)})
    assert cli("export", "m", "--safetensors", "-o", "a/").code == cli("copy", "m", "m", "-o", "b/").code == 0
    assert (
        load_file("a/model.safetensors")["fc.weight"][0, 0] == load_file("b/tuned.safetensors")["fc.weight"][0, 0] == 7
    )
    assert [json.loads(Path(out, "config.json").read_text()) for out in "ab"] == [CONFIG, config]


@pytest.mark.parametrize("name", ["../other.safetensors", "missing.safetensors"])
def test_weights_that_a_config_cannot_name_are_refused(cli, name):
    fill("m", MODEL | {"config.json": {"transformers_weights": name}, "../other.safetensors": weights()})
    code, _, err = cli("inspect", "m")
    assert code == 2
    assert name in err


def test_a_broken_config_gets_a_note(cli):
    fill("m", MODEL | {"config.json": b'{"a": 1,}'})
    code, _, err = cli("inspect", "m")
    assert code == 0
    assert "config.json is not valid JSON" in err


def test_inspect_shows_the_config_values_that_matter(cli):
    early = {f"a_dropout_{n}": 0.1 for n in range(30)}
    fill("m", MODEL | {"config.json": early | CONFIG | {"id2label": {"0": "a"}, "text_config": {"vocab_size": 50}}})
    out = cli("inspect", "m").out
    assert all(fact in out for fact in ("BertModel", "vocab_size=50", "labels=1"))
    assert "dropout" not in out
    assert nnconvert.inspect("m").metadata["config"]["a_dropout_0"] == 0.1


@pytest.mark.parametrize(("store", "is_read"), [("hub/blobs/ab", True), ("hub/blobs/cd", False), ("blobs/ab", False)])
def test_links_into_the_blob_store_of_the_cache(cli, store, is_read):
    blob, repository = Path(store, "ab" * 32).absolute(), Path("hub/models--a--b")
    fill(".", {blob: weights()})
    fill(repository, {"snapshots/c/model.safetensors.index.json": {"weight_map": {"fc.weight": "1.safetensors"}}})
    (repository / "blobs").mkdir()
    (repository / "blobs/x").symlink_to(blob)
    (repository / "snapshots/c/1.safetensors").symlink_to("../../blobs/x")
    assert cli("inspect", repository).code == (0 if is_read else 2)


def test_a_pipeline_is_one_model_and_each_part_a_model_of_its_own(cli):
    fill("p", PIPELINE | {"all-in-one.safetensors": weights(9)})
    assert list(nnconvert.open("p").tensors) == ["unet.a.weight", "unet.b.weight", "vae.fc.weight"]
    assert cli("export", "p", "--module", "vae", "--safetensors", "-o", "vae/").code == 0
    assert names_in("vae") == {"config.json", "diffusion_pytorch_model.safetensors"}
    assert load_file("vae/diffusion_pytorch_model.safetensors")["fc.weight"][0, 0] == 2


@pytest.mark.parametrize("flags", [[], ["--safetensors"]])
def test_a_copy_into_a_pipeline_keeps_its_layout(cli, flags):
    fill("p", PIPELINE | {"new.safetensors": weights(5, ["unet.a.weight", "unet.b.weight", "vae.fc.weight"])})
    assert cli("copy", "p/new.safetensors", "p", "-o", "out/", *flags).code == 0
    assert names_in("out") == set(PIPELINE)
    assert load_file("out/vae/diffusion_pytorch_model.safetensors")["fc.weight"][0, 0] == 5


def test_the_shards_of_a_part_give_way_to_one_file(cli):
    fill("p", PIPELINE)
    assert cli("export", "p", "--safetensors", "-o", "out/", "--max-shard-size", "64").code == 0
    assert "unet/diffusion_pytorch_model-00002-of-00002.safetensors" in names_in("out")
    assert len(nnconvert.open("out").tensors) == 3
    assert cli("export", "p", "--safetensors", "-o", "out/", "--force").code == 0
    assert names_in("out") == set(PIPELINE)


def test_a_failure_while_the_parts_are_renamed_leaves_the_folder_as_it_was(cli, monkeypatch):
    earlier = "unet/diffusion_pytorch_model.safetensors"
    fill("p", PIPELINE)
    fill("out", {earlier: b"earlier"})
    replace = Path.replace

    def fail_at_the_scheduler(path, target):
        if "scheduler" in target.name:
            raise OSError(28, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_at_the_scheduler)
    assert cli("export", "p", "--safetensors", "-o", "out/", "--force").code == 2
    assert (list(Path("out").iterdir()), names_in("out")) == ([Path("out/unet")], {earlier})
    assert Path("out", earlier).read_bytes() == b"earlier"


def test_a_trainers_folder_gives_its_step_its_losses_and_its_optimizer(cli):
    import torch

    log = [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 1.5}, {"step": 2, "eval_loss": 1.75}]
    fill("run/checkpoint-2", MODEL | {"trainer_state.json": {"global_step": 2, "epoch": 0.5, "log_history": log}})
    fill("run", {"runs/events": b"x"})
    groups = [{"params": [torch.ones(1)], "lr": rate} for rate in (0.1, 0.01)]
    torch.save(torch.optim.SGD(groups).state_dict(), "run/checkpoint-2/optimizer.pt")
    metadata = nnconvert.inspect("run", html="page.html").metadata
    assert [metadata[key] for key in ("global_step", "epoch", "loss", "eval_loss")] == [2, 0.5, 1.5, 1.75]
    assert "log_history.loss" in Path("page.html").read_text("utf-8")
    assert [group.lr for group in nnconvert.scaling("run").groups] == [0.1, 0.01]
    fill("run/checkpoint-10", MODEL)
    assert "checkpoint-10, checkpoint-2" in cli("scaling", "run").err
