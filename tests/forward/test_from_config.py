import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

import nnconvert
from tests.support.hub_models import Graph, gap, greedy_through_cache, padded_text

SMALL = {"vocab_size": 99, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
SMALL["initializer_range"] = 0.5  # so that the mask and the positions matter
CLOSE = 1e-4


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def saved(kind, **settings):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    model.save_pretrained("m")
    return model


def test_a_text_classifier_takes_any_batch_and_length_and_heeds_its_mask(cli):
    model = saved("BertForSequenceClassification", **SMALL)
    Path("m/vocab.txt").write_text("[PAD]")
    code, out, err = cli("export", "m", "--onnx", "-o", "out/")
    assert code == 0 and "matches PyTorch" in out, err
    assert {path.name for path in Path("out").iterdir()} == {"model.onnx", "config.json", "vocab.txt"}
    graph, text = Graph("out/model.onnx"), padded_text(4, 21) | {"token_type_ids": torch.randint(2, (4, 21))}
    assert graph.inputs == {name: ["batch", "sequence_length"] for name in text}
    assert graph.outputs == {"logits": ["batch", 2]}
    assert gap(graph(**text)["logits"], model(**text).logits) < CLOSE
    assert gap(graph(**text)["logits"], model(text["input_ids"], token_type_ids=text["token_type_ids"]).logits) > 0.01


def test_the_flags_for_ports_apply_and_the_tokenizer_decides_on_token_types():
    model = saved("BertModel", **SMALL)
    Path("m/tokenizer_config.json").write_text('{"tokenizer_class": "DistilBertTokenizerFast"}')
    flags = {"input_shapes": ["ids=2,10:int32"], "dynamic": "batch", "take_output": "embeddings", "output_names": "e"}
    nnconvert.export("m", "m.onnx", **flags)
    graph, text = Graph("m.onnx"), padded_text(3, 10)
    assert graph.outputs == {"e": ["batch", 10, 8]}
    assert graph.inputs["ids"] == ["batch", 10] and "token_type_ids" not in graph.inputs
    assert gap(graph(ids=text["input_ids"].int(), **text)["e"], model.embeddings(text["input_ids"])) < CLOSE


def test_generation_through_the_cache_gives_the_library_s_tokens_past_a_sliding_window():
    model = saved("MistralForCausalLM", **SMALL, num_key_value_heads=1, sliding_window=6, eos_token_id=None)
    nnconvert.export("m", "m.onnx", kv_cache=True)
    graph, text = Graph("m.onnx"), {name: x.flip(1) for name, x in padded_text(2, 5).items()}
    assert graph.outputs["present.0.key"] == ["batch", 1, "total_sequence_length", 4]
    wanted = model.generate(**text, max_new_tokens=12, do_sample=False, pad_token_id=0)[:, 5:]
    assert len(wanted.unique()) > 4
    np.testing.assert_array_equal(greedy_through_cache(graph, *text.values(), 12), wanted)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_that_the_head_shares_is_stored_once(is_tied):
    model, text = saved("LlamaForCausalLM", **SMALL, tie_word_embeddings=is_tied), padded_text(2, 7)
    nnconvert.export("m", "m.onnx", verify=False)
    assert sum(99 in tensor.dims for tensor in onnx.load("m.onnx").graph.initializer) == (1 if is_tied else 2)
    assert gap(Graph("m.onnx")(**text)["logits"], model(**text).logits) < CLOSE


def test_a_mixture_of_experts_takes_any_batch_and_leaves_some_experts_idle():
    model = saved("MixtralForCausalLM", **SMALL, num_key_value_heads=1, num_local_experts=5, pad_token_id=0)
    nnconvert.export("m", "m.onnx")
    for text in (padded_text(4, 12), padded_text(1, 1)):
        assert gap(Graph("m.onnx")(**text)["logits"], model(**text).logits) < CLOSE


def test_a_router_that_takes_its_experts_in_any_order_is_not_called_a_mismatch():
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "first_k_dense_replace": 0}
    model, text = saved("Glm4MoeForCausalLM", **SMALL, **experts, num_key_value_heads=1), padded_text(2, 7)
    nnconvert.export("m", "m.onnx")
    assert gap(Graph("m.onnx")(**text)["logits"], model(**text).logits) < CLOSE


def test_only_a_causal_model_has_a_cache():
    saved("BertForMaskedLM", **SMALL)
    with pytest.raises(nnconvert.UsageError, match="--kv-cache is for causal"):
        nnconvert.export("m", "m.onnx", kv_cache=True)


def test_an_encoder_and_its_decoder_become_two_files_in_a_folder_and_one_graph_in_a_file():
    model = saved("T5ForConditionalGeneration", vocab_size=99, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    result = nnconvert.export("m", "out/", to="onnx")
    assert [part.files for part in result.parts] == [
        [Path(f"out/{half}_model.onnx")] for half in ("encoder", "decoder")
    ]
    text, target = padded_text(2, 12), torch.randint(99, (2, 1))
    wanted = model(**text, decoder_input_ids=target).logits
    hidden = Graph(result.files[0])(**text)["last_hidden_state"]
    decoded = Graph(result.files[1])(
        input_ids=target, encoder_hidden_states=hidden, encoder_attention_mask=text["attention_mask"]
    )
    assert gap(decoded["logits"], wanted) < CLOSE
    nnconvert.export("m", "m.onnx")
    assert gap(Graph("m.onnx")(**text, decoder_input_ids=target)["logits"], wanted) < CLOSE


def test_a_decoder_keeps_a_window_that_is_longer_than_any_length_that_was_tried():
    half = SMALL | {"num_key_value_heads": 1, "head_dim": 4, "sliding_window": 150, "attn_logit_softcapping": None}
    half["query_pre_attn_scalar"] = 4
    model = saved("T5GemmaForConditionalGeneration", encoder=half, decoder=half, vocab_size=99)
    nnconvert.export("m", "m.onnx")
    inputs = padded_text(1, 5) | {"decoder_input_ids": torch.randint(5, 99, (1, 300))}
    assert gap(Graph("m.onnx")(**inputs)["logits"], model(**inputs).logits) < CLOSE


def test_pickled_weights_under_their_old_names_run_at_the_size_of_the_config():
    model, x = saved("ViTForImageClassification", **SMALL, image_size=32), torch.randn(2, 3, 32, 32)
    torch.save(load_file("m/model.safetensors"), "m/pytorch_model.bin")
    Path("m/model.safetensors").unlink()
    np.save("x.npy", x)
    nnconvert.run("m/pytorch_model.bin", "x.npy", out="y.npy")
    assert gap(np.load("y.npy"), model(x).logits) < CLOSE
    assert nnconvert.shapes("m").inputs == [(1, 3, 32, 32)]


def test_a_tensor_may_be_missing_only_if_nothing_computes_with_it():
    narrow = {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2, "num_conv_pos_embeddings": 4}
    model, sound = saved("Wav2Vec2ForCTC", **SMALL, **narrow), torch.randn(2, 5000)
    weights = load_file("m/model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, "m/model.safetensors")
    nnconvert.export("m", "m.onnx")
    assert gap(Graph("m.onnx")(input_values=sound)["logits"], model(sound).logits) < CLOSE
    del weights["lm_head.bias"]
    save_file(weights, "m/model.safetensors")
    with pytest.raises(nnconvert.UsageError, match=r"fill at random: lm_head\.bias"):
        nnconvert.export("m", "other.onnx")


def test_sentence_embeddings_are_those_of_sentence_transformers():
    from sentence_transformers.sentence_transformer import modules

    model = saved("BertModel", **SMALL)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    after = [modules.Pooling(8, modes), modules.Dense(48, 5), modules.LayerNorm(5), modules.Normalize()]
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for position, module in enumerate(after, 1):
        Path(f"m/{position}").mkdir()
        module.save(f"m/{position}")
        entries.append({"path": str(position), "type": f"{type(module).__module__}.{type(module).__name__}"})
    Path("m/modules.json").write_text(json.dumps(entries))
    nnconvert.export("m", "m.onnx")
    text = padded_text(3, 9) | {"token_type_ids": torch.zeros(3, 9, dtype=torch.long)}
    text["attention_mask"][1] = text["attention_mask"][1].flip(0)
    wanted = torch.nn.Sequential(*after)(text | {"token_embeddings": model(**text).last_hidden_state})
    assert gap(Graph("m.onnx")(**text)["sentence_embedding"], wanted["sentence_embedding"]) < CLOSE


def test_a_timm_folder_is_built_with_its_saved_arguments():
    model = timm.create_model("test_vit", num_classes=5, img_size=32, depth=1, global_pool="avg").eval()
    config = {"architecture": "test_vit", "num_classes": 5, "pretrained_cfg": {"fixed_input_size": True}}
    Path("m").mkdir()
    Path("m/config.json").write_text(
        json.dumps(config | {"model_args": {"img_size": 32, "depth": 1, "global_pool": "avg"}})
    )
    save_file(model.state_dict(), "m/model.safetensors")
    nnconvert.export("m", "m.onnx")
    x = torch.randn(2, 3, 32, 32)
    assert gap(Graph("m.onnx")(pixel_values=x)["logits"], model(x)) < CLOSE
