import pytest
import torch
import transformers

import nnconvert
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.user_model import user_model

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def saved(kind, folder):
    model = kind(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES))
    model.save_pretrained(folder)
    return model


def loaded(weights, folder):
    code = ModelCode("transformers:ViTForImageClassification.from_pretrained", [str(folder)])
    return user_model(nnconvert.open(weights), code, None, "", None).module


def test_tensors_that_transformers_renames_come_from_the_file_and_not_from_the_arguments(tmp_path):
    model = saved(transformers.ViTForImageClassification, tmp_path / "a")
    saved(transformers.ViTForImageClassification, tmp_path / "b")
    assert nnconvert.open(tmp_path / "a").tensors.keys() != model.state_dict().keys()
    torch.testing.assert_close(loaded(tmp_path / "a", tmp_path / "b").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tensor_that_would_be_random_is_an_error(tmp_path):
    saved(transformers.ViTModel, tmp_path)
    with pytest.raises(nnconvert.UsageError, match=r"at random: classifier\.bias"):
        loaded(tmp_path, tmp_path)
