"""`merge` with LoRA adapters, judged by PEFT's own merge, or by arithmetic where PEFT does not read the format."""

import copy
import json
from collections import OrderedDict
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import nnconvert
from nnconvert import NnconvertError
from tests.support.copying import saved

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]


def llama(tied=False):
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2))


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "image_size": 4, "patch_size": 2}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, num_attention_heads=2))


def llava():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2}
    text = {"model_type": "llama", "vocab_size": 20}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision | sizes, text_config=text | sizes))


def layers():
    convolutions = {"c1": nn.Conv1d(4, 6, 3), "c2": nn.Conv2d(4, 4, (3, 2)), "c3": nn.Conv3d(2, 4, 2)}
    others = {"point": nn.Conv2d(4, 6, 1), "table": nn.Embedding(6, 6), "fc": nn.Linear(6, 6)}
    return nn.Sequential(OrderedDict(convolutions | others | {"attention": nn.MultiheadAttention(4, 2)}))


def trained(model, folder="adapter", **options):
    """Saves an adapter whose every tensor has moved, and gives PEFT's model."""
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            parameter += torch.randn_like(parameter) / 4 * parameter.requires_grad
    wrapped.save_pretrained(folder)
    return wrapped


EVERY_KIND = ["c1", "c2", "c3", "point", "table", "fc"]
PATTERNS = {
    "rank_pattern": {"q_proj": 4, r"layers\.1\.mlp\..*": 1},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1},
}


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"target_modules": "all-linear", **PATTERNS}),
        (llama, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        (llama, {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "modules_to_save": ["input_layernorm"]}),
        (llama, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens"], "use_dora": True}),
        (lambda: llama(tied=True), {"target_modules": ["embed_tokens"]}),
        (gpt2, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        (gpt2, {"target_modules": r".*attn\.c_proj", "fan_in_fan_out": True, "use_dora": True}),
        (vit, {"target_modules": "all-linear", "exclude_modules": ["classifier"], "modules_to_save": ["classifier"]}),
        (llava, {"target_modules": ["q_proj", "linear_1"]}),
        (layers, {"target_modules": [*EVERY_KIND, "attention"]}),
        (layers, {"target_modules": EVERY_KIND, "use_dora": True}),
        (layers, {"target_modules": ["c2", "fc"], "lora_bias": True}),
    ],
)
def test_the_result_is_pefts(build, options):
    torch.manual_seed(0)
    model = build()
    wanted = trained(model, **options).merge_and_unload().state_dict()
    if isinstance(model, hf.PreTrainedModel):
        model.save_pretrained("base")
        nnconvert.merge("base", "adapter", "out")
        found = type(model).from_pretrained("out").state_dict()
    else:
        nnconvert.merge(saved(model.state_dict(), "base.pth"), "adapter", "out.pth")
        found = torch.load("out.pth")
    torch.testing.assert_close(dict(found), dict(wanted))
    assert not all(map(torch.equal, model.state_dict().values(), wanted.values()))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_large_bfloat16_weights_are_rounded_once(options):
    model = nn.Sequential(OrderedDict(table=nn.Embedding(1500, 400), fc=nn.Linear(700, 900))).bfloat16()
    saved(model.state_dict(), "base.pth")
    wanted = trained(model.float(), target_modules=["table", "fc"], **options).merge_and_unload().bfloat16()
    nnconvert.merge("base.pth", "adapter", "out.pth")
    for name, found in torch.load("out.pth").items():
        assert (found != wanted.state_dict()[name]).float().mean() < 1e-3  # float32 sums differ in their last bit
        torch.testing.assert_close(found, wanted.state_dict()[name])


def test_ratios_scale_each_adapters_change(cli):
    model = llama()
    model.save_pretrained("base")
    start = model.state_dict()
    kinds = {"a": {"target_modules": ["q_proj", "embed_tokens"]}, "b": {"target_modules": ["embed_tokens"]}}
    kinds["c"] = {"target_modules": ["v_proj"], "use_dora": True}
    a, b, c = (trained(model, name, **options).merge_and_unload().state_dict() for name, options in kinds.items())
    ratios = ["--ratio=0.5", "--ratio=-2", "--ratio=0.25"]
    report = json.loads(cli("merge", "base", *kinds, "-o", "out", *ratios, "--json").out)
    changes = [(0.5, a), (-2, b), (0.25, c)]
    wanted = {name: x + sum(ratio * (end[name] - x) for ratio, end in changes) for name, x in start.items()}
    torch.testing.assert_close(load_file("out/model.safetensors"), wanted)
    assert report["kind"] == "lora"
    assert set(report["changed"]) == {name for name in start if not torch.equal(start[name], wanted[name])}


def test_a_base_without_the_adapters_prefix_is_found():
    model = gpt2()
    model.transformer.save_pretrained("base")
    wanted = trained(model, target_modules=["c_proj"]).merge_and_unload().transformer.state_dict()
    nnconvert.merge("base", "adapter/adapter_model.safetensors", "out")
    torch.testing.assert_close(load_file("out/model.safetensors"), dict(wanted))


@pytest.mark.parametrize(
    ("prefix", "layer", "down", "up", "scale"),
    [
        ("", "lora_unet_down_blocks_0_to_q", "lora_down.weight", "lora_up.weight", 3),
        ("model.diffusion_model.", "lora_unet_down_blocks_0_to_q", "lora_down.weight", "lora_up.weight", 3),
        ("unet.", "unet.down_blocks.0.to_q", "lora.down.weight", "lora.up.weight", 1),
        ("", "unet.down_blocks.0.to_q", "lora_A.weight", "lora_B.weight", 4),
    ],
)
def test_the_names_of_kohya_and_diffusers(prefix, layer, down, up, scale):
    weight, a, b = torch.randn(4, 4), torch.randn(2, 4), torch.randn(4, 2)
    save_file({f"{prefix}down_blocks.0.to_q.weight": weight, "up_blocks.0.to_q.weight": -weight}, "base.safetensors")
    alpha = {f"{layer}.alpha": torch.tensor(6.0).half()} if scale == 3 else {}
    header = {"lora_adapter_metadata": json.dumps({"unet.r": 2, "unet.lora_alpha": 8})} if scale == 4 else None
    save_file({f"{layer}.{down}": a, f"{layer}.{up}": b} | alpha, "lora.safetensors", header)
    (name,) = nnconvert.merge("base.safetensors", "lora.safetensors", "out.safetensors").changed
    torch.testing.assert_close(load_file("out.safetensors")[name], weight + scale * b @ a)


A, B = "base_model.model.fc.lora_A.weight", "base_model.model.fc.lora_B.weight"


def save_adapter(tensors=(), **config):
    Path("adapter").mkdir()
    tensors = {A: torch.ones(2, 4), B: torch.ones(3, 2)} | dict(tensors)
    save_file({name: t for name, t in tensors.items() if t is not None}, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config))
    return saved({"fc.weight": torch.zeros(3, 4)}, "base.pth")


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"base_model.model.head.weight": torch.ones(2)}, {}, "no one place for head.weight"),
        ({"base_model.model.fc.lora_B.bias": torch.ones(3)}, {}, "no place for the bias"),
        ({"base_model.model.fc.base_layer.weight": torch.ones(5, 4)}, {}, "head or vocabulary"),
        ({B: None}, {}, "only one of"),
        ({B: torch.ones(5, 2)}, {}, r"changes a weight of \[5, 4\]"),
        ({B: torch.ones(3, 1)}, {}, "no LoRA product"),
        ({A.replace(".weight", ".other.weight"): torch.ones(2, 4)}, {}, "second adapter"),
        ({"fc.dora_scale": torch.ones(3)}, {}, "does not compute"),
        ({"fc.lora_mid.weight": torch.ones(2, 2)}, {}, "does not compute"),
        ({}, {"r": 8}, "rank 2"),
        ({}, {"use_dora": True}, "DoRA"),
        ({}, {"lora_alpha": "4"}, "no number"),
        ({}, {"peft_type": "ADALORA"}, "ADALORA"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication"),
        ({}, {"alpha_pattern": {"(.*)*x": 1}}, "too intricate"),
        ({}, {"alpha_pattern": {"[": 1}}, "no regular expression"),
    ],
)
def test_what_is_not_computed_is_refused(tensors, config, cause):
    with pytest.raises(NnconvertError, match=cause):
        nnconvert.merge(save_adapter(tensors, **config), "adapter", "out.pth")
    assert not Path("out.pth").exists()


def test_without_its_config_an_adapter_needs_a_ratio():
    save_adapter()
    Path("adapter/adapter_config.json").unlink()
    with pytest.raises(NnconvertError, match="scale is not known"):
        nnconvert.merge("base.pth", "adapter", "out.pth")
    nnconvert.merge("base.pth", "adapter", "out.pth", ratio=2)
    assert torch.load("out.pth")["fc.weight"].unique().tolist() == [4]


@pytest.mark.parametrize("modules", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_a_saved_module_that_unties_the_head_is_refused(modules):
    model = llama(tied=True)
    model.save_pretrained("base")
    trained(model, target_modules=["q_proj"], modules_to_save=modules)
    for base in ("base", saved(model.state_dict(), "base.pth")):
        with pytest.raises(NnconvertError, match="untied"):
            nnconvert.merge(base, "adapter", "out")


def test_a_saved_head_that_stays_tied_is_merged():
    model = llama(tied=True)
    model.save_pretrained("base")
    wanted = trained(model, target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    nnconvert.merge("base", "adapter", "out")
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(hf.LlamaForCausalLM.from_pretrained("out")(tokens).logits, wanted(tokens).logits)
