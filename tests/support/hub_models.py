"""Runs an ONNX export of a transformers model beside the library itself, without any of nnconvert's own checks."""

import numpy as np
import onnxruntime
import torch


class Graph:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        self.outputs = {value.name: value.shape for value in self.session.get_outputs()}

    def __call__(self, **given):
        feed = {name: np.asarray(given[name]) for name in self.inputs}
        return dict(zip(self.outputs, self.session.run(None, feed), strict=True))


def padded_text(batch, length, vocabulary=90):
    """Each row is shorter than the one before."""
    mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(5, vocabulary, (batch, length)), "attention_mask": mask}


def gap(found, wanted):
    """As a share of the largest wanted value."""
    wanted = np.asarray(wanted.detach() if isinstance(wanted, torch.Tensor) else wanted)
    assert found.shape == wanted.shape, f"{found.shape} in place of {wanted.shape}"
    finite = np.isfinite(wanted) & (np.abs(wanted) < 1e30)  # masked scores are the lowest float
    return float(np.abs(found[finite].astype(float) - wanted[finite]).max() / (np.abs(wanted[finite]).max() or 1))


def greedy_through_cache(graph, tokens, mask, count):
    """The `count` new tokens of each row, one step at a time."""
    tokens, mask, new = np.asarray(tokens), np.asarray(mask), []
    past = {
        name: np.zeros((len(tokens), shape[1], 0, shape[3]), np.float32)
        for name, shape in graph.inputs.items()
        if name.startswith("past")
    }
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
        outputs = graph(input_ids=tokens, attention_mask=mask, position_ids=positions, **past)
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        tokens, mask = outputs["logits"][:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        new.append(tokens)
    return np.concatenate(new, 1)
