import argparse
import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from nnconvert._cli import inspect_view, terminal
from tests.support.cases import Case

OLD_MODEL = Case("pytorch/torch-1-4-code-custom").file


def test_a_training_checkpoint(cli):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1].parameters()}], 0.25)
    extras = {
        "epoch": 3,
        "best": torch.tensor(0.75),
        "loss": float("nan"),
        "args": argparse.Namespace(data=Path("a/b")),
    }
    torch.save(
        {"ema": model.state_dict(), "net": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, "a"
    )

    report = json.loads(cli("inspect", "a", "--json", "--hash").out)
    assert (report["key"], report["parameters"], report["buffers"]) == ("net", 12 + 4 + 4 + 4, 4 + 4 + 1)
    hashes = {name: hashlib.sha256(t.numpy().tobytes()).hexdigest() for name, t in model.state_dict().items()}
    assert {tensor["name"]: tensor["sha256"] for tensor in report["tensors"]} == hashes
    assert [report["metadata"][key] for key in extras] == [3, 0.75, "NaN", {"data": "a/b"}]

    text = cli("inspect", "a").out
    assert all(
        words in text for words in ("epoch=3", "2 groups, lr 0.5, 0.25", "ema (7 tensors)", "argparse.Namespace")
    )


def test_values_among_top_level_weights_are_metadata(cli):
    torch.save({"fc.weight": torch.ones(2), "epoch": 3, None: "no name"}, "model.pth")
    assert json.loads(cli("inspect", "model.pth", "--json").out)["metadata"] == {"epoch": 3, "None": "no name"}


def test_a_whole_model_with_a_tie(cli):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Sequential(nn.Linear(4, 10, bias=False)))
    model[1][0].weight = model[0].weight
    torch.save(model, "model.pth")
    report = json.loads(cli("inspect", "model.pth", "--json").out)
    assert [(m["name"], m["type"]) for m in report["modules"]] == [
        (n, type(m).__name__) for n, m in model.named_modules()
    ]
    assert [tensor["tied_to"] for tensor in report["tensors"]] == [None, "0.weight"]
    assert report["parameters"] == 40
    assert "Linear(4→10, bias=False)" in cli("inspect", "model.pth").out
    assert "Linear(" not in cli("inspect", "model.pth", "--depth", "1").out


def test_repeated_layers_fold_unless_listed(cli):
    blocks = [layer for _ in range(20) for layer in (nn.Conv2d(2, 2, 3), nn.ReLU())]
    torch.save(nn.Sequential(*blocks, nn.Conv2d(2, 2, 3, stride=2)), "model.pth")
    folded = cli("inspect", "model.pth").out
    assert "0-39 \N{MULTIPLICATION SIGN}20" in folded
    assert folded.count("Conv2d") == 2
    assert cli("inspect", "model.pth", "--modules").out.count("Conv2d") == 21
    assert cli("inspect", "model.pth", "--params").out.count(".weight") == 21


def test_a_resnet_is_a_screenful_at_80_columns(cli, monkeypatch):
    for module in (terminal, inspect_view):
        monkeypatch.setattr(module, "screen_width", lambda: 80)
    with torch.device("meta"):
        torch.save(torchvision.models.resnet50(num_classes=7), "model.pth")
    lines = cli("inspect", "model.pth").out.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert any("""torchvision.models:resnet50 --args '{"num_classes": 7}'""" in line for line in lines)


@pytest.mark.parametrize("flags", [[], ["--params"], ["--modules"], ["--stats"], ["--json"], ["--match", "none"]])
def test_names_from_the_file_stay_text(cli, flags):
    save_file({"\x1b[2J.[red]w\n\x9b": torch.ones(2)}, "model.safetensors", {"\x1b]0;title\x07": "\x1b[1m"})
    _, out, err = cli("inspect", "model.safetensors", *flags)
    assert "[2J" in out + err
    assert (out + err).replace("\n", "").isprintable()


def test_a_file_with_no_tensors_inspects_but_does_not_export(cli):
    torch.save({"epoch": 1}, "model.pth")
    assert json.loads(cli("inspect", "model.pth", "--json").out)["tensors"] == []
    assert "epoch=1" in cli("inspect", "model.pth").out
    assert cli("export", "--npz").code == 2


@pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch program")
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["", "\nprint 'Python 2'"])
def test_the_patch_restores_the_stored_class(cli, line_end, ending):
    stored = cli("inspect", OLD_MODEL, "--source").out.partition("\n")[2]
    assert stored.startswith("class SkipNet")
    original = f"import torch\n\n\n{stored}{ending}".replace("\n", line_end).encode()
    Path("net.py").write_bytes(original.replace(b"def forward", b"def backward"))
    patch = cli("inspect", OLD_MODEL, "--source", "--against", "net.py").out
    subprocess.run(["patch", "--binary", "-p0"], input=patch.encode(), check=True)
    assert Path("net.py").read_bytes() == original
    assert cli("inspect", OLD_MODEL, "--source", "--against", "net.py").out == ""


def test_source_that_is_not_there(cli):
    Path("net.py").write_text("class Other: pass\n")
    assert "defines none" in cli("inspect", OLD_MODEL, "--against", "net.py").err
    torch.save(nn.ReLU(), "model.pth")
    assert "no class source" in cli("inspect", "model.pth", "--source").err
