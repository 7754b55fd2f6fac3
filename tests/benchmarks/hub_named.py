"""Exports well-known models from the Hub, and compares each with its library at other sizes. It needs the network.

python -m tests.benchmarks.hub_named [--optimum PYTHON] [REPOSITORY...]
With --optimum, the exporter that is installed for that Python runs in place of ours. Each exporter is timed as a whole
command, with its imports and its own verification.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.support.hub_models import Graph, gap, greedy_through_cache

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {  # optimum infers none for a local folder
    "sentence-transformers/all-MiniLM-L6-v2": "feature-extraction",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "text-classification",
    "dslim/bert-base-NER": "token-classification",
    "distilbert/distilgpt2": "text-generation",
    CHAT: "text-generation-with-past",
    "google-t5/t5-small": "text2text-generation",
    "openai/whisper-tiny": "automatic-speech-recognition",
    "facebook/wav2vec2-base-960h": "automatic-speech-recognition",
    "google/vit-base-patch16-224": "image-classification",
    "facebook/dinov2-small": "feature-extraction",
    "facebook/detr-resnet-50": "object-detection",
    "microsoft/resnet-50": "image-classification",
    "timm/resnet18.a1_in1k": "image-classification",
}
TEXTS = ["No complaints.", "Ada Lovelace wrote the first program in London, long before there was a machine to run it."]


def inputs_for(graph, folder):
    if "input_ids" in graph.inputs:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    ((name, axes),) = graph.inputs.items()
    sizes = {"batch": 2, "samples": 20000, "height": 252, "width": 196}
    return {name: torch.randn([sizes.get(axis, axis) for axis in axes])}


def comparison(repository, folder, files):
    graph = Graph(files[0])
    inputs = inputs_for(graph, folder)
    if repository.startswith("timm/"):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        return f"{gap(graph(**inputs)['logits'], model(*inputs.values())):.0e}"
    if repository.startswith("sentence"):
        from sentence_transformers import SentenceTransformer

        return f"{gap(graph(**inputs)['sentence_embedding'], SentenceTransformer(folder).encode(TEXTS)):.0e}"
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder, dtype=torch.float32)
    if repository == CHAT:
        return same_tokens(graph, model, folder)
    found = graph(**inputs)
    if len(files) == 2:
        mask, tokens = inputs.get("attention_mask"), torch.randint(1000, (2, 4))
        found = Graph(files[1])(
            input_ids=tokens, encoder_hidden_states=found["last_hidden_state"], encoder_attention_mask=mask
        )
        inputs["decoder_input_ids"] = tokens
    wanted = model(**inputs)
    return f"{max(gap(array, wanted[name]) for name, array in found.items()):.0e}"


def same_tokens(graph, model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    text = tokenizer(["Once upon a time", TEXTS[1] + " She"], padding=True, return_tensors="pt")
    wanted = model.generate(**text, max_new_tokens=30, do_sample=False, eos_token_id=None)[:, -30:].numpy()
    found = greedy_through_cache(graph, text["input_ids"], text["attention_mask"], 30)
    return f"{(found == wanted).sum(1).tolist()} of 30 tokens"


def timed(*command):
    start, wall = os.times(), time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = sum(os.times()[2:4]) - sum(start[2:4])
    return done, f"exit {done.returncode}, {seconds:.0f} s CPU, {time.perf_counter() - wall:.0f} s wall"


def with_ours(repository, folder, out):
    flags = ["--kv-cache"] if repository == CHAT else []
    done, facts = timed(sys.executable, "-m", "nnconvert", "export", folder, "--onnx", "-o", f"{out}/", *flags)
    if done.returncode:
        return f"{facts} {done.stderr}"
    with torch.no_grad():
        compared = comparison(repository, folder, sorted(Path(out).glob("*.onnx"), reverse=True))  # the encoder first
    return f"{facts}, {megabytes(out)}, {compared}\n{done.stdout}{done.stderr}"


def with_optimum(python, repository, folder, out):
    model = repository if repository.startswith("timm/") else folder  # it takes no timm folder
    done, facts = timed(python, "-m", "optimum.exporters.onnx", "-m", model, "--task", TASKS[repository], out)
    return f"{facts}, {megabytes(out)}\n{done.stderr[-600:]}"


def megabytes(out):
    return f"{sum(file.stat().st_size for file in Path(out).glob('*.onnx*')) / 1e6:.0f} MB"


def main(*given):
    python, names = (given[1], given[2:]) if given[:1] == ("--optimum",) else (None, given)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for repository in names or TASKS:
        wanted = {"allow_patterns": ["*.json", "model.safetensors", "*.txt", "*.model"]}
        folder = snapshot_download(repository, ignore_patterns=["onnx/*", "openvino/*", "coreml/*"], **wanted)
        with tempfile.TemporaryDirectory() as out:
            line = with_optimum(python, repository, folder, out) if python else with_ours(repository, folder, out)
        print(f"{repository}: {line}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
