"""Copies real weights between implementations, and compares what they compute. Downloads 450 MB; needs transformers.

python -m tests.benchmarks.copy_pretrained
"""

import tempfile
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import nn
from torchvision.models import resnet34, resnet50
from transformers.pytorch_utils import Conv1D

from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError


def filled(model, repository):
    with tempfile.TemporaryDirectory() as folder:
        empty, out = Path(folder, "empty.pth"), Path(folder, "out.pth")
        torch.save(model.state_dict(), empty)
        copy(hf_hub_download(repository, "model.safetensors"), empty, out)
        model.load_state_dict(torch.load(out))
    return model.eval()


def resnet(repository="microsoft/resnet-50"):
    images = torch.randn(2, 3, 224, 224)
    wanted = hf.ResNetForImageClassification.from_pretrained(repository)(images).logits
    print(f"ResNet-50: logits differ by {(filled(resnet50(), repository)(images) - wanted).abs().max():.1e}")
    try:
        filled(resnet34(), repository)
    except CopyRefusedError as refusal:
        print(f"ResNet-50 into ResNet-34: {refusal}")
    else:
        raise AssertionError("a ResNet-34 took a ResNet-50's weights")


def gpt2(repository="distilbert/distilgpt2"):
    original = hf.GPT2LMHeadModel.from_pretrained(repository)
    rebuilt = hf.GPT2LMHeadModel(original.config)
    for name, layer in list(rebuilt.named_modules()):
        if isinstance(layer, Conv1D):
            rebuilt.set_submodule(name, nn.Linear(*layer.weight.shape))
    text = torch.randint(1000, (1, 32))
    losses = (model(text, labels=text).loss for model in (original, filled(rebuilt, repository)))
    print("distilgpt2: loss {:.6f}, and built from nn.Linear {:.6f}".format(*losses))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        resnet()
        gpt2()
