"""Fused tensors and slices in `copy`."""

import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from nnconvert import CopyRefusedError, UsageError, copy
from tests.support.copying import assert_equal, saved

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder

QKV = {"q_proj": 8, "k_proj": 8, "v_proj": 8}


def models(fused_name, sizes, *, transposed=False):
    """Two blocks, with separate layers and with a fused one."""
    separate, fused = {}, {}
    for block in range(2):
        for role, inputs in (("weight", (8,)), ("bias", ())):
            parts = {f"h.{block}.mix.{name}.{role}": torch.randn(size, *inputs) for name, size in sizes.items()}
            whole = torch.cat(list(parts.values()))
            other = {f"h.{block}.fc.{role}": torch.randn(5, *inputs)}
            separate |= parts | other
            fused |= {f"h.{block}.mix.{fused_name}{role}": whole.t().contiguous() if transposed else whole} | other
    return separate, fused


def copied(source, wanted, **options):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    report = copy(saved(source, "src.pth"), saved(zeros, "dst.pth"), "out.pth", force=True, **options)
    assert_equal(torch.load("out.pth"), wanted)
    return report


@pytest.mark.parametrize("suffix", ["txt", "json"])
@pytest.mark.parametrize(
    ("name", "sizes", "transposed"),
    [
        ("qkv.", {"query": 8, "key": 8, "value": 8}, False),
        ("in_proj_", QKV, False),
        ("qkv_proj.", {"q_proj": 8, "k_proj": 2, "v_proj": 2}, False),
        ("c_attn.", {"to_q": 8, "to_k": 8, "to_v": 8}, True),
        ("gate_up_proj.", {"gate_proj": 12, "up_proj": 12}, False),
    ],
)
def test_fused_layers_are_split_and_joined_and_so_by_the_saved_map(name, sizes, transposed, suffix):
    separate, fused = models(name, sizes, transposed=transposed)
    for source, target in ((fused, separate), (dict(sorted(separate.items())), fused)):
        assert copied(source, target, save_map=f"map.{suffix}").unused == []
        assert {pair.how for pair in copied(source, target, map=f"map.{suffix}").copied} == {"map"}


def test_torchs_attention_computes_the_same_as_the_separate_layers():
    torch.manual_seed(0)
    attention, x = torch.nn.MultiheadAttention(8, 2), torch.randn(5, 8)
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("v", "k", "q", "out_proj")})
    copy(saved(layers.state_dict(), "src.pth"), saved(attention.state_dict(), "dst.pth"), "out.pth")
    attention.load_state_dict(torch.load("out.pth"))
    heads = (layers[name](x).view(5, 2, 4).transpose(0, 1) for name in "qkv")
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
    torch.testing.assert_close(attention(x, x, x)[0], layers["out_proj"](mixed))


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("query_key_value.", None),
        ("wqkv.", None),
        ("c_attn.", None),
        ("qkv.", "attention_biases"),
        ("in_proj.", "q_bias"),
    ],
)
def test_a_layer_that_may_go_head_by_head_is_left_open(name, beside):
    separate, fused = models(name, QKV)
    marks = {f"h.{block}.mix.{beside}": torch.ones(3) for block in range(2) if beside}
    for source, target in ((fused, separate), (separate, fused)):
        with pytest.raises(CopyRefusedError, match="head by head"):
            copied(source | marks, target | marks)


def test_a_layer_that_only_has_the_fused_shape_is_not_split():
    with pytest.raises(CopyRefusedError):
        copied(*models("expand.", QKV))


def test_the_summary_counts_a_joined_tensor_once(cli):
    copied(*models("qkv.", QKV))
    assert "8 of 8 tensors paired" in cli("copy", "src.pth", "dst.pth", "--dry-run").out


@pytest.mark.parametrize("seed", range(8))
def test_any_slices_along_one_axis_land_where_python_would_put_them(seed):
    rng, source = random.Random(seed), torch.randn(12, 12, 12)
    axis, cuts = rng.randrange(3), [0, *sorted(rng.sample(range(1, 12), 3)), 12]
    wanted, lines = torch.zeros(12, 12, 12, dtype=torch.float16), []
    for start, stop in rng.sample(list(pairwise(cuts)), 4):
        first, before = rng.randint(0, 12 - (stop - start)), ":, " * axis
        wanted.narrow(axis, start, stop - start).copy_(source.narrow(axis, first, stop - start))
        lines.append(
            f"a[{before}{first - 12}:{first + stop - start}]{rng.choice([' -> ', ',', ' '])}b[{before}{start}:{stop}]"
        )
    Path("map.txt").write_text("\n".join(["from, to", *lines]))
    copied({"a": source}, {"b": wanted}, map="map.txt", save_map="saved.txt")
    copied({"a": source}, {"b": wanted}, map="saved.txt")
    # A release that knows no slices takes unknown names for a title, up to the first line with a known one.
    assert next(line for line in Path("saved.txt").read_text().splitlines() if line and line[0] != "#") == "(keep) -> *"


def test_a_slice_of_a_layer_is_one_of_each_of_its_tensors():
    weight, bias = torch.randn(6, 4), torch.randn(6)
    copied({"a.weight": weight, "a.bias": bias}, {"b.weight": weight[4:], "b.bias": bias[4:]}, map={"a[4:]": "b"})


def test_rows_that_a_map_leaves_need_partial():
    source, target = saved({"a": torch.ones(2, 3)}, "src.pth"), saved({"b": torch.zeros(3, 3)}, "dst.pth")
    with pytest.raises(CopyRefusedError, match=r"b\[2:3\]"):
        copy(source, target, "out.pth", map={"a": "b[:2]"})
    copy(source, target, "out.pth", map={"a": "b[:2]"}, partial=True)
    assert torch.load("out.pth")["b"][:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a[0:5] -> b", "has no slice"),
        ("a[2:2] -> b", "has no slice"),
        ("a[:, :, 0:1] -> b", "has no slice"),
        ("a[0:4:2] -> b", "no step"),
        ("a[0:2, 0:2] -> b", "one range"),
        ("a[0:2] -> b", r"\[2, 4\] against \[4, 4\]"),
        ("a[0:3] -> b[0:3]\na[2:] -> b[2:]", "both fill"),
        ("a -> b\na[2:] -> b[2:]", "both fill"),
        ("a[2:] -> b[2:]\na -> b", "both fill"),
        ("a[2:] -> b[2:]\na[:, 2:] -> b[:, 2:]", "two axes"),
    ],
)
def test_bad_slices_are_named(text, cause):
    Path("map.txt").write_text(text)
    with pytest.raises(UsageError, match=cause):
        copied({"a": torch.ones(4, 4)}, {"b": torch.ones(4, 4)}, map="map.txt")


@pytest.mark.parametrize(
    "text",
    [
        "# One pair a line: a name in SRC -> a name in DST.\n\nw[0:1] -> b  permute 1,0\nw -> c\n\n(keep) -> *\n",
        '[{"from": "w[0:1]", "to": "b", "permute": [1, 0]}, {"from": "w", "to": "c"}, {"from": "(keep)", "to": "*"}]',
    ],
)
def test_a_version_1_map_means_what_it_did_even_with_a_name_like_a_slice(text):
    Path("map").write_text(text)
    source = {"w": torch.randn(3, 2), "w[0:1]": torch.randn(3, 2)}
    copied(source, {"b": source["w[0:1]"].t().contiguous(), "c": source["w"]}, map="map")
