"""Exports architectures drawn at random, and compares each file with its library on inputs of this script's own.

python -m tests.benchmarks.hub_random transformers|timm [NAME...]
SEED in the environment gives another draw.
"""

import inspect
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import onnxscript  # noqa: F401  (imported once, not by each process)
import timm
import torch
import transformers
from transformers.models.auto import modeling_auto

import nnconvert
from tests.generators.architecture_table import weightless
from tests.support.hub_models import Graph, gap, padded_text

SEED, COUNT, TOLERANCE, MOST_SECONDS = int(os.environ.get("SEED", 0)), 40, 1e-3, 120
MOST_PARAMETERS = {"transformers": 25_000_000, "timm": 10_000_000}
TASKS = "MASKED_LM CAUSAL_LM SEQUENCE_CLASSIFICATION TOKEN_CLASSIFICATION QUESTION_ANSWERING SEQ_TO_SEQ_CAUSAL_LM "
TASKS += "IMAGE_CLASSIFICATION OBJECT_DETECTION SEMANTIC_SEGMENTATION DEPTH_ESTIMATION "
TASKS += "CTC AUDIO_CLASSIFICATION SPEECH_SEQ_2_SEQ"
# Whichever of these a config has. One that then fails in the library itself is passed over.
TINY = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size pooler_hidden_size hidden_size_global",
    48: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim d_inner dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads num_key_value_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    1: "encoder_layers decoder_layers num_decoder_layers n_group topk_group first_k_dense_replace",
    4: "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank",
    8: "rotary_dim",
    300: "vocab_size",
}
TINY = {name: size for size, names in TINY.items() for name in names.split()}


def shrunk(config):
    stored, changes = config.to_dict(), {}
    for name, value in stored.items():
        if name in config.sub_configs and value:
            changes[name] = shrunk(getattr(config, name))
        elif name in TINY and type(value) is int:
            changes[name] = TINY[name]
        elif name.endswith("token_id") and type(value) is int and value >= TINY["vocab_size"]:
            changes[name] = 1 + len(changes) % 4
    if getattr(config, "pad_token_id", 0) is None:
        changes["pad_token_id"] = 0
    return type(config)(**changes)


def some_transformers():
    """Each model type has the same chance, with one of its task heads."""
    heads, chance = {}, random.Random(SEED)
    for task in TASKS.split():
        for kind, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            heads.setdefault(kind, []).append(names if isinstance(names, str) else names[0])
    return [chance.choice(heads[kind]) for kind in chance.sample(sorted(heads), len(heads))]


def tiny_transformer(name, folder):
    kind = getattr(transformers, name)
    config = shrunk(kind.config_class())
    with torch.device("meta"):
        require_small(kind(config), "transformers")
    kind(config).save_pretrained(folder)
    model = kind.from_pretrained(folder, dtype=torch.float32)
    model(**own_inputs(model))
    return model


def own_inputs(model):
    """To see that the library itself runs the tiny model."""
    config, name = model.config, model.main_input_name
    size = getattr(config, "image_size", None) or 224
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    shapes = {
        "pixel_values": (2, getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)),
        "input_values": (2, config.max_length, bins) if hasattr(config, "time_stride") else (2, 8000),
        "input_features": (2, bins, 3000) if config.model_type == "whisper" else (2, 100, bins),
    }
    inputs = {name: torch.randn(shapes[name])} if name in shapes else text_for(config, 2, 12)
    if "decoder_input_ids" in inspect.signature(model.forward).parameters and model.can_generate():
        inputs["decoder_input_ids"] = torch.randint(5, 20, (2, 4))
    return inputs


def text_for(config, batch, length):
    text = padded_text(batch, length, 20 + 280 * ("vocab_size" in config.get_text_config().to_dict()))
    if isinstance(end := getattr(config, "eos_token_id", None), int):
        text["input_ids"][text["input_ids"] == end] = end + 1 if end < 299 else 5
        text["input_ids"][torch.arange(batch), text["attention_mask"].sum(1) - 1] = end
    return text


def some_timm():
    return random.Random(SEED).sample(sorted(timm.list_models()), len(timm.list_models()))


def fresh_timm(name, folder):
    require_small(weightless(f"timm.models:{name}"), "timm")
    model = timm.create_model(name, num_classes=10)
    for parameter in model.parameters():  # a branch that starts at zero would hide its faults
        if parameter.abs().max() < 1e-3:
            parameter.normal_(std=0.05)
    for module in model.modules():  # norms with the statistics of real activations keep a deep net from dying out
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = None
        else:
            module.training = False
    model(torch.randn(2, *model.pretrained_cfg["input_size"]))
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def require_small(model, library):
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS[library]:
        raise OverflowError("too large")


def largest_gap(model, graph):
    """At sizes that the export was not verified at."""
    sizes = {"batch": 2, "sequence_length": 38, "decoder_sequence_length": 5, "samples": 12000, "frames": 88}
    own_size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    sizes |= {"height": own_size[1] + 32, "width": own_size[2] - 32}
    inputs = {}
    for name, axes in graph.inputs.items():
        shape = [sizes.get(axis, axis) for axis in axes]
        if name == "input_ids":
            inputs |= text_for(model.config, *shape)
        elif name != "attention_mask":
            inputs[name] = torch.randint(5, 20, shape) if name == "decoder_input_ids" else torch.randn(shape)
    inputs = {
        name: torch.zeros(x.shape).long() if "type" in name else x for name, x in inputs.items() if name in graph.inputs
    }
    found = graph(**inputs)
    if not isinstance(model, transformers.PreTrainedModel):
        return gap(next(iter(found.values())), model(*inputs.values()))
    wanted = model(**inputs)
    return max(gap(array, wanted[name]) for name, array in found.items() if name in wanted)


def outcome(model, folder):
    try:
        result = nnconvert.export(folder, Path(folder, "model.onnx"))
    except nnconvert.NnconvertError as error:
        return "refused", " ".join(str(error).split())[:300]
    try:
        error = largest_gap(model, Graph(result.files[0]))
    except Exception as failure:
        return "WRONG", repr(failure)[:300]
    facts = f"{error:.0e} {result.proof.level} {result.inputs[0].shape} {result.notes or ''}"
    return "right" if error < TOLERANCE else "WRONG", facts


def attempt(build, name, folder, report):
    """In a process of its own, which may crash or run out of time. What it reported last then holds."""
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    torch.manual_seed(SEED)
    report(("passed over", "the library did not finish"))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            model = build(name, folder)
        except Exception as error:
            return report(("passed over", repr(error)[:80]))
        report(("stopped", f"by a crash, or after {MOST_SECONDS} s"))
        start = time.process_time()
        verdict, facts = outcome(model, folder)
    return report((verdict, f"{time.process_time() - start:.0f} s  {facts}"))


def main(library, *names):
    drawn, build = (some_timm, fresh_timm) if library == "timm" else (some_transformers, tiny_transformer)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts, processes = Counter(), multiprocessing.get_context("fork")
    for name in names or drawn():
        reports = processes.SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            process = processes.Process(target=attempt, args=(build, name, folder, reports.put))
            process.start()
            process.join()
        while not reports.empty():
            verdict, facts = reports.get()
        print(f"{verdict:12} {name} {facts}", flush=True)
        counts[verdict] += 1
        if counts.total() - counts["passed over"] == COUNT:
            break
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
