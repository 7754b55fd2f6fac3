import shutil

import pytest
import torch

from nnconvert._formats.open import open_checkpoint


def fill(folder, names):
    """Each file holds one tensor that is named after it."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: torch.ones(1)}, folder / name)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([], "empty"),
        (["config.json", "optimizer.pt"], "no model file"),
        (["a.pth", "b.pth"], "several models: a.pth, b.pth"),
        (["model.safetensors.crdownload"], "incomplete download"),
        (["model-00001-of-00002.safetensors"], "index is missing"),
    ],
)
def test_a_folder_without_one_model(cli, tmp_path, files, words):
    fill(tmp_path, files)
    code, _, err = cli("inspect", ".", "--params")
    assert code == 2
    assert words in err


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        ["model.safetensors", "pytorch_model.bin", "tokenizer.model"],
        ["weights.bin", "training_args.bin", "spiece.model"],
        ["policy.pth", "policy.optimizer.pth", "scheduler.pt", "rng_state_0.pth"],
    ],
)
def test_the_model_is_found_among_its_side_files(tmp_path, files, archived):
    fill(tmp_path / "run", files)
    path = shutil.make_archive(tmp_path / "run", "zip", tmp_path, "run") if archived else tmp_path / "run"
    assert list(open_checkpoint(path).tensors) == files[:1]


def test_a_model_that_is_passed_over_is_named(tmp_path):
    fill(tmp_path, ["model.safetensors", "best.pth"])
    assert open_checkpoint(tmp_path).contents.notes == ["read model.safetensors; the folder also holds best.pth"]


def test_a_cache_opens_at_its_main_snapshot(tmp_path):
    fill(tmp_path, ["snapshots/abc/model.pt", "snapshots/def/model.pt"])
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("def")
    assert list(open_checkpoint(tmp_path).tensors) == ["snapshots/def/model.pt"]


def test_several_models_in_the_only_sub_folder_are_named_with_it(cli, tmp_path):
    (tmp_path / "repo/onnx").mkdir(parents=True)
    for name in ("a.pth", "b.pth"):
        torch.save({"w": torch.ones(1)}, tmp_path / "repo/onnx" / name)
    assert "onnx/a.pth, onnx/b.pth" in cli("export", "repo", "--npz").err
