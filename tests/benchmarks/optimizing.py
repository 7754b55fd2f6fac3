"""The figures of docs/optimizing.md, on pretrained models. Downloads 500 MB; needs timm, transformers and Pillow.

python -m tests.benchmarks.optimizing precision FOLDER PHOTOS    PHOTOS is a folder of pictures
python -m tests.benchmarks.optimizing simplify FOLDER

FOLDER keeps the float32 models. Times are CPU time on one thread, so that a busy machine matters less.
"""

import re
import shutil
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import nnconvert

MINILM = "Xenova/all-MiniLM-L6-v2"
PUBLISHED = {
    "minilm": (MINILM, "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
CALIBRATION, HELD_OUT = 32, 64


def built(name):
    """A torch module, and the shape of its input."""
    import timm
    import transformers

    if name == "resnet50":
        return timm.create_model("resnet50.a1_in1k", pretrained=True), (1, 3, 224, 224)
    if name == "dinov2":
        return transformers.AutoModel.from_pretrained("facebook/dinov2-small"), (1, 3, 224, 224)
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, (1, 80, 3000)


def model_file(folder, name):
    """As it was published, or as torch's tracing exporter writes it with a dynamic batch and nothing folded."""
    path = folder / f"{name}.onnx"
    if not path.exists() and name in PUBLISHED:
        shutil.copy(hf_hub_download(*PUBLISHED[name]), path)
    elif not path.exists():
        import torch

        module, shape = built(name)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
        torch.onnx.export(module.eval(), (torch.zeros(shape),), path, opset_version=17, dynamo=False, **options)
    return path


def crops(photos, count):
    from PIL import Image

    generator = np.random.default_rng(0)
    images = [Image.open(path).convert("RGB") for path in sorted(Path(photos).iterdir())]
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * generator.uniform(0.6, 1))
        left, top = (generator.integers(size - side + 1) for size in image.size)
        pixels = np.asarray(image.crop((left, top, left + side, top + side)).resize((224, 224))) / 255
        yield {"x": ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype("f")}


def sentences(count):
    """Long ones from this project's manual."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    text = " ".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    for sentence in re.findall(r"[A-Z][a-z ,\n]{60,}\.", text)[:count]:
        ids = np.array([tokenizer.encode(sentence).ids])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def outputs_and_times(paths, samples):
    """The models take turns, so that a change in the machine's load meets them all."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in paths]
    outputs, seconds = [[] for _ in paths], [[] for _ in paths]
    for sample in samples:
        for number, session in enumerate(sessions):
            start = time.process_time()
            outputs[number].append(session.run(None, sample)[0][0])
            seconds[number].append(time.process_time() - start)
    return outputs, np.median(seconds, 1)


def precision(folder, photos):
    count = CALIBRATION + HELD_OUT
    for name, samples in (("minilm", list(sentences(count))), ("resnet50", list(crops(photos, count)))):
        paths = [model_file(folder, name)]
        for label, flags in {
            "f16": {"dtype": "f16", "keep_io_types": True},
            "int8": {"dtype": "int8"},
            "calibrated": {"dtype": "int8", "calibrate": samples[:CALIBRATION]},
        }.items():
            paths.append(folder / f"{name}-{label}.onnx")
            print(*nnconvert.export(paths[0], paths[-1], force=True, **flags).notes, sep="\n")
        outputs, seconds = outputs_and_times(paths, samples[CALIBRATION:])
        wanted = np.concatenate(outputs[0])
        for path, found, median in zip(paths, outputs, seconds, strict=True):
            error = np.linalg.norm(np.concatenate(found) - wanted) / np.linalg.norm(wanted)
            facts = f"{path.stat().st_size / 1e6:.1f} MB, {median * 1000:.1f} ms, rms error {error:.2%}"
            print(f"{path.stem}: {facts}, {likeness(found, outputs[0])}, {len(found)} samples", flush=True)


def likeness(found, wanted):
    if wanted[0].ndim == 1:
        return f"same top class {np.mean(np.argmax(found, 1) == np.argmax(wanted, 1)):.1%}"
    ours, theirs = (np.array([tokens.mean(0) for tokens in side]) for side in (found, wanted))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return f"lowest cosine of the sentence embeddings {cosines.min():.5f}"


def simplify(folder):
    import onnxslim

    for name in ("resnet50", "minilm", "dinov2", "whisper", "piper"):
        source = model_file(folder, name)
        result = nnconvert.export(source, folder / "out.onnx", simplify=True, force=True)
        theirs = len(onnxslim.slim(onnx.load(source)).graph.node)
        changes = result.changes
        print(f"{name}: {changes.nodes_before} nodes, {changes.nodes} simplified, {theirs} by onnxslim;", end=" ")
        print(f"error {changes.error}, {result.proof.wording}", result.notes, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"precision": precision, "simplify": simplify}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
