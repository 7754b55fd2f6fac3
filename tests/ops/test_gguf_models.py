"""A GGUF model against the transformers model that it was converted from."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nnconvert
from nnconvert import UnsupportedError

pytestmark = pytest.mark.usefixtures("cli")  # for its scratch folder

Q8_0 = gguf.GGMLQuantizationType.Q8_0
# Four heads of eight rows, and two for keys and values.
BLOCK = {
    "self_attn.q_proj.weight": (32, 32),
    "self_attn.q_proj.bias": (32,),
    "self_attn.k_proj.weight": (16, 32),
    "self_attn.v_proj.weight": (16, 32),
    "self_attn.o_proj.weight": (32, 32),
    "mlp.gate_proj.weight": (64, 32),
    "mlp.up_proj.weight": (64, 32),
    "mlp.down_proj.weight": (32, 64),
    "input_layernorm.weight": (32,),
    "post_attention_layernorm.weight": (32,),
}
GEMMA2_NORMS = {"pre_feedforward_layernorm.weight": (32,), "post_feedforward_layernorm.weight": (32,)}


def make_model(architecture):
    """Its values are whole numbers with a 127 in each block, which Q8_0 holds exactly."""
    block = BLOCK | (GEMMA2_NORMS if architecture == "gemma2" else {})
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    shapes |= {"model.embed_tokens.weight": (40, 32), "model.norm.weight": (32,), "lm_head.weight": (40, 32)}
    rng = np.random.default_rng(0)
    model = {name: rng.integers(-127, 128, shape).astype("float32") for name, shape in shapes.items()}
    for values in model.values():
        values[..., ::32] = 127
    save_file(model, "original.safetensors")
    save_file({name: np.zeros_like(values) for name, values in model.items()}, "fresh.safetensors")
    return model


def convert(model, architecture, kind=None, stated_as=None, heads=4):
    """Writes m.gguf with the changes that llama.cpp's converter makes, and returns its tensors."""
    writer = gguf.GGUFWriter("m.gguf", stated_as or architecture)
    writer.add_head_count(heads)
    writer.add_head_count_kv(2)
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2), {}
    for name, values in model.items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values[[head + row for head in range(0, len(values), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        if architecture.startswith("gemma") and "norm" in name:
            values = values + 1
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or "output.weight"
        stored[new_name] = values
        if kind and values.ndim == 2:
            writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(new_name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return stored


@pytest.mark.parametrize("kind", [None, Q8_0])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma", "gemma2"])
def test_copy_and_diff_undo_what_the_converter_did(architecture, kind):
    model = make_model(architecture)
    convert(model, architecture, kind)
    nnconvert.copy("m.gguf", "fresh.safetensors", "out.safetensors", by="name")
    np.testing.assert_equal(load_file("out.safetensors"), model)
    for pair in (("original.safetensors", "m.gguf"), ("m.gguf", "original.safetensors")):
        assert {tensor.status for tensor in nnconvert.diff(*pair).tensors} == ({"same", "cast"} if kind else {"same"})


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_under_ggufs_names_the_values_are_ggufs(architecture):
    stored = convert(make_model(architecture), architecture)
    nnconvert.export("m.gguf", "exported.safetensors")
    nnconvert.copy("m.gguf", "exported.safetensors", "kept.safetensors")
    nnconvert.copy("original.safetensors", "m.gguf", "converted.safetensors")
    for name in ("exported", "kept", "converted"):
        np.testing.assert_equal(load_file(f"{name}.safetensors"), stored)


def test_metas_layout_keeps_the_interleaved_rows():
    stored = convert(make_model("llama"), "llama")
    save_file({"layers.0.attention.wq.weight": np.zeros((32, 32), "float32")}, "meta.safetensors")
    nnconvert.copy("m.gguf", "meta.safetensors", "out.safetensors", map={"blk.0.attn_q": "layers.0.attention.wq"})
    np.testing.assert_equal(list(load_file("out.safetensors").values()), [stored["blk.0.attn_q.weight"]])


@pytest.mark.parametrize(("options", "cause"), [({"stated_as": "olmo"}, "'olmo'"), ({"heads": 3}, "3 heads")])
def test_changes_that_are_not_known_refuse_a_copy_and_are_said_in_a_diff(options, cause):
    convert(make_model("llama"), "llama", **options)
    with pytest.raises(UnsupportedError, match=cause):
        nnconvert.copy("m.gguf", "fresh.safetensors", "out.safetensors")
    assert cause in nnconvert.diff("original.safetensors", "m.gguf").notes[0]


def test_diff_shows_what_quantization_cost(cli):
    model, kind = make_model("llama"), gguf.GGMLQuantizationType.Q4_0
    convert(model, "llama", kind)
    for tensor in nnconvert.diff("original.safetensors", "m.gguf").tensors:
        values = model[tensor.name]
        rounded = gguf.dequantize(gguf.quantize(values, kind), kind) if values.ndim == 2 else values
        assert tensor.relative == pytest.approx(np.linalg.norm(rounded - values) / np.linalg.norm(values), rel=1e-4)
    assert "float32 -> q4_0" in cli("diff", "original.safetensors", "m.gguf").out
