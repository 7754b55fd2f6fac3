"""Images are prepared as transformers' processors and timm's transforms prepare them."""

import json

import numpy as np
import pytest
import timm.data
import transformers
from PIL import Image
from safetensors.numpy import save_file

import nnconvert
from nnconvert._forward.images.configs import KNOWN_PROCESSORS, read_recipe
from nnconvert._forward.images.preparation import framed

RNG = np.random.default_rng(0)
IMAGES = [Image.fromarray(RNG.integers(0, 256, (*size, 3), "uint8")) for size in [(37, 58), (91, 30), (45, 45)]]
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "do_normalize": True}


def recipe_for(folder, name, config):
    save_file({"w": np.ones(1)}, folder / "model.safetensors")
    (folder / name).write_text(json.dumps(config))
    return read_recipe(nnconvert.open(folder).contents, [])


def assert_prepares_as(recipe, prepare, images=IMAGES):
    assert recipe.doubt is None
    for image in images:
        ours = recipe.levels.applied(framed(image, recipe.framing)).transpose(2, 0, 1)
        np.testing.assert_allclose(ours, prepare(image), atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("name", KNOWN_PROCESSORS)
def test_each_known_processor(tmp_path, name):
    processor = getattr(transformers, f"{name}ImageProcessorPil")()
    recipe = recipe_for(tmp_path, "preprocessor_config.json", json.loads(processor.to_json_string()))
    assert_prepares_as(recipe, lambda image: processor(image)["pixel_values"][0], IMAGES[1:2])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": {"height": 20, "width": 31}, "do_rescale": False, "resample": 0}),
        ("ConvNext", {"size": 24, "crop_pct": 0.875, "resample": 3}),
        ("ConvNext", {"size": 384, "crop_pct": 0.875}),
        ("CLIP", {"size": 24, "crop_size": 21, "do_center_crop": True}),
        ("Bit", {"do_resize": False, "crop_size": 50}),
        ("DeiT", {"size": 28, "crop_size": 24}),
        ("Detr", {"size": 40, "max_size": 70}),
    ],
)
def test_configs_of_older_releases(tmp_path, name, settings):
    config = IMAGENET | settings | {"feature_extractor_type": f"{name}FeatureExtractor"}
    recipe = recipe_for(tmp_path, "preprocessor_config.json", config)
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(tmp_path)
    assert_prepares_as(recipe, lambda image: processor(image)["pixel_values"][0])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [((24, 24), 0.95), ((21, 32), 0.875), ((31, 31), 1.15)])
def test_timm(tmp_path, mode, size, share):
    settings = {"input_size": [3, *size], "crop_pct": share, "crop_mode": mode, "interpolation": "bicubic"}
    settings |= {"mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]}
    recipe = recipe_for(tmp_path, "config.json", {"architecture": "resnet18", "pretrained_cfg": settings})
    assert_prepares_as(recipe, timm.data.create_transform(**settings))


def test_a_processor_that_may_do_more_is_named(tmp_path):
    config = {"image_processor": {"image_processor_type": "DonutImageProcessor", "size": 8}}
    assert "DonutImageProcessor" in recipe_for(tmp_path, "processor_config.json", config).doubt


@pytest.mark.parametrize(
    "config", [{"size": {"longest_edge": 9}}, {"size": -1}, {"size": 8, "resample": 9}, IMAGENET | {"image_std": 0}, []]
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, config):
    with pytest.raises(nnconvert.UsageError, match=r"preprocessor_config\.json"):
        recipe_for(tmp_path, "preprocessor_config.json", config)
