"""Nothing that a config names is downloaded, imported or unpickled."""

import json
import os
import pickle
import socket
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

import nnconvert
from nnconvert._forward.model_code import ModelCode
from nnconvert._forward.resolve import resolve

SMALL = {"vocab_size": 20, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
OWN_CODE = """
import pathlib, transformers
pathlib.Path("ran").touch()
class Own(transformers.BertModel):
    pass
"""


class Touching:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture(autouse=True)
def watched(tmp_path, monkeypatch):
    """No look-up or connection leaves the test. A library may swallow the error, so the attempt is kept."""
    attempts = []

    def refuse(*args, **_):
        attempts.append(args)
        raise RuntimeError("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("m").mkdir()
    for folder in (".", "m"):
        Path(folder, "own.py").write_text(OWN_CODE)
    Path("trap.pth").write_bytes(pickle.dumps(Touching()))
    yield
    assert not attempts and not Path("ran").exists()


def edit(name="config.json", **fields):
    path = Path("m", name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def bert(**fields):
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    model.save_pretrained("m")
    edit(**fields)
    return model


def built(**code):
    return resolve(nnconvert.open("m"), ModelCode(**code), "export {}").torch_model(None)


@pytest.mark.parametrize(
    "fields",
    [
        {"auto_map": {"AutoModel": "own.Own", "AutoConfig": "own.Own"}, "trust_remote_code": True},
        {"attn_implementation": "some/kernel", "experts_implementation": "some/kernel", "use_kernels": True},
        {"_attn_implementation": "some/kernel", "_attn_implementation_internal": "flash_attention_2"},
        {"_name_or_path": "some/model", "configuration_files": ["config.4.0.0.json"], "return_dict": False},
        {"tokenizer_class": "own.Own"},
    ],
)
def test_fields_that_name_code_or_files_change_nothing(fields):
    model = bert(**fields)
    edit("tokenizer_config.json", tokenizer_class="own", auto_map={"AutoTokenizer": ["own.Own", None]})
    module = built().examples.call.module
    assert type(module) is transformers.BertModel and module.config._attn_implementation == "sdpa"
    torch.testing.assert_close(module.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "add --trust-code"),
        ({"architectures": ["own.Own"]}, "has no model own.Own"),
        ({"architectures": ["pipeline"]}, "has no model pipeline"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        ({"backbone": "some/model", "use_pretrained_backbone": True}, "is fetched"),
        ({"backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:some/model"}}, "is fetched"),
        ({"num_hidden_layers": 10**9}, "the limit is"),
        ({"vocab_size": 10**10}, "far larger model"),
        ({"vocab_size": 21}, r"\[20, 4\] in the file, \[21, 4\] in the model"),
        ({"num_hidden_layers": 2}, "fill at random: encoder.layer.1"),
        ({"hidden_size": "wide"}, "building BertModel with transformers failed"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(fields, message):
    bert(**fields)
    with pytest.raises(nnconvert.NnconvertError, match=message):
        built()


def test_the_folder_s_own_code_runs_once_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    bert(architectures=["Own"], auto_map={"AutoModel": "own.Own"})
    assert type(built(trust_code=True).examples.call.module).__name__ == "Own"
    Path("ran").unlink()


def test_pickled_weights_go_through_our_reader():
    model = bert()
    Path("m/model.safetensors").unlink()
    torch.save({**model.state_dict(), "extra": Touching()}, "m/pytorch_model.bin")
    torch.testing.assert_close(built().examples.call.module.state_dict(), model.state_dict())


def test_an_adapter_s_base_is_not_fetched():
    save_file({"base_model.model.fc.lora_A.weight": torch.ones(1, 2)}, "m/adapter_model.safetensors")
    edit("adapter_config.json", peft_type="LORA", base_model_name_or_path="some/model")
    with pytest.raises(nnconvert.UnsupportedError, match="nnconvert merge BASE m"):
        built()


def test_a_backbone_is_built_by_timm_without_asking_the_hub():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[1, 2])
    transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes)).save_pretrained("m")
    arguments = {"out_indices": [1, 2], "pretrained": True}
    edit(backbone_config=None, backbone="test_resnet", backbone_kwargs=arguments, use_pretrained_backbone=True)
    assert [port.name for port in built().examples.ports] == ["pixel_values"]


@pytest.mark.parametrize("wrapped", [{}, {"architectures": ["TimmWrapperForImageClassification"]}])
def test_timm_loads_no_weights_of_its_own(wrapped):
    model = timm.create_model("test_resnet", num_classes=3)
    save_file(model.state_dict(), "m/model.safetensors")
    sources = {"file": "trap.pth", "url": "http://localhost/w.pth", "hf_hub_id": "some/model", "custom_load": True}
    arguments = {"pretrained": True, "checkpoint_path": "trap.pth", "pretrained_cfg_overlay": sources}
    edit(architecture="test_resnet", num_classes=3, pretrained_cfg=sources, model_args=arguments, **wrapped)
    torch.testing.assert_close(list(built().examples.call.module.parameters()), list(model.parameters()))
    for name in ("hf-hub:some/model", "local-dir:."):
        edit(architecture=name)
        with pytest.raises(nnconvert.UnsupportedError, match="is fetched"):
            built()


@pytest.mark.parametrize(
    ("kind", "activation", "message"),
    [
        ("own.Dense", "torch.nn.Tanh", "has own.Dense"),
        ("sentence_transformers.models.Dense", "own.Own", "activation own.Own"),
        ("sentence_transformers.models.Dense", "torch.nn.modules.module.Module", "none of torch.nn's"),
    ],
)
def test_sentence_modules_are_never_imported(kind, activation, message):
    bert()
    for name in ("pool", "dense"):
        Path("m", name).mkdir()
    edit("pool/config.json", pooling_mode_mean_tokens=True)
    edit("dense/config.json", in_features=4, out_features=2, activation_function=activation)
    types = {"": "sentence_transformers.models.Transformer", "pool": "sentence_transformers.models.Pooling"}
    modules = [{"path": path, "type": name} for path, name in (types | {"dense": kind}).items()]
    Path("m/modules.json").write_text(json.dumps(modules))
    with pytest.raises(nnconvert.UnsupportedError, match=message):
        built()


def test_without_the_library_the_error_says_what_to_install(monkeypatch):
    bert()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(nnconvert.UnsupportedError, match="pip install transformers"):
        built()
