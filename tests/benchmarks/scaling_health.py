"""False alarms on healthy models, and how often a damaged matrix is named. It gives the figures of docs/scaling.md.

python -m tests.benchmarks.scaling_health [FILE ...]

FILEs are further healthy models. It needs timm and transformers, and downloads about 4 GB.
"""

import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn.utils import prune

from nnconvert._formats.open import open_checkpoint
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._weights.scaling.assess import assess
from nnconvert._weights.statistics import measure

PRETRAINED = """timm/resnet18.a1_in1k timm/resnet50.a1_in1k microsoft/resnet-50 facebook/detr-resnet-50
    google/vit-base-patch16-224 facebook/dinov2-small distilbert/distilbert-base-uncased FacebookAI/roberta-base
    sentence-transformers/all-MiniLM-L6-v2 distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M-Instruct google-t5/t5-small
    google/flan-t5-small openai/whisper-tiny facebook/wav2vec2-base-960h""".split()  # noqa: SIM905
ONNX = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
]
TORCHVISION = """alexnet resnet18 resnext50_32x4d densenet121 squeezenet1_1 mobilenet_v2 mobilenet_v3_small
    efficientnet_b0 shufflenet_v2_x1_0 mnasnet1_0 regnet_y_400mf convnext_tiny swin_t""".split()  # noqa: SIM905
TIMM = ["resnet18", "vit_tiny_patch16_224", "mobilevit_xxs", "efficientnet_lite0", "mixer_s32_224"]
SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 512}
TRANSFORMERS = {
    "bert": SMALL,
    "llama": SMALL,
    "gpt2": {"n_embd": 256, "n_layer": 4, "n_head": 4},
    "t5": {"d_model": 256, "d_ff": 512, "num_layers": 3},
}
MATRICES_PER_MODEL = 20
EMBEDDING = re.compile(r"(embeddings?|embed|embed_tokens|embed_positions|wte|wpe|shared|attention_bias)\.weight$")


def with_nan(values):
    values.flat[values.size // 2] = np.nan
    return values


DAMAGE = {
    "x100": lambda values: values * 100,
    "x0.001": lambda values: values * 0.001,
    "zeroed": np.zeros_like,
    "NaN": with_nan,
    "x10": lambda values: values * 10,
}


def downloaded(repository, file="model.safetensors"):
    return open_checkpoint(hf_hub_download(repository, file))


def from_state(state):
    tensors = {name: from_array(value.numpy()) for name, value in state.items()}
    return Checkpoint(Path(), Contents("pytorch", tensors, []), None, tensors, None)


def fresh_models():
    yield from ((name, torchvision.models.get_model(name)) for name in TORCHVISION)
    yield from ((f"timm {name}", timm.create_model(name)) for name in TIMM)
    for name, sizes in TRANSFORMERS.items():
        yield name, transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    yield "mlp", nn.Sequential(nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 10))
    yield "lenet", nn.Sequential(nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), nn.Linear(400, 120), nn.Linear(120, 10))
    yield "lstm", nn.ModuleDict({"embed": nn.Embedding(999, 64), "a": nn.LSTM(64, 128, 2), "b": nn.Linear(128, 999)})
    yield "transformer", nn.Transformer(128, 4, 3, 3, 256, batch_first=True)


def trained_resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def pruned(method, permanent):
    model = trained_resnet()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            method(layer)
            if permanent:
                prune.remove(layer, "weight")
    return from_state(model.state_dict())


def with_lora(steps):
    """Adapters on distilgpt2's attention, as peft names and initialises them, after a few steps of Adam."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
    for block in model.transformer.h:
        layer = block.attn.c_attn
        layer.lora_A, layer.lora_B = nn.Linear(768, 8, bias=False), nn.Linear(8, 2304, bias=False)
        nn.init.zeros_(layer.lora_B.weight)
        layer.register_forward_hook(lambda own, inputs, output: output + own.lora_B(own.lora_A(inputs[0])))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    tokens = torch.randint(1000, (1, 16))
    for _ in range(steps):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return from_state(model.state_dict())


def quantized(folder):
    model = torchvision.models.quantization.resnet18()
    model.load_state_dict(trained_resnet().state_dict())
    model.eval().fuse_model()
    model.qconfig = torch.ao.quantization.get_default_qconfig()
    torch.ao.quantization.prepare(model, inplace=True)(torch.randn(2, 3, 64, 64))
    torch.save(torch.ao.quantization.convert(model).state_dict(), folder / "int8.pth")
    return open_checkpoint(folder / "int8.pth")


def special_models(folder):
    yield "pruned by 95%", pruned(lambda layer: prune.l1_unstructured(layer, "weight", 0.95), True)
    yield "70% of channels pruned", pruned(lambda layer: prune.ln_structured(layer, "weight", 0.7, 2, 0), True)
    yield "pruned, with masks", pruned(lambda layer: prune.ln_structured(layer, "weight", 0.7, 2, 0), False)
    yield from ((f"LoRA after {steps} steps", with_lora(steps)) for steps in (0, 3))
    yield "int8 ResNet-18", quantized(folder)
    yield from ((f"{repository} {file}", downloaded(repository, file)) for repository, file in ONNX)


def trials(checkpoint, statistics):
    """Whether each damage to each of some matrices is named, and nothing else with it."""
    names = [
        name
        for name, tensor in checkpoint.tensors.items()
        if "weight" in name and sum(size > 1 for size in tensor.shape) > 1 and not EMBEDDING.search(name)
        if name != "lm_head.weight" and statistics[name].rms
    ]
    for name in random.Random(0).sample(names, min(MATRICES_PER_MODEL, len(names))):
        values = to_array(checkpoint.tensors[name])
        for kind, damage in DAMAGE.items():
            changed = {name: from_array(damage(values.copy()).astype(values.dtype))}
            result = assess(replace(checkpoint, tensors=checkpoint.tensors | changed), statistics | measure(changed))
            yield kind, name, {finding.tensor for finding in result.findings} == {name}


def study(title, checkpoints, with_damage=True):
    models = tensors = alarms = 0
    tried, named = Counter(), Counter()
    for model, checkpoint in checkpoints:
        statistics = measure(checkpoint.tensors)
        findings = assess(checkpoint, statistics).findings
        models, tensors, alarms = models + 1, tensors + len(statistics), alarms + len(findings)
        for finding in findings:
            print(f"  false alarm in {model}: {finding.tensor}: {finding.message}")
        for kind, name, is_named in trials(checkpoint, statistics) if with_damage else ():
            tried[kind] += 1
            named[kind] += is_named
            if not is_named and kind != "x10":
                print(f"  missed in {model}: {name} {kind}")
    shares = "".join(f"; {kind} {named[kind]}/{count}" for kind, count in tried.items())
    print(f"{title}: {models} models, {tensors:,} tensors, {alarms} false alarms{shares}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    study("pretrained", ((name, downloaded(name)) for name in PRETRAINED))
    study("fresh", ((name, from_state(model.state_dict())) for name, model in fresh_models()))
    with tempfile.TemporaryDirectory() as scratch:
        study("pruned, LoRA, quantized, ONNX", special_models(Path(scratch)), with_damage=False)
    study("named files", ((path, open_checkpoint(path)) for path in sys.argv[1:]))
