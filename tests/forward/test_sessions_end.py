"""Windows cannot rename a file that onnxruntime has mapped, so no session may be left when an export is published."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn

from nnconvert._formats.write.output import Stage
from nnconvert._forward import ort_sessions
from nnconvert._runtime.session import Session

NET = "from torch import nn\nclass Net(nn.Sequential):\n    def __init__(self): super().__init__(nn.Linear(4, 2))"


@pytest.mark.parametrize("flags", ["", "--dtype f16", "--simplify --dynamic none", "--model one_layer.py:Net"])
def test_no_session_is_left_when_the_files_are_renamed(cli, tmp_path, monkeypatch, flags):
    torch.save(nn.Sequential(nn.Linear(4, 2)), "model.pth")
    (tmp_path / "one_layer.py").write_text(NET)
    sessions, left = [], []
    start, commit = Session.__init__, Stage.commit

    def recorded_start(session, *arguments, **keywords):
        sessions.append(weakref.ref(session))
        start(session, *arguments, **keywords)

    def counting_commit(stage):
        left.append(sum(session() is not None for session in sessions))
        commit(stage)

    monkeypatch.setattr(Session, "__init__", recorded_start)
    monkeypatch.setattr(Stage, "commit", counting_commit)
    gc.disable()  # the program seldom collects, so a cycle would keep a session
    try:
        assert cli("export", "model.pth", "--onnx", *flags.split()).code == 0
    finally:
        gc.enable()
    assert sessions
    assert left == [0]


def test_a_large_model_is_open_in_one_session_at_a_time(cli, monkeypatch):
    torch.save(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)), "model.pth")
    monkeypatch.setattr(ort_sessions, "_LARGE_BYTES", 1)
    sessions, open_at_start, start = [], [], Session.__init__

    def recorded_start(session, *arguments, **keywords):
        open_at_start.append(sum(other() is not None for other in sessions))
        sessions.append(weakref.ref(session))
        start(session, *arguments, **keywords)

    monkeypatch.setattr(Session, "__init__", recorded_start)
    proof = json.loads(cli("export", "model.pth", "--onnx", "--json").out)["proof"]
    assert (proof["level"], proof["layers_compared"], open_at_start) == ("torch", 3, [0, 0])
