import sys

import pytest


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("net", "script", "_net_file", "_script_file"):
        sys.modules.pop(name, None)
