import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import nnconvert

SPEC = {
    "class": "torch.nn.Sequential",
    "args": [
        {"class": "torch.nn.Conv2d", "args": {"in_channels": 16, "out_channels": 32, "kernel_size": [3, 3]}},
        {"class": "torch.nn.BatchNorm2d", "args": [32]},
        {"class": "torch.nn.Flatten"},
        {"class": "torch.nn.Linear", "args": [128, 50]},
    ],
}


def by_hand(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(16, 32, (3, 3)), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(128, 50))


@pytest.fixture(autouse=True)
def spec(cli):
    Path("spec.json").write_text(json.dumps(SPEC, indent=1), "utf-8-sig", newline="\r\n")


def test_the_model_is_the_one_that_torch_makes_with_that_seed(cli):
    state = torch.get_rng_state()
    for out in ("whole.pth", "weights.safetensors"):
        assert cli("build", "spec.json", "-o", out, "--seed", "7").code == 0
    assert torch.equal(torch.get_rng_state(), state)
    whole = torch.load("whole.pth", weights_only=False)
    assert str(whole) == str(by_hand(7))
    torch.testing.assert_close(whole.state_dict(), by_hand(7).state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(load_file("weights.safetensors"), by_hand(7).state_dict(), rtol=0, atol=0)


def test_xavier():
    nnconvert.build(SPEC, "model.pth", init="xavier")
    state = nnconvert.load_state("model.pth", "cpu")
    bound = math.sqrt(2) * math.sqrt(6 / (16 * 9 + 32 * 9))
    assert 0.99 * bound < state["0.weight"].abs().max() <= bound
    assert state["3.weight"].std() == pytest.approx(0.01, rel=0.05)
    assert state["1.weight"].eq(1).all()
    assert not any(state[f"{n}.bias"].any() for n in (0, 1, 3))


def test_a_spec_turns_a_state_dict_into_onnx(cli):
    model, x = by_hand(3).eval(), torch.randn(2, 16, 4, 4)
    torch.save({"state_dict": nn.DataParallel(by_hand(3)).state_dict()}, "trained.pth")
    code, out, _ = cli("build", "spec.json", "-o", "model.onnx", "--weights", "trained.pth")
    assert (code, out.splitlines()[-1]) == (0, "matches PyTorch")
    (found,) = nnconvert.run("model.onnx", x.numpy(), keep=True).arrays()
    torch.testing.assert_close(torch.from_numpy(found), model(x))


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (("Conv2d", "Conv2D"), [], "args[0].class: torch.nn has no module class Conv2D. Did you mean Conv2d?"),
        (("kernel_size", "kernel"), [], "Did you mean kernel_size?"),
        (("torch.nn.Flatten", "os.getcwd"), [], "--trust-code"),
        (("torch.nn.Flatten", "torch.nn.LazyBatchNorm2d"), [], "Lazy"),
        (("50", "51"), ["--weights", "trained.pth"], "3.weight is [50, 128] in the file"),
        (("50", "51"), ["--weights", "trained.pth"], "Check the spec"),
        (("", ""), ["-o", "model.txt"], "must end in"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, change, flags, words):
    torch.save(by_hand(0).state_dict(), "trained.pth")
    Path("spec.json").write_text(json.dumps(SPEC).replace(*change))
    code, _, err = cli("build", "spec.json", "-o", "model.pth", *flags)
    assert code == 2
    assert words in err
    assert sorted(path.name for path in Path().iterdir()) == ["spec.json", "trained.pth"]
