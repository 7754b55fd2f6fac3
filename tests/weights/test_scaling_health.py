import math
import random
import statistics

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from nnconvert._ops.scaling import scaling


@pytest.fixture
def check(tmp_path):
    def run(saved):
        torch.save(saved, tmp_path / "model.pth")
        return scaling(tmp_path / "model.pth")

    torch.manual_seed(0)
    return run


def kinds(result):
    return [(finding.tensor, finding.kind, finding.severity) for finding in result.findings]


def convnet(trained=True):
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16)) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Sequential(*blocks), nn.Linear(16, 10))
    for block in blocks if trained else ():
        nn.init.uniform_(block[1].weight, 0.5, 1.5)
    return model.requires_grad_(False)


def set_first(value):
    return lambda tensor: tensor.view(-1)[:1].fill_(value)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("name", ["0.weight", "1.2.0.weight", "2.weight"])
@pytest.mark.parametrize(
    ("damage", "kind", "severity"),
    [
        (lambda tensor: tensor.mul_(100), "scale", "warning"),
        (lambda tensor: tensor.mul_(0.001), "scale", "warning"),
        (torch.Tensor.zero_, "zero", "warning"),
        (lambda tensor: tensor[2:].mul_(1e-5), "dead", "warning"),
        (lambda tensor: tensor[2:].zero_(), "dead", "warning"),
        (set_first(math.nan), "nan", "error"),
        (set_first(-math.inf), "inf", "error"),
    ],
)
def test_a_damaged_matrix_is_named_alone(check, trained, name, damage, kind, severity):
    state = convnet(trained).state_dict()
    damage(state[name])
    assert kinds(check(state)) == [(name, kind, severity)]


@pytest.mark.parametrize(
    ("name", "damage", "kind", "severity"),
    [
        ("1.0.1.running_var", set_first(-0.01), "negative_variance", "error"),
        ("1.0.1.running_var", set_first(70000), "float16_overflow", "warning"),
        ("2.bias", set_first(math.nan), "nan", "error"),
        ("1.0.1.weight", lambda tensor: tensor.mul_(100), "scale", "warning"),
        ("1.0.1.weight", torch.Tensor.zero_, "zero", "warning"),
    ],
)
def test_a_damaged_vector_is_named(check, name, damage, kind, severity):
    state = convnet().state_dict()
    damage(state[name])
    assert kinds(check(state)) == [(name, kind, severity)]


@pytest.mark.parametrize("seed", range(8))
def test_the_message_gives_the_ratio_to_the_median_of_the_others(check, seed):
    generator = random.Random(seed)
    scales = [generator.uniform(0.02, 0.08) for _ in range(generator.choice([3, 5, 7]))]
    state = {f"block{i}.weight": torch.full((8, 8), scale) for i, scale in enumerate([*scales, 9.0])}
    [finding] = check(state).findings
    assert (
        f"same layer in {len(scales)} other blocks (rms 9 against {statistics.median(scales):.3g})" in finding.message
    )


@pytest.mark.parametrize("factor", [100, 0.001])
def test_one_outlier_among_three_does_not_accuse_the_others(check, factor):
    state = {f"{name}.weight": torch.randn(64, 64) / 8 for name in "abc"}
    state["b.weight"] *= factor
    assert [finding.tensor for finding in check(state).findings] == ["b.weight"]


SMALL_NETS = {
    "two layers": lambda: [nn.Linear(8, 16), nn.Linear(16, 4)],
    "one input and one output": lambda: [nn.Linear(1, 16), nn.Linear(16, 16), nn.Linear(16, 1)],
    "a wide head": lambda: [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3), nn.Linear(4096, 10)],
}


@pytest.mark.parametrize("net", SMALL_NETS)
@pytest.mark.parametrize("factor", [100, 0.001, 0])
def test_a_damaged_layer_of_a_small_net_is_named_alone(check, net, factor):
    state = nn.Sequential(*SMALL_NETS[net]()).state_dict()
    assert check(state).findings == []
    for name in (name for name in state if name.endswith("weight")):
        assert [finding.tensor for finding in check(state | {name: state[name] * factor}).findings] == [name]


def test_a_lone_matrix_is_held_against_kaiming(check):
    [finding] = check({"anything": torch.full((4, 200), 50.0)}).findings
    assert "about 500x larger than Kaiming" in finding.message


def test_zeros_that_are_usual_before_training_get_a_note(check):
    model = convnet(trained=False)
    for tensor in (model[1][0][1].weight, model[2].weight, model[2].bias):
        tensor.zero_()
    result = check(model.state_dict())
    assert result.findings == []
    assert result.notes == ["all zero, as is usual before training: 1.0.1.weight, 2.weight"]


def with_lora(scale):
    state = convnet().state_dict()
    for block in range(4):
        state[f"1.{block}.lora_A.default.weight"] = torch.randn(2, 16) / 4
        state[f"1.{block}.lora_B.default.weight"] = torch.randn(16, 2) * scale
    return state


def pruned(permanent):
    model = convnet()
    for block in model[1]:
        prune.ln_structured(block[0], "weight", 0.8, n=2, dim=0)
        if permanent:
            prune.remove(block[0], "weight")
    return model.state_dict()


def language_model():
    layers = [nn.Embedding(50, 1024), nn.Linear(1024, 8), nn.Linear(1024, 9), nn.Linear(1024, 50, bias=False)]
    layers[3].weight = layers[0].weight
    return nn.Sequential(*layers)


def with_tables():
    return convnet().state_dict() | {
        "attn_mask": torch.full((8, 8), -math.inf).triu(1),
        "pos_embed": torch.zeros(1, 8, 16),
        "layer_scale.gamma": torch.full((16,), 1e-6),
        "num_batches_tracked": torch.tensor(375_272),
        "q.weight": (torch.randn(16, 512) * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "q.weight_scale_inv": torch.full((2, 2), 1e-5),
    }


HEALTHY = {
    "fresh LoRA": lambda: with_lora(0),
    "briefly trained LoRA": lambda: with_lora(1e-4),
    "pruned": lambda: pruned(True),
    "pruned with masks": lambda: pruned(False),
    "an unnamed, tied embedding": lambda: language_model().state_dict(),
    "an embedding known by its class": language_model,
    "a norm of one number": lambda: nn.Sequential(nn.LayerNorm(())),
    "masks, tables and float8": with_tables,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_are_quiet(check, name):
    assert check(HEALTHY[name]()).findings == []


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_weights_are_judged_by_their_real_values(check):
    state = convnet().state_dict()
    for name, step in (("1.0.0.weight", 0.001), ("1.1.0.weight", 0.1)):
        state[name] = torch.quantize_per_tensor(state[name] * step * 1000, step, 0, torch.qint8)
    assert kinds(check(state)) == [("1.1.0.weight", "scale", "warning")]


def test_tensors_that_cannot_be_checked_are_named(check):
    assert "not checked" in check({"a.weight": torch.empty(2, 2, device="meta")}).notes[0]


def test_scales_at_both_ends_of_float64_can_be_compared(check):
    state = {f"{i}.weight": torch.full((2, 2), x, dtype=torch.float64) for i, x in enumerate([1e-300, 1e300, 1e300])}
    assert ("0.weight", "scale", "warning") in kinds(check(state))
