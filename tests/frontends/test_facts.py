"""A framework that only a frontend knows is copied and assessed with no other change."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import nnconvert
from nnconvert._model.arrays import from_array, to_array
from nnconvert._model.checkpoint import Contents
from nnconvert._model.layout import permuted
from nnconvert._model.module import Module
from nnconvert._model.rates import Rates
from nnconvert._model.selection import select
from nnconvert._weights.scaling.roles import classify, outputs_first
from nnconvert._weights.statistics import measure

KERNEL = np.arange(81, dtype=np.float32).reshape(3, 3, 3, 3)  # its shape cannot show that it is [h, w, in, out]
GAIN = np.array([1, 2, 3], np.float32)


@pytest.fixture
def model(monkeypatch):
    frontend = SimpleNamespace(
        stored_layouts=lambda _: {"a.kernel": permuted(KERNEL.shape, (3, 2, 0, 1))},
        TORCH_NAMES={"kernel": "weight"},
        LAYER_ROLES={"Scale": "norm"},
    )
    monkeypatch.setitem(sys.modules, "nnconvert._frontends.toy", frontend)
    layers = {
        "a": Module("Filter", "toy", {"kernel": from_array(KERNEL)}),
        "b": Module("Scale", "toy", {"weight": from_array(GAIN)}),
    }
    return select(Path("toy"), Contents("toy", Module("Net", "toy", children=layers), []), None, False)


def test_copy_takes_the_names_and_layouts_that_the_frontend_states(model, tmp_path):
    save_file({"a.weight": np.zeros_like(KERNEL), "b.weight": np.zeros_like(GAIN)}, tmp_path / "dst.safetensors")
    nnconvert.copy(model, tmp_path / "dst.safetensors", tmp_path / "out.safetensors")
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["a.weight"], KERNEL.transpose(3, 2, 0, 1))


def test_an_export_under_the_frameworks_own_names_is_copied_back_as_it_is(model, tmp_path):
    save_file({"a.kernel": -KERNEL, "b.weight": GAIN}, tmp_path / "src.safetensors")
    nnconvert.copy(tmp_path / "src.safetensors", model, tmp_path / "out.safetensors")
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["a.kernel"], -KERNEL)


def test_scaling_takes_the_layouts_and_roles_that_the_frontend_states(model):
    tensors = outputs_first(model)
    np.testing.assert_array_equal(to_array(tensors["a.kernel"]), KERNEL.transpose(3, 2, 0, 1))
    assert [weight.role for weight in classify(model, measure(tensors))] == ["matrix", "gain"]


def test_scaling_takes_the_rates_that_the_reader_states(model):
    model.contents.why_no_rates = "it has no solver"
    assert nnconvert.scaling(model).reason == "it has no solver"
    model.contents.read_rates = lambda _: [Rates(True, "a is slow", layers={"a": (0.1, None)})]
    result = nnconvert.scaling(model)
    assert (result.verdict, result.layers[0].scale_w) == ("yes", 0.1)
