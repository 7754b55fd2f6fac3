import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.mark.parametrize(
    ("system", "machine", "build"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
    ],
)
def test_each_platform_gets_one_build_of_onnxruntime(system, machine, build):
    builds = [Requirement(line) for line in PROJECT["dependencies"] if line.startswith("onnxruntime")]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert [found.name for found in builds if found.marker.evaluate(platform)] == [build]
