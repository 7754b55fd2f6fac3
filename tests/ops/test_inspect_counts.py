"""Parameter counts, adapters and the table of several files."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import nnconvert

pytestmark = pytest.mark.usefixtures("cli")
OUT, IN = 32, 64


def zeros(dtype, *shape):
    return torch.zeros(shape, dtype=getattr(torch, dtype))


def folder(tensors, **config):
    Path("m").mkdir()
    save_file(tensors, "m/model.safetensors")
    Path("m/config.json").write_text(json.dumps(config))
    return "m"


# One layer of OUT x IN weights, as each library stores it, and its quantization_config.
PACKINGS = {
    "gptq": (
        {
            "qweight": zeros("int32", IN // 8, OUT),
            "qzeros": zeros("int32", 2, OUT // 8),
            "scales": zeros("half", 2, OUT),
            "g_idx": zeros("int32", IN),
        },
        {},
    ),
    "gptq in 3 bits": (
        {
            "qweight": zeros("int32", IN * 3 // 32, OUT),
            "qzeros": zeros("int32", 1, OUT * 3 // 32),
            "scales": zeros("half", 1, OUT),
        },
        {},
    ),
    "awq": (
        {
            "qweight": zeros("int32", IN, OUT // 8),
            "qzeros": zeros("int32", 2, OUT // 8),
            "scales": zeros("half", 2, OUT),
        },
        {},
    ),
    "bitsandbytes": (
        {
            "weight": zeros("uint8", OUT * IN // 2, 1),
            "weight.absmax": zeros("float", 32),
            "weight.quant_map": zeros("float", 16),
            "weight.quant_state.bitsandbytes__nf4": zeros("uint8", 70),
        },
        {},
    ),
    "bitsandbytes in 8 bits": (
        {"weight": zeros("int8", OUT, IN), "SCB": zeros("float", OUT), "weight_format": zeros("uint8")},
        {},
    ),
    "compressed-tensors": (
        {
            "weight_packed": zeros("int32", OUT, IN // 8),
            "weight_scale": zeros("half", OUT, 1),
            "weight_shape": zeros("int64", 2),
        },
        {"config_groups": {"group_0": {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}}},
    ),
    "mlx": (
        {"weight": zeros("uint32", OUT, IN // 8), "scales": zeros("half", OUT, 1), "biases": zeros("half", OUT, 1)},
        {"bits": 4},
    ),
    "mxfp4": ({"up_blocks": zeros("uint8", OUT, 2, 16), "up_scales": zeros("uint8", OUT, 2)}, {}),
    "float8": ({"weight": zeros("float8_e4m3fn", OUT, IN), "weight_scale_inv": zeros("float", 1, 1)}, {}),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_weights_count_as_unpacked(packing):
    layer, settings = PACKINGS[packing]
    tensors = {f"proj.{leaf}": t for leaf, t in layer.items()} | {
        "proj.bias": torch.ones(OUT),
        "norm.scales": torch.ones(3),
    }
    found = nnconvert.inspect(folder(tensors, quantization_config=settings))
    assert found.parameters == found.modules[0].parameters == OUT * IN + OUT + 3


def test_a_packing_of_unknown_width_is_named():
    found = nnconvert.inspect(folder({"proj.W_q": zeros("uint8", 4, 4)}, quantization_config={"quant_method": "hqq"}))
    assert "hqq" in found.notes[0] and "as stored" in found.notes[0]


def test_masks_and_positions_are_no_parameters():
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8),
        "h.0.attn.masked_bias": torch.ones(()),
        "position_ids": torch.ones(1, 8),
    }
    found = nnconvert.inspect(folder(buffers | {"h.0.attn.c_attn.bias": torch.ones(5), "h.1.attn.bias": torch.ones(2)}))
    assert (found.parameters, found.buffers) == (5 + 2, 64 + 1 + 8)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_head_that_is_stored_twice_counts_as_the_config_says(is_tied):
    tensors = {name: torch.ones(5, 2) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert nnconvert.inspect(folder(tensors, tie_word_embeddings=is_tied)).parameters == (10 if is_tied else 20)


def test_a_transposed_tie_counts_once_and_two_slices_twice():
    weight = torch.ones(4, 6)
    torch.save({"encoder": weight, "decoder": weight.t()}, "tied.pth")
    torch.save({"left": weight[:, :3], "right": weight[:, 3:]}, "halves.pth")
    assert nnconvert.inspect("tied.pth").parameters == nnconvert.inspect("halves.pth").parameters == 24


def test_a_peft_adapter(cli):
    Path("m").mkdir()
    ranks = {"q": 4, "k": 4, "v": 2}
    tensors = {f"{name}.lora_A.weight": torch.ones(rank, 9) for name, rank in ranks.items()}
    save_file(
        tensors | {f"{n}.lora_B.weight": torch.ones(9, r) for n, r in ranks.items()}, "m/adapter_model.safetensors"
    )
    Path("m/adapter_config.json").write_text('{"base_model_name_or_path": "org/base", "r": 4, "lora_alpha": 16}')
    for path in ("m", "m/adapter_model.safetensors"):
        assert nnconvert.inspect(path).adapter == nnconvert.Adapter("org/base", 4, [2, 4], 16, 3)
    assert "LoRA of ranks 2, 4, alpha 16, in 3 layers of org/base" in cli("inspect", "m").out


def test_a_kohya_adapter_and_a_model_that_is_none():
    tensors = {"lora_unet_in.lora_down.weight": torch.ones(8, 3, 1, 1), "lora_unet_in.alpha": torch.ones(())}
    save_file(tensors, "a", {"ss_base_model_version": "sdxl_base_v1-0", "ss_network_alpha": "None"})
    assert nnconvert.inspect("a").adapter == nnconvert.Adapter("sdxl_base_v1-0", 8, [8], None, 1)
    save_file({"flora.weight": torch.ones(2, 2)}, "b")
    assert nnconvert.inspect("b").adapter is None


def test_a_folder_of_checkpoints_is_one_table(cli):
    Path("runs").mkdir()
    weights = nn.Linear(3, 2).state_dict()
    watched = "ModelCheckpoint{'monitor': 'val_acc', 'mode': 'max'}"
    extras = {
        "epoch2.pth": {"epoch": 2, "loss": torch.tensor(0.5), "lr": 0.1, "args": {"epochs": 90, "loss_weight": 2.0}},
        "epoch10.pth": {"meta": {"epoch": 10, "iter": 400}, "metrics": {"mIoU": 0.25}, "best_prec1": 76.5},
        "last.ckpt": {
            "epoch": 11,
            "global_step": 440,
            "callbacks": {watched: {"best_model_score": torch.tensor(0.75)}},
        },
    }
    for name, extra in extras.items():
        torch.save({"state_dict": weights, **extra}, f"runs/{name}")
    save_file(weights, "runs/small.safetensors", {"epoch": "12", "val_loss": "0.125", "format": "pt"})
    torch.save(
        {"generator": {"a.weight": torch.ones(1)}, "critic": {"b.weight": torch.ones(1)}, "epoch": 7}, "runs/two.pt"
    )
    Path("runs/unfinished.pth").write_bytes(Path("runs/epoch2.pth").read_bytes()[:200])

    done = cli("inspect", "runs", "--json")
    rows = json.loads(done.out)["files"]
    assert [[Path(row["file"]).name, *map(row.get, ("parameters", "epoch", "step", "metrics"))] for row in rows] == [
        ["epoch2.pth", 8, 2, None, {"loss": 0.5}],
        ["epoch10.pth", 8, 10, 400, {"mIoU": 0.25, "best_prec1": 76.5}],
        ["last.ckpt", 8, 11, 440, {"val_acc.best_model_score": 0.75}],
        ["small.safetensors", 8, 12, None, {"val_loss": 0.125}],
        ["two.pt", None, 7, None, {}],
        ["unfinished.pth", None, None, None, {}],
    ]
    assert rows[0]["bytes"] == Path("runs/epoch2.pth").stat().st_size
    assert done.code == 0 and "cut off" in done.err and "2 sets of weights" in done.err
    assert cli("inspect", "runs").out.splitlines()[2].split()[3:6] == ["8", "10", "400"]
    assert cli("inspect", "runs", "--strict").code == 1
    assert "Name one of them" in cli("inspect", "runs", "--stats").err


def test_a_named_file_that_cannot_be_read_hides_no_other(cli):
    save_file({"w": torch.ones(3)}, "a")
    done = cli("inspect", "a", "absent", "--json")
    assert (done.code, [row["parameters"] for row in json.loads(done.out)["files"]]) == (2, [3, None])
    assert cli("inspect", "a", "a", "--html", "page.html").code == 2
