import os
from functools import cache
from typing import NamedTuple

import pytest

from nnconvert._cli.app import run

os.environ.setdefault("OMP_NUM_THREADS", "1")  # each core has a worker, and the models are tiny


@pytest.fixture(scope="session", autouse=True)
def operators_listed_once():
    """torch parses the source of all its ONNX operators anew for each export, which is half a small export's time."""
    from torch.onnx._internal.exporter._registration import onnxscript_apis

    onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return call


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from nnconvert._runtime.session import gpu_problem

        if problem := gpu_problem():
            pytest.skip(f"needs a GPU, and {problem}")
