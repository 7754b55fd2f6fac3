"""A GPU that is found and then fails, played by onnxruntime's CPU provider."""

import ctypes
import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from nnconvert._runtime import session, torch_device
from tests.support.onnx_files import normal, save_onnx

CUDA = "CUDAExecutionProvider"
REASON = "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version"
SIGNATURE = (
    "/onnxruntime_src/onnxruntime/core/providers/cuda/cuda_call.cc:122 std::conditional_t<THRW, void, "
    "onnxruntime::common::Status> onnxruntime::CudaCall(ERRTYPE, const char*, const char*, SUCCTYPE, const char*, "
    "const char*, int) [with ERRTYPE = cudaError; bool THRW = true; SUCCTYPE = cudaError] "
)
FAILURE = f"{SIGNATURE * 2}{REASON} ; GPU=-1 ; hostname=box ; file=cuda_execution_provider.cc ; line=336"
COMMANDS = [("run", "model.pth", "x.npy"), ("profile", "m.onnx", "--runs", "1"), ("export", "model.pth", "--onnx")]


@pytest.fixture
def model(cli):
    layers = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).eval().requires_grad_(False)
    torch.save(layers, "model.pth")
    np.save("x.npy", normal(5, 3))
    save_onnx("(float[n, 3] x) => (float[n, 3] y) { y = Relu(x) }")
    return layers


@pytest.fixture(params=["load", "run"])
def failing_gpu(request, monkeypatch):
    real = onnxruntime.InferenceSession

    def fail(*_):
        raise RuntimeError(FAILURE)

    def start(path, options, providers, **more):
        started = real(path, options, providers[-1:], **more)
        if len(providers) > 1 and request.param == "load":
            fail()
        if len(providers) > 1:
            started.get_providers, started.run = lambda: [CUDA], fail
        return started

    monkeypatch.setattr(session, "gpu_problem", lambda: None)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", start)


@pytest.mark.parametrize("command", COMMANDS)
def test_auto_goes_on_with_the_cpu_and_says_why(cli, model, failing_gpu, command):
    report = json.loads(cli(*command, "--device", "auto", "--json").out)
    assert report.get("proof", report)["device"] == "cpu"
    assert [note for note in report["notes"] if "GPU" in note] == [f"ran on the CPU, since the GPU failed: {REASON}"]


def test_the_outputs_after_a_fallback_are_right(cli, model, failing_gpu):
    assert cli("run", "model.pth", "x.npy", "--batch-size", "2", "-o", "y.npy").code == 0
    np.testing.assert_allclose(np.load("y.npy"), model(torch.tensor(normal(5, 3))), atol=1e-6)


@pytest.mark.parametrize("command", COMMANDS)
def test_cuda_gives_its_own_reason(cli, model, failing_gpu, command):
    code, _, err = cli(*command, "--device", "cuda")
    assert (code, REASON in err) == (2, True)
    assert not any(noise in err for noise in ("ERRTYPE", "hostname", "has the shape"))


@pytest.mark.parametrize(
    ("node", "is_blamed"),
    [("y = Reshape(x, pairs)", True), ("i = Cast<to = 7>(x) y = Gather(table, i)", False)],
)
def test_only_a_failure_about_shapes_is_blamed_on_the_shape(cli, node, is_blamed):
    save_onnx(f"(float[n, k] x) => (float[?, ?] y) {{ {node} }}", pairs=[-1, 2], table=normal(4))
    np.save("x.npy", np.full((1, 3), 9, "float32"))
    code, _, err = cli("run", "m.onnx", "x.npy")
    assert (code, "onnxruntime cannot run" in err, "x.npy has the shape" in err) == (2, True, is_blamed)


def test_a_driver_that_cannot_start_is_asked_why(monkeypatch):
    def describe(status, text):
        text._obj.value = {100: b"no CUDA-capable device is detected"}[status]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: 100, cuGetErrorString=describe))
    assert "CUDA error 100: no CUDA-capable device is detected" in session.gpu_problem.__wrapped__()


def test_torch_leaves_a_gpu_that_runs_no_kernel(cli, model, monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch_device, "_run_a_kernel", fail)
    report = json.loads(cli("profile", "model.pth", "--runs", "1", "--json").out)
    assert (report["device"], "no kernel image" in " ".join(report["notes"])) == ("cpu", True)
    code, _, err = cli("profile", "model.pth", "--device", "cuda")
    assert (code, "no kernel image" in err) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_torch_is_timed_on_the_gpu_that_it_reports(cli, model, monkeypatch):
    """Exports send what asks for a GPU to the CPU. Here that would time the wrong device."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch_device, "_run_a_kernel", lambda _: None)
    code, _, err = cli("profile", "model.pth", "--device", "cuda")
    assert (code, "running the model in PyTorch failed" in err) == (2, True)
