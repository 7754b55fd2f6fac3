import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch

import nnconvert
from nnconvert._forward.architectures import match_architecture
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.tensor import Tensor
from nnconvert._runtime.load_weights import load_weights
from tests.generators.architecture_table import weightless


def tensors(name, prefix="", **args):
    state = weightless(name if ":" in name else f"torchvision.models:{name}", **args).state_dict()
    return {prefix + key: Tensor(FLOAT32, tuple(value.shape), None) for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "prefix", "args"),
    [
        ("resnet50", "", {"num_classes": 64}),
        ("resnext50_32x4d", "model.module.", {"num_classes": 1000}),
        ("squeezenet1_1", "", {"num_classes": 2}),
        ("googlenet", "module.", {"num_classes": 5, "aux_logits": True, "init_weights": False}),
        ("googlenet", "", {"num_classes": 5, "aux_logits": False, "init_weights": False}),
    ],
)
def test_the_name_and_the_arguments_that_built_it_are_found(name, prefix, args):
    found = match_architecture(tensors(name, prefix, **args))
    assert (found.model, found.args) == (f"torchvision.models:{name}", args)


def test_counters_may_be_absent_but_no_shape_may_differ():
    state = {name: tensor for name, tensor in tensors("resnet18").items() if "num_batches" not in name}
    assert match_architecture(state).model == "torchvision.models:resnet18"
    assert match_architecture(state | {"conv1.weight": Tensor(FLOAT32, (64, 1, 7, 7), None)}) is None
    assert match_architecture({}) is None


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("timm.models:mobilevit_xxs", {"num_classes": 7}),
        ("timm.models:vit_small_patch14_dinov2", {"num_classes": 0}),
        ("torchvision.models.detection:retinanet_resnet50_fpn", {"num_classes": 3, "weights_backbone": None}),
        ("torchvision.models.detection:maskrcnn_resnet50_fpn", {"num_classes": 5, "weights_backbone": None}),
        (
            "torchvision.models.segmentation:fcn_resnet50",
            {"num_classes": 4, "weights_backbone": None, "aux_loss": True},
        ),
    ],
)
def test_timm_models_detectors_and_segmenters_are_found(model, args):
    found = match_architecture(tensors(model, "model.", **args))
    assert (found.model, found.args) == (model, args)


@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn", "fcos_resnet50_fpn"])
def test_a_detector_is_found_and_loaded_under_the_names_of_old_releases(name, tmp_path):
    def old(key):
        key = re.sub(r"(_blocks\.\d|rpn\.head\.conv)(\.0)+\.", r"\1.", key)
        key = re.sub(r"mask_head\.(\d)\.0", lambda found: f"mask_head.mask_fcn{int(found[1]) + 1}", key)
        return re.sub(r"_head\.conv\.(\d)\.0", lambda found: f"_head.conv.{2 * int(found[1])}", key)

    model = weightless(f"torchvision.models.detection:{name}", weights_backbone=None)
    own = model.state_dict()
    state = {old(key): torch.tensor(float(n)).expand(x.shape) for n, (key, x) in enumerate(own.items())}
    assert state.keys() != own.keys()
    torch.save(state, tmp_path / "old.pth")
    stored = nnconvert.open(tmp_path / "old.pth").tensors
    assert match_architecture(stored).model.endswith(name)
    load_weights(model.to_empty(device="cpu"), stored)
    ours = [x.flatten()[0].item() for x in model.parameters()]
    model.load_state_dict(state)  # torchvision's own renaming
    assert ours == [x.flatten()[0].item() for x in model.parameters()]


def test_lookalikes_are_listed():
    found = match_architecture(tensors("timm.models:resnetblur18"))
    assert "timm.models:resnetblur18" in found.lookalikes


def test_the_refusal_s_command_builds_the_model_and_a_config_outranks_it(cli):
    Path("m").mkdir()
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "m/pytorch_model.bin")
    lines = cli("shapes", "m").err.splitlines()
    command = shlex.split(next(line for line in lines if "--model timm.models:test_resnet" in line))
    assert cli("profile", *command[2:], "--runs", "1")[0] == 0
    Path("m/config.json").write_text(json.dumps({"architecture": "resnetblur18", "num_classes": 3}))
    assert nnconvert.inspect("m").architecture is nnconvert.inspect("m/pytorch_model.bin").architecture is None
