import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from nnconvert._errors import UnsupportedError
from nnconvert._formats.open import open_checkpoint
from nnconvert._runtime.call import flatten
from nnconvert._runtime.rebuild import rebuild
from nnconvert._runtime.tensors import TensorLoader, to_torch
from tests.support.cases import cases


class Linear(nn.Linear):
    pass


def doubled(module, inputs, output):
    return 2 * output


@pytest.fixture
def reopened(tmp_path):
    def call(value):
        torch.save(value, tmp_path / "m.pth")
        return open_checkpoint(tmp_path / "m.pth")

    return call


@pytest.mark.parametrize("case", cases("pytorch/torch-*-seq-*"))
@pytest.mark.filterwarnings("ignore")
def test_an_old_file_computes_what_its_own_release_did(case):
    model = rebuild(open_checkpoint(case.file).module).float()
    found = flatten(model(*map(torch.tensor, case.arrays("input"))))
    for have, want in zip(found, case.arrays("output"), strict=True):
        np.testing.assert_allclose(have.detach(), want, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_stock_hooks_recompute_a_stale_weight(reopened):
    layers = [nn.utils.weight_norm(nn.Linear(3, 3)), nn.utils.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 3)]
    prune.l1_unstructured(layers[2], "weight", 4)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3)
    for parameter in model.parameters():
        parameter.data += torch.randn(parameter.shape)
    assert torch.equal(rebuild(reopened(model).module)(x), model(x))


def test_a_shared_layer_has_one_module_a_place_and_one_weight(reopened):
    layer = nn.Linear(2, 2)
    first, second = rebuild(reopened(nn.Sequential(layer, layer)).module)
    assert first is not second
    assert first.weight is second.weight


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda layer: setattr(layer, "__class__", Linear), "no pickled class of torch.nn"),
        (lambda layer: layer.register_forward_hook(doubled), "forward hook"),
        (lambda layer: layer.register_forward_pre_hook(doubled), "pre-hook"),
        (lambda layer: setattr(layer, "forward", torch.abs), "forward is replaced"),
    ],
)
def test_other_code_is_refused_by_place(reopened, change, problem):
    model = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))
    change(model[1])
    with pytest.raises(UnsupportedError, match=f"^1 cannot be rebuilt.*{problem}"):
        rebuild(reopened(model).module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.bool, torch.uint16])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_a_tensor_keeps_its_dtype_and_values(reopened, dtype, shape):
    saved = (torch.rand(shape) * 9).to(dtype).t()
    loaded = to_torch(reopened({"x": saved}).tensors["x"])
    assert (loaded.dtype, loaded.shape, loaded.tolist()) == (dtype, saved.shape, saved.tolist())


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_tied_tensors(reopened):
    values = torch.randn(2, 3)
    saved = {
        "whole": torch.quantize_per_tensor(values, 0.1, 3, torch.quint8),
        "rows": torch.quantize_per_channel(values, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8),
        "a": values,
        "b": values,
    }
    load = TensorLoader()
    loaded = {name: load(tensor) for name, tensor in reopened(saved).tensors.items()}
    assert all(torch.equal(loaded[name], saved[name]) for name in saved)
    assert loaded["a"] is loaded["b"]
