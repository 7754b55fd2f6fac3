import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nnconvert
from nnconvert._runtime.session import gpu_problem
from tests.support.cases import Case


def saved(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers).eval().requires_grad_(False)
    torch.save(model, "model.pth")
    return model


def assert_close(found, expected):
    assert found.shape == tuple(expected.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def convnet(cli):
    return saved(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3 * 4 * 4, 5))


def test_samples_and_batches_are_stacked_and_split_in_order(cli, convnet):
    x = torch.randn(7, 2, 6, 6)
    np.save("z.npy", x[0].double())
    np.savez_compressed("batch.npz", images=x[1:5])
    np.savetxt("rows.csv", x[5:].flatten(1), delimiter=";", header="pixels", comments="")
    inputs = ["z.npy", "batch.npz", "rows.csv", "--batch-size", "3"]

    report = json.loads(cli("run", "model.pth", *inputs, "-o", "out.npz", "--device", "CPU", "--json").out)
    assert (report["device"], report["samples"], report["batches"]) == ("cpu", 7, 3)
    assert report["outputs"][0]["largest_at"] == convnet(x).argmax(1).tolist()
    assert report["outputs"][0]["mean"] == pytest.approx(convnet(x).mean().item(), abs=1e-5)
    assert_close(np.load("out.npz")["output0"], convnet(x))

    assert cli("run", "model.pth", *inputs, "-o", "each/").code == 0
    assert_close(np.stack([np.load(path) for path in sorted(Path("each").iterdir())]), convnet(x))
    assert cli("run", "model.pth", "z.npy", "-o", "each/", "--force").code == 0
    assert [path.name for path in Path("each").iterdir()] == ["000000-z.npy"]


@pytest.mark.parametrize("batch_first", [False, True])
def test_sequences_with_several_outputs(cli, batch_first):
    model = saved(nn.LSTM(3, 4, num_layers=2, batch_first=batch_first))
    axis = 0 if batch_first else 1
    x = torch.randn(5, 5, 3)
    for n in range(5):
        np.save(f"{n}.npy", x.select(axis, n))
    assert cli("run", "model.pth", *(f"{n}.npy" for n in range(5)), "--batch-size", "2", "-o", "out.npz").code == 0
    y, (h, c) = model(x)
    for found, expected in zip(np.load("out.npz").values(), (y, h, c), strict=True):
        assert_close(found, expected)


def test_sequences_of_different_lengths_need_a_folder(cli):
    model = saved(nn.Embedding(10, 3), nn.Linear(3, 2))
    Path("ids.txt").write_text("1 2 3\n4 5\n")
    assert "-o FOLDER/" in cli("run", "model.pth", "ids.txt", "-o", "out.npz").err
    assert cli("run", "model.pth", "ids.txt", "-o", "out").code == 0
    assert_close(np.load("out/000001-ids.npy"), model(torch.tensor([4, 5])))
    for row, words in (("1 -1", "index -1"), ("1 2.5", "whole numbers")):
        Path("ids.txt").write_text(f"1 2\n{row}\n")
        err = cli("run", "model.pth", "ids.txt").err
        assert words in err and "line 2" in err


def test_a_graph_with_a_fixed_batch_takes_any_number_of_samples(cli, convnet):
    torch.onnx.export(convnet, (torch.zeros(4, 2, 6, 6),), "fixed.onnx", dynamo=False)
    x = torch.randn(6, 2, 6, 6)
    (found,) = nnconvert.run("fixed.onnx", x.numpy(), keep=True).arrays()
    assert_close(found, convnet(x))


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize(
    "name", ["torch7/lenet-tanh-logsoftmax", "torch7/tables-three-inputs-two-outputs", "bigdl/lenet5-sequential"]
)
def test_other_frameworks_give_their_recorded_outputs(name, batch_size):
    case = Case(name)
    result = nnconvert.run(case.file, case.folder / case.facts["io"], batch_size=batch_size, keep=True)
    for found, expected in zip(result.arrays(), case.arrays("output"), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("shape", [(3, 6, 6), (2, 7, 7), (6,)])
def test_a_sample_of_the_wrong_shape_is_named(cli, convnet, shape):
    np.save("good.npy", np.zeros((2, 6, 6)))
    np.save("bad.npy", np.zeros(shape))
    code, _, err = cli("run", "model.pth", "good.npy", "bad.npy", "-o", "out/")
    assert code == 2
    assert f"bad.npy has the shape {list(shape)}" in err and "[2, 6, 6]" in err
    assert not Path("out").exists()


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("name", ["bigdl/lenet5-sequential", "torch7/parallel-per-channel-bilinear"])
def test_samples_of_another_rank_than_the_layers_suggest(name, batch_size):
    case = Case(name)
    result = nnconvert.run(case.file, *case.arrays("input")[0], batch_size=batch_size, keep=True)
    assert_close(result.arrays()[0], case.arrays("output")[0])
    assert result.notes == []


@pytest.mark.parametrize("batch_size", ["1", "2"])
def test_a_model_that_mixes_samples_says_so_unless_they_run_together(cli, batch_size):
    saved(nn.Linear(3, 2), nn.Softmax(dim=0))
    np.save("x.npy", torch.randn(4, 3))
    assert "--batch-size 4" in cli("run", "model.pth", "x.npy", "--batch-size", batch_size).err
    assert cli("run", "model.pth", "x.npy").err == ""


class Scaled(nn.Module):
    def forward(self, x, shift, scale):
        return (x + shift) * scale


def test_inputs_that_a_batch_shares_and_a_batch_axis_of_another_name(cli):
    arrays = {"x": torch.randn(2, 5, 3), "shift": torch.randn(3), "scale": torch.tensor(2.0)}
    axes = {"x": {0: "time", 1: "batch_size"}}
    torch.onnx.export(Scaled(), (*arrays.values(),), "m.onnx", input_names=[*arrays], dynamic_axes=axes, dynamo=False)
    np.savez("batch.npz", **arrays)
    np.savez("sample.npz", scale=3.0, x=arrays["x"][:, 0], shift=arrays["shift"])
    result = nnconvert.run("m.onnx", "batch.npz", "sample.npz", batch_size=2, keep=True)
    last = (arrays["x"][:, :1] + arrays["shift"]) * 3
    assert_close(result.arrays()[0], torch.cat([Scaled()(**arrays), last], 1))

    np.savez("slip.npz", x=arrays["x"], scale=3.0, offset=arrays["shift"])
    assert "one .npz of x, shift, scale" in cli("run", "m.onnx", "slip.npz").err


def test_what_may_spoil_the_outputs_is_noted(cli):
    saved(nn.Linear(3, 2), nn.LeakyReLU(0.5))
    layers = [{"class": "Linear", "args": [3, 2]}, {"class": "LeakyReLU"}]
    Path("net.json").write_text(json.dumps({"class": "Sequential", "args": layers}))
    np.save("x.npy", np.ones((2, 3), "uint8"))
    notes = json.loads(cli("run", "model.pth", "x.npy", "x.npy", "--model", "net.json", "--json").out)["notes"]
    assert len(notes) == 2
    assert "negative_slope=0.5" in notes[0] and "uint8" in notes[1]
    assert "Name the model first" in cli("run", "x.npy", "model.pth").err


def test_python_takes_tensors_and_named_arrays(convnet):
    x = torch.randn(3, 2, 6, 6)
    assert_close(nnconvert.run("model.pth", x[:2], {"input0": x[2].numpy()}, keep=True).arrays()[0], convnet(x))
    with pytest.raises(nnconvert.UsageError, match="its own argument"):
        nnconvert.run("model.pth", ["a.npy", "b.npy"])


def test_memory_follows_the_batch(cli):
    saved(nn.Linear(256, 256))
    np.save("x.npy", np.zeros((20_000, 256), "float32"))
    assert cli("run", "model.pth", "x.npy", "--batch-size", "20000").code == 0  # so that imports are not counted
    tracemalloc.start()
    assert cli("run", "model.pth", "x.npy", "-o", "out.npz", "--batch-size", "100").code == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("x.npy").stat().st_size / 5


@pytest.mark.skipif(not gpu_problem(), reason="this machine has a GPU")
def test_without_a_gpu_cuda_fails_and_auto_is_silent(cli, convnet):
    np.save("x.npy", np.zeros((2, 6, 6)))
    code, out, err = cli("run", "model.pth", "x.npy", "--device", "cuda")
    assert (code, out) == (2, "")
    assert "needs a working GPU" in err
    code, out, err = cli("run", "model.pth", "x.npy", "--json")
    assert (code, json.loads(out)["provider"], err) == (0, "CPUExecutionProvider", "")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_on_a_gpu(convnet, device):
    x = torch.randn(9, 2, 6, 6)
    result = nnconvert.run("model.pth", x.numpy(), device=device, batch_size=4, keep=True)
    assert result.provider == "CUDAExecutionProvider"
    assert_close(result.arrays()[0], convnet(x))


def test_an_output_name_that_the_system_rejects(cli, convnet):
    np.save("x.npy", np.zeros((2, 6, 6)))
    assert [cli("run", "model.pth", "x.npy", "-o", "n" * 300 + end).code for end in (".csv", ".npz", "/")] == [2, 2, 2]
