"""Scaled, packed and sharded weights give their real values, or are named. A .pth keeps what loading it needs."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.models import mnasnet0_5

import nnconvert
from nnconvert import CopyRefusedError, UnsupportedError
from tests.support.copying import assert_equal, saved

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder


def save_folder(name, tensors, **quantization):
    Path(name).mkdir()
    save_file(tensors, f"{name}/model.safetensors")
    if quantization:
        Path(name, "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return name


def float8(*shape):
    return torch.randint(-8, 9, shape).to(torch.float8_e4m3fn)


def spread(scales, block, shape):
    for axis, size in enumerate(block):
        scales = scales.repeat_interleave(size, axis)
    return scales[tuple(map(slice, shape))]


@pytest.fixture
def real():
    """Writes fp8/, and gives the weight that it stands for."""
    stored, scales = float8(256, 192), torch.rand(2, 2)
    tensors = {"proj.weight": stored, "proj.weight_scale_inv": scales, "proj.input_scale": torch.ones(1)}
    save_folder("fp8", tensors, quant_method="fp8", weight_block_size=[128, 128])
    return {"proj.weight": stored.float() * spread(scales, (128, 128), stored.shape)}


@pytest.mark.parametrize(
    ("leaf", "shape", "scale_shape", "block", "stated"),
    [
        ("weight_scale", (6, 4), (), (6, 4), None),
        ("scale_weight", (6, 4), (1,), (6, 4), None),
        ("weight_scale", (6, 6), (6,), (1, 6), None),
        ("weight_scale", (6, 4), (6, 1), (1, 4), None),
        ("weight_scale", (6, 64), (6, 2), (1, 32), None),
        ("weight_scale_inv", (1500, 192), (12, 2), (128, 128), None),
        ("weight_scale_inv", (192, 192), (2, 2), (96, 96), [96, 96]),
        ("weight_scale_inv", (3, 10, 8), (3, 3, 2), (1, 4, 4), [4, 4]),
    ],
)
def test_dtype_multiplies_float8_by_its_scales(leaf, shape, scale_shape, block, stated):
    stored, scales = float8(*shape), torch.rand(scale_shape)
    settings = {"weight_block_size": stated} if stated else {}
    nnconvert.export(save_folder("m", {"a.weight": stored, f"a.{leaf}": scales}, **settings), "out.pth", dtype="f32")
    grid = scales.reshape(scale_shape + (1,) * (len(shape) - len(scale_shape)))
    assert_equal(torch.load("out.pth"), {"a.weight": stored.float() * spread(grid, block, shape)})


def test_a_scale_of_bytes_is_an_exponent():
    tensors = {"a.weight": float8(2, 32), "a.weight_scale": torch.tensor([[125], [128]], dtype=torch.uint8)}
    nnconvert.export(save_folder("m", tensors), "out.pth", dtype="f32")
    assert_equal(torch.load("out.pth"), {"a.weight": tensors["a.weight"].float() * torch.tensor([[0.25], [2]])})


def test_a_scale_that_match_leaves_behind_still_counts(real):
    nnconvert.export(nnconvert.open("fp8", match="*.weight"), "out.pth", dtype="f32")
    assert_equal(torch.load("out.pth"), real)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"h.0.weight_scale": torch.ones(3, 3)}, "fit no blocks"),
        ({"h.0.weight_scale": torch.ones(1), "h.0.weight_zero_point": torch.ones(1)}, "is not zero"),
        ({"h.0.weight_scale": torch.ones(1), "h.1.weight": float8(4, 4)}, "scale is missing"),
    ],
)
def test_scales_that_leave_the_values_open_are_refused(extra, cause):
    with pytest.raises(UnsupportedError, match=cause):
        nnconvert.export(save_folder("m", {"h.0.weight": float8(4, 4)} | extra), "out.pth", dtype="bf16")


def test_copy_diff_and_scaling_see_the_real_values(real):
    report = nnconvert.copy("fp8", saved({"proj.weight": torch.zeros(256, 192)}, "dst.pth"), "out.pth")
    assert_equal(torch.load("out.pth"), real)
    assert report.unused == []
    assert [tensor.status for tensor in nnconvert.diff("out.pth", "fp8").tensors] == ["cast"]
    (layer,) = nnconvert.scaling("fp8").layers
    assert layer.statistics["weight"].max == real["proj.weight"].max()


def test_a_scaled_dst_takes_only_weights_that_bring_their_scales(real):
    stored = load_file("fp8/model.safetensors")
    save_folder("dst", {name: torch.zeros_like(tensor) for name, tensor in stored.items()})
    nnconvert.copy("fp8", "dst", "out")
    assert Path("out/model.safetensors").read_bytes() == Path("fp8/model.safetensors").read_bytes()
    with pytest.raises(CopyRefusedError, match="new scale"):
        nnconvert.copy(saved(real, "real.pth"), "dst", "again", partial=True)


BYTES, WORDS = torch.ones(8, 1, dtype=torch.uint8), torch.ones(2, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("method", "layer"),
    [
        ("GPTQ", {"qweight": WORDS, "g_idx": WORDS[0], "scales": torch.ones(1, 4)}),
        ("AWQ", {"qweight": WORDS, "scales": torch.ones(1, 4)}),
        ("bitsandbytes", {"weight": BYTES, "weight.absmax": torch.ones(1)}),
        ("bitsandbytes", {"weight": BYTES.bfloat16(), "weight.absmax": torch.ones(1)}),
        ("bitsandbytes", {"weight": WORDS.char(), "SCB": torch.ones(2)}),
        ("compressed-tensors", {"weight_packed": WORDS, "weight_scale": torch.ones(2, 1)}),
        ("integers with scales", {"weight": WORDS.char(), "weight_scale": torch.ones(2, 1)}),
        ("MXFP4", {"down_proj_blocks": BYTES, "down_proj_scales": BYTES}),
    ],
)
def test_a_packing_is_named_and_never_cast(method, layer):
    saved({f"a.{leaf}": tensor for leaf, tensor in layer.items()} | {"b.weight": torch.ones(2)}, "m.pth")
    for match in (None, f"a.{list(layer)[-1]}"):
        with pytest.raises(UnsupportedError, match=method):
            nnconvert.export(nnconvert.open("m.pth", match=match), "out.pth", dtype="f16")
    assert method in nnconvert.diff("m.pth", "m.pth").notes[0]
    assert nnconvert.export("m.pth", "same.pth").tensors == len(layer) + 1
    assert nnconvert.export(nnconvert.open("m.pth", match="b.*"), "b.pth", dtype="f16").tensors == 1


@pytest.mark.parametrize(
    "line", ["export z.pt -o out.pth", "diff z.pt z.pt", "copy z.pt z.pt -o out.pth", "scaling z.pt"]
)
def test_the_placeholders_of_sharded_training_are_refused(cli, line):
    saved({"module": {"a.weight": torch.empty(0), "b.weight": torch.empty(0), "norm.weight": torch.ones(4)}}, "z.pt")
    outcome = cli(*line.split())
    assert (outcome.code, "zero_to_fp32" in outcome.err) == (2, True)
    assert not Path("out.pth").exists()


def test_one_empty_weight_among_real_ones_gets_a_note():
    result = nnconvert.export(saved({"a.weight": torch.ones(2, 2), "b.weight": torch.empty(0)}, "m.pth"), "out.pth")
    assert "b.weight" in result.notes[0]


def test_a_pth_keeps_the_module_versions_under_their_new_names():
    model = mnasnet0_5(num_classes=2)
    saved({"epoch": 1, "state_dict": nn.ModuleDict({"module": model}).state_dict()}, "m.pth")
    nnconvert.export("m.pth", "stripped.pth", strip_prefix="module.", dtype="f16")
    nnconvert.export(nnconvert.open("m.pth", module="module"), "part.pth")
    nnconvert.copy("stripped.pth", "part.pth", "copied.pth", to="pth")
    for name in ("stripped.pth", "part.pth", "copied.pth"):
        state = torch.load(name, weights_only=True)
        assert state._metadata["layers.1"] == model.state_dict()._metadata["layers.1"] == {"version": 2}
        model.load_state_dict(state)


def test_extra_state_that_is_left_out_is_named():
    saved({"fc.weight": torch.ones(2), "fc._extra_state": {"calls": 7}, "b._extra_state": torch.ones(1)}, "m.pth")
    assert [note.split()[-1] for note in nnconvert.export("m.pth", "out.pth").notes] == ["fc._extra_state"]
