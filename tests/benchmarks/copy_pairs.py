"""How much of one implementation `copy` pairs with another, and how much of that wrongly. Needs timm and transformers.

    python -m tests.benchmarks.copy_pairs

Models are built on the meta device, so nothing is downloaded. The truth owes nothing to names: it is the order in which
a forward pass uses the layers. Branches that run side by side have no such order, so each is counted by itself.
"""

import re
from collections import defaultdict
from pathlib import Path

import timm
import torch
import transformers as hf
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torchvision.models import get_model

from nnconvert._model.checkpoint import Checkpoint, Contents
from nnconvert._model.dtype import BY_NAME
from nnconvert._model.storage import ComputedStorage
from nnconvert._model.tensor import Tensor
from nnconvert._ops.copy import copy
from nnconvert._ops.copy.report import CopyRefusedError

BRANCHES = {
    "shortcut": r"shortcut|layer\d\.\d\.downsample|\.b\d+\.downsample|block\d-\d+\.proj",
    "query": r"query|q_lin|q_proj",
    "key": r"\.key|k_lin|k_proj",
    "value": r"value|v_lin|\.v_proj",
    "words": r"word_embeddings",
    "positions": r"pos_embed|position_embeddings",
    "token types": r"token_type",
    "class token": r"cl(as)?s_token",
    "pooler": r"pooler",
    "relative positions": r"relative_position_bias",
    "their indices": r"relative_position_index",
    "layer scale": r"layer_scale|gamma",
    "qkv": r"qkv|in_proj",
    "attention output": r"attn\.proj|out_proj|o_proj",
}


def hf_resnet(depths, kind="bottleneck", widths=(256, 512, 1024, 2048)):
    config = hf.ResNetConfig(depths=depths, layer_type=kind, hidden_sizes=list(widths), num_labels=1000)
    return hf.ResNetForImageClassification(config)


def on_meta(build, name):
    with torch.device("cpu" if name.startswith("regnet") else "meta"):  # RegNet computes its widths with tensors
        return build(name).to("meta")


def models():
    """(title, source, target); the last three are different networks."""
    yield "ResNet-18, transformers", hf_resnet([2] * 4, "basic", (64, 128, 256, 512)), "resnet18"
    yield "ResNet-50, transformers", hf_resnet([3, 4, 6, 3]), "resnet50"
    yield "ResNet-152, transformers", hf_resnet([3, 8, 36, 3]), "resnet152"
    yield (
        "MobileNetV2, transformers",
        hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000)),
        "mobilenet_v2",
    )
    yield (
        "ConvNeXt-T, transformers",
        hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000)),
        "convnext_tiny",
    )
    for source, target in {
        "resnext50_32x4d": "resnext50_32x4d",
        "mobilenetv2_100": "mobilenet_v2",
        "mobilenetv3_large_100": "mobilenet_v3_large",
        "efficientnet_b0": "efficientnet_b0",
        "tf_efficientnetv2_s": "efficientnet_v2_s",
        "vgg16_bn": "vgg16_bn",
        "densenet121": "densenet121",
        "regnety_008_tv": "regnet_y_800mf",
        "convnext_tiny": "convnext_tiny",
        "vit_base_patch16_224": "vit_b_16",
        "swin_tiny_patch4_window7_224": "swin_t",
    }.items():
        yield f"{source}, timm", on_meta(timm.create_model, source), target
    vit = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))
    yield "ViT-B, transformers into timm", vit, timm.create_model("vit_base_patch16_224")
    yield (
        "BERT into DistilBERT",
        hf.BertModel(hf.BertConfig(num_hidden_layers=6)),
        hf.DistilBertModel(hf.DistilBertConfig()),
    )
    yield "ResNet-50 into ResNet-34", hf_resnet([3, 4, 6, 3]), "resnet34"
    yield "ResNet-50 into ResNet-101", hf_resnet([3, 4, 6, 3]), "resnet101"
    yield "MobileNetV2 into V3", timm.create_model("mobilenetv2_100"), "mobilenet_v3_large"


class Recorder(TorchFunctionMode):
    def __init__(self, names):
        super().__init__()
        self.names, self.used = names, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ != "__get__":  # asking for a dtype is no use
            self.used |= {self.names[id(x)]: None for x in tree_leaves((args, kwargs)) if id(x) in self.names}
        return function(*args, **(kwargs or {}))


def places(model):
    """For each tensor that a forward pass uses: its branch, its rank, and how many such came before it."""
    state = model.eval().state_dict(keep_vars=True)
    is_text = isinstance(model, hf.BertModel | hf.DistilBertModel)
    sample = torch.zeros(1, 8, dtype=torch.long) if is_text else torch.zeros(1, 3, 224, 224)
    with Recorder({id(tensor): name for name, tensor in state.items()}) as recorder:
        model(sample)
    counts, found = defaultdict(int), {}
    for name in recorder.used:
        branch = next((branch for branch, pattern in BRANCHES.items() if re.search(pattern, name)), "main")
        found[name] = branch, counts[branch]
        counts[branch] += 1
    return found


def place_of(name, found):
    """A third of a fused tensor has the place of the query, key or value. timm and torch both store them so."""
    whole, _, rows = name.partition("[")
    if not rows or whole not in found:
        return found.get(name, object())  # an unused tensor matches no other
    start, stop = map(int, rows.removesuffix("]").split(":"))
    return ("query", "key", "value")[start // (stop - start)], found[whole][1]


def as_checkpoint(model, keeps_order):
    """In the model's order, as torch.save has it, or with the names sorted, as safetensors would."""
    state = model.state_dict().items()
    tensors = {
        name: Tensor(BY_NAME[str(t.dtype).removeprefix("torch.")], tuple(t.shape), ComputedStorage(t.nbytes, list))
        for name, t in (state if keeps_order else sorted(state))
    }
    return Checkpoint(Path("model"), Contents("test", tensors, [], keeps_order=keeps_order), None, tensors, None)


def planned(source, target, keeps_order):
    try:
        return copy(as_checkpoint(source, keeps_order), as_checkpoint(target, keeps_order))
    except CopyRefusedError as refusal:
        return refusal.report


def main():
    print("| Source | Order | Tensors | Paired | Wrong |\n|---|---|--:|--:|--:|")
    for title, source, target in models():
        target = on_meta(get_model, target) if isinstance(target, str) else target
        first, second = places(source), places(target)
        for order in ("sorted", "kept"):
            report = planned(source, target, order == "kept")
            pairs = [pair for pair in report.copied if "num_batches" not in pair.to]
            wrong = [(p.from_, p.to) for p in pairs if place_of(p.from_, first) != place_of(p.to, second)]
            paired = len({pair.to.partition("[")[0] for pair in pairs})
            total = paired + sum(kept.needed for kept in report.kept)
            print(f"| {title} | {order} | {total} | {paired / total:.1%} | {len(wrong)} |", *wrong[:4])


if __name__ == "__main__":
    torch.nn.init.trunc_normal_ = lambda tensor, *_, **__: tensor
    with torch.device("meta"):
        main()
