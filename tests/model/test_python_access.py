"""Checkpoints and tensors as a notebook uses them, and exports from objects in memory."""

import random
from pathlib import Path

import gguf
import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import nnconvert
from nnconvert._model.source import Source

pytestmark = pytest.mark.usefixtures("cli")


def opened(value):
    torch.save(value, "m.pth")
    return nnconvert.open("m.pth")


def test_a_checkpoint_reads_like_a_dict():
    state = nn.Linear(3, 2).state_dict()
    checkpoint = opened({"model": state, "epoch": 3})
    assert (list(checkpoint), len(checkpoint), checkpoint.metadata) == (["weight", "bias"], 2, {"epoch": 3})
    assert "bias" in checkpoint and "epoch" not in checkpoint and dict(checkpoint) == dict(checkpoint.items())
    torch.testing.assert_close({name: checkpoint[name].torch() for name in checkpoint}, dict(state))
    with pytest.raises(KeyError, match="Did you mean weight"):
        checkpoint["wieght"]
    assert opened({"epoch": 1})  # it is there, even without tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_values_in_numpy_and_torch(dtype):
    want = (torch.arange(12.0).reshape(3, 4) % 5).to(dtype).t()
    tensor = opened({"w": want})["w"]
    assert torch.equal(tensor.torch(), want) and tensor.torch().dtype == dtype
    assert tensor.numpy().dtype.name == str(dtype).removeprefix("torch.") and tensor.numpy().flags.writeable
    np.testing.assert_array_equal(np.asarray(tensor, "float64"), want.double())


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_rows_are_those_that_numpy_takes():
    chance, values = random.Random(0), torch.randn(7, 5, 3, generator=torch.Generator().manual_seed(0))
    scales = [
        torch.quantize_per_channel(values, torch.arange(1, n + 1) / 50, torch.arange(n), axis, torch.qint8)
        for axis, n in enumerate((7, 5))
    ]
    saved = [values, values.transpose(0, 2), values[2:, 1], values[:, 0, 0], values.to_sparse(), *scales]
    checkpoint = opened({f"w{n}": tensor for n, tensor in enumerate(saved)})
    for tensor, stored in zip(checkpoint.values(), saved, strict=True):
        want = (stored.dequantize() if stored.is_quantized else stored.to_dense()).numpy()
        ends = [None, *range(-9, 9)]
        slices = [slice(chance.choice(ends), chance.choice(ends), chance.choice([None, 2, 3])) for _ in range(20)]
        for index in [0, -1, np.int64(1), *slices]:
            np.testing.assert_allclose(tensor[index].numpy(), want[index], atol=1e-6, strict=True)
        np.testing.assert_allclose(tensor[1:][1].torch().dequantize(), want[2], atol=1e-6)
    for index, error in ((7, IndexError), ((0, 1), TypeError), (slice(None, None, -1), ValueError)):
        with pytest.raises(error):
            checkpoint["w0"][index]


def test_rows_of_gguf_blocks():
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(4, 64)).astype("float32"), kind)
    writer = gguf.GGUFWriter("m.gguf", "test")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    tensor, want = nnconvert.open("m.gguf")["w"], gguf.dequantize(blocks, kind)
    np.testing.assert_array_equal(tensor[1:3], want[1:3])
    np.testing.assert_array_equal(tensor[-1].torch(), want[-1])
    with pytest.raises(nnconvert.UnsupportedError, match="blocks"):
        tensor[::2]


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_slice_reads_only_its_rows(save, monkeypatch):
    save({"w": torch.ones(1000, 100)}, "m")
    tensor, lengths, chunks = nnconvert.open("m")["w"], [], Source.chunks
    monkeypatch.setattr(Source, "chunks", lambda self, start, n: lengths.append(n) or chunks(self, start, n))
    assert tensor[500:503].numpy().shape == (3, 100)
    assert sum(lengths) == 3 * 100 * 4


def test_a_dict_is_exported_with_a_torch_dtype():
    weight = torch.randn(3, 4, requires_grad=True)
    arrays = {"array": np.arange(6, dtype=">f4").reshape(2, 3).T, "steps": torch.tensor(3)}
    result = nnconvert.export({"w": weight.t(), "more": arrays, "epoch": 3}, "m.safetensors", dtype=torch.bfloat16)
    want = {"w": weight.detach().t().bfloat16(), "more.array": torch.arange(6).reshape(2, 3).t().bfloat16()}
    torch.testing.assert_close(load_file("m.safetensors"), want | {"more.steps": torch.tensor(3)}, rtol=0, atol=0)
    assert "epoch" in result.notes[0]


def test_a_module_keeps_its_ties_and_versions():
    model = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1d(2), nn.Linear(2, 5))
    model[2].weight = model[0].weight
    nnconvert.export(model, "m.pth")
    state = torch.load("m.pth")
    torch.testing.assert_close(state, model.state_dict())
    assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr() and state._metadata["1"] == {"version": 2}
    assert nnconvert.export(model, "out/", to="safetensors", tied="first").files == [Path("out/model.safetensors")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, features):
        return self.layers(features).tanh()


def test_a_module_is_exported_to_onnx_and_left_as_it_was():
    model, x = Net().double(), torch.randn(5, 3)
    result = nnconvert.export(model, "m.onnx")
    assert model.training and model.layers[0].weight.dtype == torch.float64
    assert result.proof.wording == "matches PyTorch"
    (got,) = onnxruntime.InferenceSession("m.onnx").run(None, {"features": x.numpy()})
    np.testing.assert_allclose(got, model.eval()(x.double()).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "source, options, words",
    [
        ({"w": torch.ones(1)}, {"to": "pth"}, "`out`"),
        ({"w": torch.ones(1)}, {"out": "m.onnx"}, "nn.Module"),
        ([torch.ones(1)], {"out": "m.pth"}, "not a list"),
        ({"epoch": 1}, {"out": "m.pth"}, "no tensors"),
        (nn.LazyLinear(2), {"out": "m.pth"}, "Lazy"),
        (nn.Linear(1, 1), {"out": "m.onnx", "model": "net:Net"}, "already"),
        (nn.Linear(1, 1), {"out": "m.pth", "dtype": torch.int32}, "--dtype takes"),
    ],
)
def test_what_cannot_be_exported_from_memory(source, options, words):
    with pytest.raises(nnconvert.NnconvertError, match=words):
        nnconvert.export(source, **options)
