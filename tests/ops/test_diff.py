import json
import math
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nnconvert._errors import UnreadableError
from nnconvert._ops.copy import copy
from nnconvert._ops.diff import diff
from nnconvert._ops.export import export
from tests.support.cases import Case

NAN, INF = math.nan, math.inf


@pytest.fixture
def compare(tmp_path):
    torch.manual_seed(0)

    def call(a, b, **options):
        torch.save(a, tmp_path / "a.pth")
        torch.save(b, tmp_path / "b.pth")
        return {tensor.name: tensor for tensor in diff(tmp_path / "a.pth", tmp_path / "b.pth", **options).tensors}

    return call


def test_figures_agree_with_torch_for_any_dtype_scale_and_stride(compare):
    rng, first, second = random.Random(0), {}, {}
    for number in range(40):
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.complex64])
        a = torch.randn(rng.choice([(7, 5), (7, 5), (700, 501)]), dtype=dtype) * rng.choice([1, 1e-25, 1e25])
        b = (a + a.flip(0) * rng.choice([0.01, 3])).to(
            rng.choice([dtype, torch.complex128 if a.is_complex() else torch.float64])
        )
        first[f"t{number}"], second[f"t{number}"] = a, rng.choice([b, b.t().contiguous().t()])
    for name, found in compare(first, second).items():
        a, b = first[name].cdouble(), second[name].cdouble()
        assert found.status == "changed"
        assert found.relative == pytest.approx(((b - a).norm() / a.norm()).item(), rel=1e-4)
        assert found.max_abs == pytest.approx((b - a).abs().max().item(), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([NAN, INF, 0.0], [NAN, INF, -0.0], ("same", 0, 0)),
        ([NAN, 2.0], [NAN, 3.0], ("changed", 0.5, 1)),
        ([1.0, 2.0], [NAN, 2.0], ("changed", INF, INF)),
        ([INF], [-INF], ("changed", INF, INF)),
        ([0.0], [2.0], ("changed", INF, 2)),
        ([], [], ("same", 0, 0)),
        ([2**62], [2**62 + 1], ("changed", 2.0**-62, 1)),
        ([-4], [4], ("changed", 2, 8)),
        ([True, True], [True, False], ("changed", 1 / math.sqrt(2), 1)),
        ([1.5], [1], ("changed", 0.5 / 1.5, 0.5)),
        ([1.0], [1], ("cast", 0, 0)),
        ([1.0, 2.0], [1.0], ("reshaped", None, None)),
    ],
)
def test_special_values(compare, a, b, expected):
    found = compare({"t": torch.tensor(a)}, {"t": torch.tensor(b)})["t"]
    assert (found.status, found.relative, found.max_abs) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_a_cast_is_told_from_a_change_of_the_same_size(compare, dtype):
    weight = torch.randn(500)
    assert compare({"t": weight}, {"t": weight.to(dtype)})["t"].status == "cast"
    assert compare({"t": weight.to(dtype)}, {"t": weight})["t"].status == "cast"
    assert compare({"t": weight}, {"t": (weight * 1.002).to(dtype)})["t"].status == "changed"


def test_tolerances_apply_to_each_value(compare):
    a, b = {"t": torch.tensor([100.0, 0.0])}, {"t": torch.tensor([101.0, 0.5])}
    options = [{"rtol": 0.02}, {"atol": 0.6}, {"rtol": 0.02, "atol": 0.6}]
    assert [compare(a, b, **given)["t"].status for given in options] == ["changed", "changed", "same"]


def test_renames_are_found_by_content_through_casts_and_renumbering(compare):
    layers = [nn.Linear(4, 4) for _ in range(4)]
    before = nn.ModuleDict(
        {**{str(2 * n): layer for n, layer in enumerate(layers)}, "old": nn.Linear(4, 2)}
    ).state_dict()
    after = nn.ModuleDict({**{str(3 * n): layer for n, layer in enumerate(layers)}, "new": nn.Linear(4, 2)}).half()
    found = {n: (t.status, t.other_name) for n, t in compare(before, after.state_dict()).items() if "weight" in n}
    renamed = {f"{2 * n}.weight": ("renamed", f"{3 * n}.weight") for n in (1, 2, 3)}
    assert found == renamed | {
        "0.weight": ("cast", "0.weight"),
        "old.weight": ("removed", None),
        "new.weight": ("added", "new.weight"),
    }


def test_equal_biases_follow_their_weights_and_prove_nothing_alone(compare):
    def layers(**weights):
        return {name: {"weight": weight, "bias": torch.zeros(3)} for name, weight in weights.items()}

    w = torch.randn(4, 3, 3)
    found = compare(layers(a=w[0], b=w[1], head=w[2]), layers(x=w[1], y=w[0], new=w[3]))
    assert [found[f"{name}.bias"].other_name for name in ("a", "b", "head")] == ["y.bias", "x.bias", None]


def test_old_names_of_a_norm_are_a_rename(compare):
    gain, shift = torch.randn(2, 3)
    found = compare({"n.gamma": gain, "n.beta": shift}, {"n.weight": gain, "n.bias": shift + 1})
    assert [tensor.status for tensor in found.values()] == ["renamed", "changed"]


def test_a_copy_into_another_frameworks_layouts_is_all_renames(tmp_path):
    source = Case("bigdl/dilated-and-full-conv").file
    target = nn.ModuleDict({"down": nn.Conv2d(2, 4, (2, 3)), "up": nn.ConvTranspose2d(4, 6, (4, 3), groups=2)})
    torch.save(target.state_dict(), tmp_path / "dst.pth")
    copy(source, tmp_path / "dst.pth", tmp_path / "out.pth")
    assert [tensor.status for tensor in diff(source, tmp_path / "out.pth").tensors] == ["renamed"] * 4


@pytest.mark.parametrize("name", ["bigdl/nhwc-global-pool-weight-file-v2-4", "torch7/temporal-lookup-text-cnn"])
def test_a_model_equals_its_own_export_and_fills_it_unchanged(tmp_path, name):
    source, exported, filled = Case(name).file, tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    export(source, exported)
    assert not diff(source, exported).differs
    copy(source, exported, filled)
    assert filled.read_bytes() == exported.read_bytes()


def test_a_transposed_square_matrix_is_reshaped_and_not_changed(compare):
    a = {"h.0.up.weight": torch.randn(4, 8), "h.0.up.bias": torch.randn(8)} | nn.Linear(4, 4).state_dict(
        prefix="h.0.o."
    )
    found = compare(a, {name: value.t() for name, value in a.items()})["h.0.o.weight"]
    assert (found.status, found.relative) == ("reshaped", 0)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_tensors_are_compared_by_their_real_values(compare):
    a, b = ({"t": torch.quantize_per_tensor(torch.tensor([scale]), scale, 0, torch.qint8)} for scale in (1.0, 2.0))
    assert compare(a, a)["t"].status == "same"
    assert compare(a, b)["t"].max_abs == 1


def test_packed_tensors_are_compared_as_bytes(compare):
    one, other = ({"t": torch.full((4,), n, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)} for n in (1, 2))
    assert compare(one, one)["t"].status == "same"
    assert (compare(one, other)["t"].status, compare(one, other)["t"].relative) == ("changed", None)


@pytest.mark.parametrize("order", [1, -1])
def test_damage_is_an_error_and_no_change(tmp_path, order):
    good, bad = tmp_path / "good.pth", tmp_path / "bad.pth"
    torch.save({"w": torch.full((64,), 65, dtype=torch.uint8)}, good)
    bad.write_bytes(good.read_bytes().replace(b"A" * 64, b"A" * 63 + b"B"))
    with pytest.raises(UnreadableError, match="CRC"):
        diff(*[good, bad][::order])


def test_the_command_keeps_parameters_apart_from_statistics(cli):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    save_file(model.state_dict(), "a.safetensors")
    torch.save({"epoch": 1, "model": model.state_dict(prefix="module.")}, "same.pth")
    model(torch.randn(8, 2))
    for parameter in model[2].parameters():
        parameter.data *= 1.05
    torch.save(model, "b.pth")
    assert cli("diff", "a.safetensors", "same.pth").code == 0
    code, out, _ = cli("diff", "a.safetensors", "b.pth")
    parameters, statistics = out.split("Running statistics")
    assert code == 1
    assert ["2", "2", "of", "2", "5%", "█" * 16] in map(str.split, parameters.splitlines())
    assert "unchanged: 0-1" in parameters
    assert "Only the statistics changed in: 1" in statistics


def test_json_is_strict(cli):
    np.savez("a.npz", w=np.ones(2))
    np.savez("b.npz", w=np.array([1, NAN]))
    (tensor,) = json.loads(cli("diff", "a.npz", "b.npz", "--json").out, parse_constant=pytest.fail)["tensors"]
    assert [tensor[field] for field in ("name", "other_name", "status", "max_abs")] == ["w", "w", "changed", "Infinity"]


@pytest.mark.parametrize(
    ("changed", "pattern"),
    [
        (r"[qv]_proj.weight", "only q_proj and v_proj changed"),
        (r"[12].q_proj.weight", "only q_proj changed (2 of 3 such layers)"),
        (r"bias", "only biases changed"),
        (r"h.2", None),
        (r"weight", None),
    ],
)
def test_the_pattern_of_a_change_is_said(cli, changed, pattern):
    names = [f"h.{n}.{kind}_proj.{role}" for n in range(3) for kind in "qkvo" for role in ("weight", "bias")]
    torch.save({name: torch.ones(2) for name in names}, "a.pth")
    torch.save({name: torch.ones(2) + bool(re.search(changed, name)) for name in names}, "b.pth")
    assert diff("a.pth", "b.pth").pattern == pattern
    said = [line for line in cli("diff", "a.pth", "b.pth").out.splitlines() if line.startswith("Only")]
    assert said == ([pattern.capitalize()] if pattern else [])
