"""Which tensors `copy` pairs. Every tensor here has values of its own, so a wrong pair shows in the result."""

import random
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from nnconvert._model.arrays import from_array
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.module import join
from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError

SQUARE = {"weight": (4, 4), "bias": (4,)}
NORM = {"weight": (4,), "bias": (4,), "running_mean": (4,), "running_var": (4,)}


def dense(outputs, inputs):
    return {"weight": (outputs, inputs), "bias": (outputs,)}


def model(layers, keeps_order=False):
    shapes = {join(name, leaf): shape for name, leaves in layers.items() for leaf, shape in leaves.items()}
    tensors = {name: from_array(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
    return Checkpoint(Path("model"), Contents("safetensors", tensors, [], keeps_order=keeps_order), None, tensors, None)


def plan(source, target, keeps_order=False, **options):
    try:
        return copy(model(source, keeps_order), model(target, keeps_order), **options)
    except CopyRefusedError as refusal:
        return refusal.report


def layer_pairs(source, target, **options):
    return {c.to.rpartition(".")[0]: c.from_.rpartition(".")[0] for c in plan(source, target, **options).copied}


def squares(*names):
    return dict.fromkeys(names, SQUARE)


@pytest.mark.parametrize("wrapped", ["module.{}", "module._orig_mod.{}", "model.backbone.{}", "net.module.{}"])
def test_wrapper_prefixes_are_ignored_on_either_side(wrapped):
    plain, inside = squares("a", "b", "c"), squares(*map(wrapped.format, "abc"))
    assert layer_pairs(inside, plain, by="name") == {name: wrapped.format(name) for name in "abc"}
    assert layer_pairs(plain, inside, by="name") == {wrapped.format(name): name for name in "abc"}


@pytest.mark.parametrize("prefix", ["model.", "bert."])
def test_a_prefix_leaves_tensors_of_the_top_module_too(prefix):
    source = {prefix + "a": SQUARE, prefix[:-1]: {"token": (4,)}}
    assert not plan(source, {"a": SQUARE, "": {"token": (4,)}}, by="name").kept


def test_two_different_prefixes_are_no_equal_names():
    assert layer_pairs(squares("encoder.a", "encoder.b"), squares("decoder.a", "decoder.b"), by="name") == {}
    assert layer_pairs(squares("layers.0", "layers.1", "layers.2"), squares("blocks.0", "blocks.1")) == {}
    assert layer_pairs(squares("bert.a", "bert.b"), squares("roberta.a")) == {"roberta.a": "bert.a"}


def test_a_renamed_list_keeps_its_numbers_under_a_new_head():
    source, target = {"body.0": SQUARE, "body.2": dense(9, 4)}, {"layers.0": SQUARE, "layers.2": dense(2, 4)}
    assert layer_pairs(source, target) == {"layers.0": "body.0"}


def test_a_tensor_of_the_right_shape_is_a_candidate_whatever_its_layer():
    report = plan({"": {"w1": (3, 2), "b1": (3,)}}, {"fc": dense(3, 2)})
    assert {kept.name: kept.candidates for kept in report.kept} == {"fc.weight": ["w1"], "fc.bias": ["b1"]}


def test_a_number_never_matches_a_longer_one():
    assert layer_pairs(squares("10", "11"), squares("0", "1"), by="name") == {}


def test_a_prefix_that_tells_twins_apart_is_no_wrapper():
    source = squares("encoder.a", "encoder.b", "decoder.a", "decoder.b", "decoder.c")
    assert layer_pairs(source, squares("a", "b")) == {}


def test_equal_numbers_prove_nothing_where_layers_were_renumbered():
    source, target = squares("0", "2", "4", "6"), squares("0", "3", "6", "9")
    assert layer_pairs(source, target) == dict(zip(target, source, strict=True))
    assert layer_pairs(source, target, by="name") == {"0": "0", "6": "6"}


def test_a_layer_is_paired_whole_or_not_at_all():
    report = plan({"a": SQUARE, "fc": dense(3, 4)}, {"a": SQUARE, "fc": dense(3, 5)})
    assert {kept.name: kept.why for kept in report.kept} == {
        "fc.weight": "[3, 4] against [3, 5]",
        "fc.bias": "it stays with fc.weight",
    }


def test_words_untie_attention_and_their_order_does_not():
    def blocks(*names):
        return squares(*(f"h.{n}.{name}" for n in range(3) for name in names))

    pairs = layer_pairs(blocks("self.query", "self.key", "self.value", "dense"), blocks("v", "proj", "k", "q"))
    assert (pairs["h.2.q"], pairs["h.2.k"], pairs["h.2.proj"]) == ("h.2.self.query", "h.2.self.key", "h.2.dense")
    report = plan(blocks("first", "second"), blocks("left", "right"))
    assert not report.copied
    assert {"h.0.first.weight", "h.0.second.weight"} <= set(report.kept[0].candidates)


def test_the_norm_after_attention_is_not_the_attentions_norm():
    def blocks(*names):
        return {f"layers.{n}.{name}": {"weight": (4,)} for n in range(3) for name in names}

    assert (
        layer_pairs(blocks("input_layernorm", "post_attention_layernorm"), blocks("attention_norm", "ffn_norm")) == {}
    )


def test_a_norm_follows_the_layer_whose_block_it_shares():
    def unit(name, inputs):
        return {f"{name}.conv": {"weight": (4, inputs, 3, 3)}, f"{name}.norm": NORM}

    pairs = layer_pairs(unit("a", 2) | unit("b", 3), unit("y", 3) | unit("z", 2))
    assert (pairs["y.norm"], pairs["z.norm"]) == ("b.norm", "a.norm")


def test_one_tasks_head_is_not_anothers():
    body = squares(*(f"layer.{n}" for n in range(8)))
    assert "pooler.dense" not in layer_pairs(body | squares("cls.dense"), body | squares("pooler.dense"))


def test_a_layer_that_changed_its_shape_does_not_take_anothers_weights():
    body = squares(*"abcdefgh")
    assert "y" not in layer_pairs(
        body | {"x": dense(2, 3), "y": dense(5, 2)}, body | {"x": dense(7, 3), "y": dense(2, 3)}
    )


def test_a_chance_fit_between_different_networks_is_not_trusted():
    source = {"x": dense(2, 3), "y": dense(5, 2), "z": dense(7, 5)}
    report = plan(source, {"a": dense(2, 3), "b": dense(6, 2), "c": dense(7, 6)}, partial=True)
    assert not report.copied
    assert report.kept[0].candidates == ["x.weight"]


@pytest.mark.parametrize(
    ("have", "want"), [((4, 6), (6, 4)), ((4, 6), (2, 12)), ((4, 2, 1, 3), (4, 2, 3, 1)), ((4, 18), (4, 2, 3, 3))]
)
def test_equal_element_counts_prove_nothing(have, want):
    assert not plan({"a": {"weight": have}}, {"a": {"weight": want}}).copied


@pytest.mark.parametrize("top", ["", "gpt2."])
def test_a_square_matrix_that_nothing_explains_stays_open(top):
    transposed = {f"{top}h.0.up": {"weight": (4, 8), "bias": (8,)}, f"{top}head": SQUARE}
    usual = {f"{top}h.0.up": dense(8, 4), f"{top}head": SQUARE}
    assert f"{top}head" not in layer_pairs(transposed, usual)
    assert f"{top}head" in layer_pairs(transposed, usual, permute={"*head.weight": (0, 1)})
    assert not plan(transposed, transposed).kept


def test_position_follows_numbers_and_roles_whatever_the_file_sorted():
    source = {f"s{n}": dict(sorted(NORM.items())) for n in sorted(range(12), key=str)}
    target = dict.fromkeys("zyxwvutsrqpo", NORM)
    pairs = {c.to: c.from_ for c in plan(source, target, by="position").copied}
    assert pairs == {f"{name}.{leaf}": f"s{n}.{leaf}" for n, name in enumerate(target) for leaf in NORM}


def test_position_keeps_a_files_order_that_only_happens_to_be_sorted():
    assert layer_pairs(squares("1", "fc"), squares("y", "x"), by="position") == {"y": "1", "x": "fc"}
    assert layer_pairs(squares("Stem", "head"), squares("y", "x"), by="position") == {"y": "Stem", "x": "head"}


def test_position_stops_where_the_orders_part():
    source = {"a": SQUARE, "b": {"weight": (4, 4)}, "c": SQUARE, "d": SQUARE}
    assert [c.to for c in plan(source, squares(*"zyxw"), by="position").copied] == ["z.weight", "z.bias", "y.weight"]


def random_network(rng):
    """Its layers, each as (stage, block, part), with their shapes. Few sizes are used, so that most shapes repeat."""
    kinds = [SQUARE, NORM, dense(8, 4), dense(4, 8), {"weight": (4, 4, 3, 3)}]
    layers = {(None, None, part): rng.choice([*kinds, dense(3, 4), dense(4, 2)]) for part in range(rng.randint(0, 3))}
    parts = [rng.choice(kinds) for _ in range(rng.randint(1, 5))]
    for stage in range(rng.randint(1, 3)):
        for block in range(rng.choice([1, 2, 12])):
            layers |= {(stage, block, part): shapes for part, shapes in enumerate(parts)}
    return layers


def random_naming(rng, layers, letters):
    """Words are made up and mean nothing; numbers keep the order, from any start and in any steps."""

    def word():
        return "".join(rng.choices(letters, k=6))

    start, step, prefix = rng.randint(0, 1), rng.randint(1, 3), rng.choice(["", "module.", f"{word()}."])
    block = rng.choice(["layer{}.{}", "stages.{}.blocks.{}", "{}.{}", "s{}_b{}"])
    inner = rng.choice([[word() for _ in range(5)], [f"{n * step}" for n in range(5)], [f"op{n}" for n in range(5)]])
    outer = [word() for _ in range(3)]
    names = {
        (s, b, part): prefix + (outer[part] if s is None else f"{block.format(s + start, b * step)}.{inner[part]}")
        for s, b, part in layers
    }
    return dict(rng.sample(list(names.items()), len(names)))


def test_every_pair_between_renamed_and_reordered_models_is_right():
    paired = total = 0
    for seed in range(120):
        rng = random.Random(seed)
        layers = random_network(rng)
        first, second = random_naming(rng, layers, "bcdfg"), random_naming(rng, layers, "hjmnp")
        pairs = layer_pairs(*({name: layers[place] for place, name in names.items()} for names in (first, second)))
        truth = {second[place]: first[place] for place in layers}
        assert pairs.items() <= truth.items(), seed
        paired, total = paired + len(pairs), total + len(truth)
    assert paired > total / 2


def in_file_order(source, target, **options):
    return layer_pairs(source, target, keeps_order=True, **options)


@pytest.mark.parametrize("name", ["up{}", "ups.{}", "ups.{}.conv"])
def test_layers_that_are_listed_against_their_numbers_stay_open(name):
    source, target = squares(*map(name.format, (2, 1, 0))), squares("decoder.0", "decoder.1", "decoder.2")
    assert in_file_order(source, target) == in_file_order(target, source) == {}
    first = plan(source, target, keeps_order=True).kept[0]
    assert "same order as their numbers" in first.why
    assert set(first.candidates) == {f"{layer}.weight" for layer in source}


def test_two_files_that_both_run_downwards_are_paired():
    source, target = squares("up3", "up2", "up1"), squares("decoder.2", "decoder.1", "decoder.0")
    assert in_file_order(source, target) == dict(zip(target, source, strict=True))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_equal_names_are_trusted_in_any_order(prefix):
    assert in_file_order(squares(*(prefix + n for n in "210")), squares(*"012")) == {n: prefix + n for n in "012"}


def test_an_order_that_a_writer_sorted_contradicts_nothing():
    source, target = squares(*sorted(f"up.{n}.a" for n in range(12))), squares(*(f"block{n}" for n in range(12)))
    assert in_file_order(source, target) == {f"block{n}": f"up.{n}.a" for n in range(12)}


@pytest.mark.parametrize("dot", ["", "."])
def test_blocks_whose_shapes_run_backwards_leave_their_other_layers_open(dot):
    def blocks(name, numbers):
        convolutions = {f"{name}{n}.conv": dense(4, 5 + step) for step, n in enumerate(numbers)}
        return convolutions | {f"{name}{n}.norm": NORM for n in numbers}

    pairs = layer_pairs(blocks(f"up{dot}", (3, 2, 1)), blocks(f"decoder{dot}", (1, 2, 3)))
    assert pairs == {f"decoder{dot}{n}.conv": f"up{dot}{4 - n}.conv" for n in (1, 2, 3)}


def grid(pattern, *sizes):
    return {pattern.format(*point): SQUARE for point in product(*map(range, sizes))}


@pytest.mark.parametrize(
    ("source", "target", "sizes", "is_paired"),
    [
        ("layer.{0}.expert.{1}", "experts.{1}.layers.{0}", (2, 3), False),
        ("layer.{0}.expert.{1}", "experts.{1}.layers.{0}", (3, 3), False),
        ("layer.{0}.expert.{1}", "moe.{1}.blocks.{0}", (3, 3), False),
        ("blocks.{0}.conv{1}", "convs.{1}.{0}", (2, 2), False),
        ("a.{0}.b.{1}.c.{2}", "x.{2}.y.{0}.z.{1}", (2, 3, 4), False),
        ("layer.{0}.expert.{1}", "blocks.{0}.moe.{1}", (2, 3), True),
        ("layer.{0}.expert.{1}", "blocks.{0}.experts.{1}", (3, 3), True),
        ("res.{0}.conv{1}", "blocks.{0}.body.{1}", (2, 2), True),
    ],
)
def test_indices_that_could_be_swapped_stay_open(source, target, sizes, is_paired):
    source, target = grid(source, *sizes), grid(target, *sizes)
    assert layer_pairs(source, target) == (dict(zip(target, source, strict=True)) if is_paired else {})


def random_numbering(rng, sizes, words):
    """A name for each point, in running order. Each index counts up, down or at random, and stands anywhere."""
    numbers = [rng.choice([range(n), range(n), range(n)[::-1], rng.sample(range(n), n)]) for n in sizes]
    axes = rng.choice([range(len(sizes)), rng.sample(range(len(sizes)), len(sizes))])
    points = product(*map(range, sizes))
    return [".".join(f"{words[axis]}.{numbers[axis][point[axis]]}" for axis in axes) for point in points]


def test_permuted_or_reversed_numbering_never_gives_a_wrong_pair():
    paired = 0
    for seed in range(400):
        rng = random.Random(seed)
        sizes = [rng.randint(2, 4) for _ in range(rng.randint(1, 2))]
        kinds = rng.choice([[SQUARE], [SQUARE, dense(8, 4)], [SQUARE, NORM, dense(8, 4)]])
        first, second = (random_numbering(rng, sizes, words) for words in (["up", "part"], ["stage", "unit"]))
        shapes = [rng.choice(kinds) for _ in first]
        pairs = in_file_order(*(dict(zip(names, shapes, strict=True)) for names in (first, second)))
        assert pairs.items() <= dict(zip(second, first, strict=True)).items(), seed
        paired += len(pairs) == len(first)
    assert paired > 80
