"""`merge` of whole models, judged by arithmetic in float64."""

import json
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import nnconvert
from nnconvert import UnreadableError
from tests.support.copying import assert_equal, saved

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder


def state(steps):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    for _ in range(steps):
        model(torch.randn(5, 3))
    return dict(model.state_dict())


@pytest.mark.parametrize("seed", range(6))
def test_any_number_of_models_in_any_formats(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.float32, torch.float64])
    states = [state(steps + 1) for steps in range(rng.randint(2, 5))]
    states[0] = {name: x.to(dtype) if x.is_floating_point() else x for name, x in states[0].items()}
    ratios = [rng.uniform(0.1, 3) for _ in states] if seed % 2 else None
    files = [f"m{number}.{rng.choice(['pth', 'safetensors', 'npz'])}" for number in range(1, len(states))]
    for file, tensors in zip(files, states[1:], strict=True):
        nnconvert.export(saved({f"module.{name}": x for name, x in tensors.items()}, "step.pt"), file)
    saved({"epoch": 3, "model": states[0]}, "base.pth")
    report = nnconvert.merge("base.pth", files, "out.pth", ratio=ratios)
    result = torch.load("out.pth")
    assert (report.kind, result["epoch"], result["model"]["1.num_batches_tracked"]) == ("average", 3, 1)
    assert len(report.changed) == 6
    for name in report.changed:
        mean = np.average([tensors[name].double() for tensors in states], axis=0, weights=ratios)
        torch.testing.assert_close(result["model"][name], torch.from_numpy(mean).to(dtype))


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_mean_of_equal_models_is_that_model(count):
    tensors = {"w": torch.randn(1000), "mask": torch.tensor([0, -torch.inf]), "large": torch.tensor([3e38])}
    nnconvert.merge(saved(tensors, "m.pth"), ["m.pth"] * (count - 1), "out.pth")
    assert_equal(torch.load("out.pth"), tensors)


def test_ties_survive_and_may_be_listed_once():
    shared = torch.zeros(2, 2)
    save_file({"a.weight": torch.ones(2, 2)}, "once.safetensors")
    nnconvert.merge(saved({"a.weight": shared, "b.weight": shared}, "twice.pth"), "once.safetensors", "out.pth")
    assert torch.load("out.pth")["b.weight"].unique().tolist() == [0.5]
    nnconvert.merge("once.safetensors", "twice.pth", "out.safetensors")
    assert load_file("out.safetensors")["a.weight"].unique().tolist() == [0.5]


def test_match_averages_a_part_and_keeps_the_rest(cli):
    saved({"body.weight": torch.zeros(2), "head.weight": torch.zeros(2)}, "a.pth")
    saved({"body.weight": torch.ones(2), "head.weight": torch.ones(5)}, "b.pth")
    outcome = cli("merge", "a.pth", "b.pth", "-o", "out.pth", "--match", "body.*", "--ratio", 3, "--ratio", 1, "--json")
    assert json.loads(outcome.out)["changed"] == ["body.weight"]
    assert_equal(torch.load("out.pth"), {"body.weight": torch.full((2,), 0.25), "head.weight": torch.zeros(2)})


def test_large_tensors_are_streamed_into_a_sound_zip():
    flat = [torch.randn(3_000_000) for _ in range(2)]
    first, second = (
        {
            "whole": torch.randn(4_000_000),
            "small": torch.randn(3),
            "view": x[10:1_000_000],
            "turned": x[-12:].view(3, 4).t(),
        }
        for x in flat
    )
    saved({"model": first, "optimizer": {"flat": flat[0][:10]}}, "a.pth")
    saved(second, "b.pth")
    tracemalloc.start()
    nnconvert.merge("a.pth", "b.pth", "out.pth")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * first["whole"].nbytes
    assert zipfile.ZipFile("out.pth").testzip() is None
    assert_equal(torch.load("out.pth")["model"], {name: (first[name] + second[name]) / 2 for name in first})
    assert_equal(torch.load("out.pth")["optimizer"], {"flat": flat[0][:10]})


@pytest.mark.parametrize("damaged", ["a.pth", "b.pth"])
def test_a_failed_checksum_in_either_model_is_an_error(damaged):
    for name in ("a.pth", "b.pth"):
        saved({"w": torch.ones(600_000)}, name)
    data = bytearray(Path(damaged).read_bytes())
    data[len(data) // 2] ^= 1
    Path(damaged).write_bytes(data)
    with pytest.raises(UnreadableError, match="CRC"):
        nnconvert.merge("a.pth", "b.pth", "out.pth")
    assert not Path("out.pth").exists()


LORA = {"w.lora_down.weight": torch.ones(1, 2), "w.lora_up.weight": torch.ones(2, 1)}
FLOAT8 = {"w.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "w.weight_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("other", "line", "cause"),
    [
        ({"v.weight": torch.ones(2, 2)}, "m.pth other.pth", "lacks BASE's w.weight"),
        ({"w.weight": torch.ones(2, 2), "w.bias": torch.ones(2)}, "m.pth other.pth", "BASE lacks its w.bias"),
        ({"w.weight": torch.ones(2, 3)}, "m.pth other.pth", "[2, 3] against [2, 2]"),
        (FLOAT8, "other.pth m.pth", "quantized"),
        (LORA, "other.pth m.pth", "Name the model first"),
        (LORA, "m.pth m.pth other.pth", "two steps"),
        (LORA, "m.pth other.pth --ratio 1 --ratio 2", "each adapter"),
        (LORA, "m.pth m.pth --ratio 0.3", "each model"),
        (LORA, "m.pth m.pth --ratio 1 --ratio -1", "more than 0"),
        (LORA, "m.pth m.pth --ratio 1 --ratio nan", "finite"),
    ],
)
def test_what_does_not_fit_is_refused(cli, other, line, cause):
    saved({"w.weight": torch.ones(2, 2)}, "m.pth")
    saved(other, "other.pth")
    outcome = cli("merge", *line.split(), "-o", "out.pth")
    assert (outcome.code, cause in outcome.err, Path("out.pth").exists()) == (2, True, False), outcome.err


@pytest.mark.parametrize("flags", [[], ["--safetensors"]])
def test_a_pipeline_is_said_to_lie_in_its_own_folder(cli, flags):
    parts = ("unet", "vae")
    for part in parts:
        Path("m", part).mkdir(parents=True)
        nnconvert.export({"weight": torch.ones(2)}, f"m/{part}/diffusion_pytorch_model.safetensors")
    Path("m/model_index.json").write_text(json.dumps(dict.fromkeys(parts, ("diffusers", "Part"))))
    assert cli("merge", "m", "m", "-o", "out/", *flags).out.endswith(" files in out\n")
