import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from nnconvert._errors import UnreadableError, UnsupportedError, UsageError
from nnconvert._model.arrays import from_array
from nnconvert._model.checkpoint import Contents
from nnconvert._model.module import Module
from nnconvert._model.record import GlobalName, Record
from nnconvert._model.selection import narrow, select

NAMES = ["fc.weight", "fc.bias"]


def tensor():
    return from_array(np.zeros(2, "float32"))


def weights(names=NAMES):
    return {name: tensor() for name in names}


def optimizer():
    return {"state": {n: weights(["exp_avg", "exp_avg_sq"]) for n in range(2)}, "param_groups": [{"lr": 0.1}]}


def net():
    return Module("Net", children={"fc": Module("Linear", parameters=weights(["weight", "bias"]))})


def choose(root, key=None, all_tensors=False):
    return select(Path("file"), Contents("test", root, []), key, all_tensors)


@pytest.mark.parametrize(
    ("root", "key", "left"),
    [
        (weights(), None, []),
        (net(), None, []),
        ({"opt": optimizer(), "model": weights(), "best": tensor()}, "model", ["opt", "best"]),
        ({"model_ema": weights(), "model": weights()}, "model", ["model_ema"]),
        ({"ema": {"state_dict": weights()}, "generator": weights()}, "generator", ["ema"]),
        ({"model": None, "ema": net()}, "ema", []),
        ({"model": net(), "state_dict": weights()}, "state_dict", ["model"]),
        ({"critic_state_dict": weights(), "modelStateDict": weights()}, "modelStateDict", ["critic_state_dict"]),
        ({"run": {"student": weights(), "rng": [tensor()]}}, "run.student", ["run.rng"]),
        ({"G": net(), "style": Record(GlobalName("nn", "StyleCriterion"), state={"net": net()})}, "G", ["style"]),
        (Record(GlobalName("my", "Run"), (weights(),), {"epoch": 1}), "0", []),
        ([optimizer(), weights(), 12], "1", ["0"]),
        ({**weights(), "optimizer": optimizer(), "ema": weights()}, None, ["optimizer", "ema"]),
        ({"model": {"fc": weights(["weight", "bias"])}, "flat": tensor()}, "model", ["flat"]),
        ({"teacher": {"state_dict": weights()}, "model": weights()}, "model", ["teacher"]),
        ({"best": {"model": weights()}, "model": weights()}, "model", ["best"]),
        ({"config": {"params": weights(["mean"])}, "generator": weights()}, "generator", ["config"]),
        ({"state": weights(["step"]), "weights": [tensor()], "actor": weights()}, "actor", ["state", "weights"]),
        ({"policy.optimizer": optimizer(), "policy": weights()}, "policy", ["policy.optimizer"]),
        ({"state": {"generator": weights(), "step": tensor()}}, "state.generator", ["state.step"]),
        ({"val.loss": tensor(), "scaler_net": weights()}, "scaler_net", ["val.loss"]),
    ],
)
def test_the_trained_model_is_taken(root, key, left):
    checkpoint = choose(root)
    assert (checkpoint.key, list(checkpoint.tensors), list(checkpoint.others)) == (key, NAMES, left)


def test_tables_beside_a_net_are_training_state_in_a_format_without_state_dicts():
    contents = Contents("test", {"classifier": net(), "model": weights(["dfdx"])}, [], has_state_dicts=False)
    assert select(Path("file"), contents, None, False).key == "classifier"


@pytest.mark.parametrize(
    ("root", "names"),
    [
        (weights(["scaler.mean", "loss.weight", "ema.decay", "optimizer"]), None),
        ({"fc.bias": tensor(), "fc._packed": (tensor(), tensor())}, ["fc.bias", "fc._packed.0", "fc._packed.1"]),
        ({"a": weights(["w"]), "b": weights(["w"])}, ["a.w", "b.w"]),
        ({"model": {"up": weights(["0.w"]), "down": weights(["0.w"])}}, ["up.0.w", "down.0.w"]),
        ({"model": {"up": weights(["0.w"]), "pos": tensor()}}, ["up.0.w", "pos"]),
        ({**weights(), "state": weights(["step"])}, [*NAMES, "state.step"]),
        ({"bias": tensor(), "_extra_state": {"state": weights(["s"])}}, ["bias", "_extra_state.state.s"]),
        ({"conv1": weights(["w"]), "loss3/classifier": weights(["w"])}, ["conv1.w", "loss3/classifier.w"]),
        ({-1: tensor(), (1, 2): tensor()}, ["-1", "(1, 2)"]),
        ([tensor(), tensor()], ["0", "1"]),
        (tensor(), ["tensor"]),
        ({"epoch": 3}, []),
        (optimizer(), []),
    ],
)
def test_names(root, names):
    assert list(choose(root).tensors) == (list(root) if names is None else names)


def test_a_tie_lists_the_candidates_and_a_key_settles_it():
    root = {"G": weights(), "D": weights(["out.weight"]), "optimizer": optimizer()}
    with pytest.raises(UsageError, match=r"G \(2 tensors\), D \(1 tensor\)"):
        choose(root)
    assert list(choose(root, "D").tensors) == ["out.weight"]
    assert len(choose(root, all_tensors=True).tensors) == 2 + 1 + 4
    with pytest.raises(UsageError, match="Did you mean optimizer"):
        choose(root, "optimiser")


def test_two_tensors_never_share_a_name():
    with pytest.raises(UnsupportedError, match="both be named"):
        choose({1: tensor(), "1": tensor()})


def test_a_cycle_is_cut_and_a_shared_value_keeps_each_name():
    shared = weights(["w"])
    root = {"a": shared, "b": shared}
    root["self"] = root
    assert list(choose(root).tensors) == ["a.w", "b.w"]


def test_references_that_multiply_are_refused():
    root = [0] * 1000
    for _ in range(60):
        root = [root, root]
    with pytest.raises(UnreadableError, match="shared references"):
        choose(root)


@pytest.mark.parametrize("root", [net(), weights()])
def test_narrowing(root):
    checkpoint = choose(root)
    assert list(narrow(checkpoint, "fc", None).tensors) == ["weight", "bias"]
    assert list(narrow(checkpoint, None, "*.bias").tensors) == ["fc.bias"]
    with pytest.raises(UsageError, match="Did you mean fc"):
        narrow(checkpoint, "fc1", None)
    with pytest.raises(UsageError, match="no tensor matches"):
        narrow(checkpoint, None, "bias")


def test_every_tensor_is_either_taken_or_reported_as_left():
    rng = random.Random(0)
    keys = ["model", "state_dict", "state", "ema", "optimizer", "params", "G", "fc.weight", "weight", "_extra_state"]

    def tree(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([tensor, tensor, weights, net])()
        return {key: tree(depth - 1) for key in rng.sample(keys, rng.randint(1, 3))}

    checked = 0
    for _ in range(500):
        root = tree(3)
        with suppress(UsageError):  # a tie
            checkpoint = choose(root)
            everything = choose(root, all_tensors=True).tensors
            assert len(checkpoint.tensors) + sum(checkpoint.others.values()) == len(everything)
            checked += 1
    assert checked > 250
