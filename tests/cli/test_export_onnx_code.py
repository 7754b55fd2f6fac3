"""Models whose forward pass is code. Each export through torch takes a second or two, so there are few."""

import json
import shlex
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

from nnconvert._runtime import captured_graph
from nnconvert._runtime.call import flatten
from nnconvert._runtime.session import Session
from nnconvert._runtime.spec import build_named
from tests.support.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = """
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.words, self.act, self.head = nn.Embedding(9, 4), nn.ReLU(inplace=True), nn.Linear(4, classes)

    def forward(self, words):
        print("forward")
        x = self.head(self.act(self.words(words)).mean(1))
        return {"scores": x, "again": self.act(x - 1)}

class Baked(nn.Linear):
    def forward(self, x):
        return super().forward(x).reshape(len(x), -1)

class TimeMajor(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]

class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask[torch.arange(x.shape[0])]

class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("shift", torch.randn(3), persistent=False)
        self.mix, self.kind, self.gain = torch.randn(3, 3, dtype=torch.float64), nn.Tanh, 1.0

    def forward(self, x):
        return self.gain * super().forward(x) @ self.mix + self.shift
"""


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.head = nn.Linear(3, 1)

    def forward(self, x):
        return x * self.head(self.features(x))


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Builds a class of nets.py, and saves its weights."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "nets.py").write_text(SOURCE)

    def build(name, args):
        model = build_named(f"{tmp_path / 'nets.py'}:{name}", args, False).eval()
        torch.save(model.state_dict(), tmp_path / "model.pth")
        return model

    return build


def assert_computes(path, model, x, tolerance=1e-5):
    session = Session(path)
    found = session.run([(x.half() if session.inputs[0].type == "tensor(float16)" else x).numpy()])
    for have, want in zip(found, flatten(model(x)), strict=True):
        np.testing.assert_allclose(have, want.detach(), atol=tolerance)


def commands(refusal):
    return [shlex.split(line)[1:] for line in refusal.splitlines() if line.strip().startswith("nnconvert ")]


def test_the_command_in_the_refusal_exports_a_torchvision_state_dict(cli, tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.save({"epoch": 1, "state_dict": nn.DataParallel(model).state_dict()}, tmp_path / "my net.pth")
    refusal = cli("export", "my net.pth", "--onnx")
    assert refusal.code == 2
    (command,) = commands(refusal.err)
    assert cli(*command).out.splitlines()[-1] == "matches PyTorch"
    assert_computes(tmp_path / "my net.onnx", model, torch.randn(3, 3, 224, 224))


def test_each_way_forward_for_a_custom_class_works_as_printed(cli, tmp_path):
    model = Gate()
    torch.save(nn.DataParallel(model), tmp_path / "model.pth")
    refusal = cli("export", "model.pth", "--onnx").err
    assert "layer module (Gate)" in refusal
    assert "module.features, module.head" in refusal
    _, trusting, part = commands(refusal)
    for command, wanted in ((trusting, model), (part, model.features)):
        assert cli(*command, "--force").code == 0
        assert_computes(tmp_path / "model.onnx", wanted, torch.randn(4, 3))


def test_the_users_class_is_exported_quietly_in_one_file_without_paths(cli, own, tmp_path):
    model = own("Tagger", [5])
    done = cli("export", "model.pth", "--onnx", "--model", "nets.py:Tagger", "--args", '{"classes": 5}', "--json")
    report = json.loads(done.out)
    assert done.err == "note: guessed the input [1, 16]; --input-shape sets another.\n"
    assert report["inputs"] == [{"name": "input0", "dtype": "int64", "shape": ["batch", "sequence_length"]}]
    assert (report["files"], report["proof"]["layers_compared"]) == (["model.onnx"], 4)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    assert_computes(tmp_path / "model.onnx", model, torch.randint(9, (7, 5)))


def test_a_batch_that_the_code_bakes_in_stays_fixed_with_a_note(cli, own):
    own("Baked", [3, 2])
    done = cli("export", "model.pth", "--onnx", "--model", "nets:Baked", "--args", "[3, 2]")
    assert done.out.splitlines()[-1] == "matches PyTorch"
    assert "fixes its input at [1, 3]" in done.err


def test_inputs_that_start_alike_share_the_batch(cli, own):
    own("Masked", [3, 3])
    options = "--model nets:Masked --args [3,3] --input-shape 1,3 --input-shape 1,3 --json"
    report = json.loads(cli("export", "model.pth", "--onnx", *options.split()).out)
    assert [port["shape"] for port in report["inputs"]] == [["batch", 3]] * 2
    assert len(report["proof"]["input_shapes"]) == 2


def test_a_whole_model_gives_the_tensors_that_no_state_dict_lists_and_its_settings_are_compared(cli, own, tmp_path):
    model = own("Noisy", []).double()
    model.gain = 2.0
    torch.save(nn.DataParallel(model), tmp_path / "model.pth")
    done = cli("export", "model.pth", "--onnx", "--model", "nets.py:Noisy")
    assert "the file has gain=2.0, and your model gain=1.0" in done.err
    assert_computes(tmp_path / "model.onnx", lambda x: model(x.double()) / 2 + model.shift / 2, torch.randn(4, 3))


@pytest.mark.parametrize("save", ["pt2 in float16", "traced"])
def test_a_pool_whose_last_window_torch_drops_passes_the_checker(cli, tmp_path, save):
    pools = nn.AvgPool2d(2, 2, 1, ceil_mode=True), nn.MaxPool2d(1, 3, ceil_mode=True)
    model, x = nn.Sequential(*pools, nn.Flatten(), nn.Linear(2, 1)).half(), torch.randn(1, 1, 5, 8).half()
    if save == "traced":
        torch.jit.trace(model, x).save(tmp_path / "model.pt2")
    else:
        torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert cli("export", "model.pt2", "--onnx", "--trust-code", "--input-shape", "1,1,5,8").code == 0
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_computes(tmp_path / "model.onnx", model.float(), x.float())


@pytest.mark.parametrize(
    ("op", "other", "place"), [("Tanh", "Softsign", "layer features.1 (Tanh)"), ("Mul", "Add", "output0")]
)
def test_a_fault_of_torchs_exporter_is_caught_at_its_place(cli, tmp_path, monkeypatch, op, other, place):
    right = captured_graph.finish

    def wrong(*arguments):
        exported = right(*arguments)
        next(node for node in exported.proto.graph.node if node.op_type == op).op_type = other
        return exported

    monkeypatch.setattr(captured_graph, "finish", wrong)
    torch.save(Gate(), tmp_path / "model.pth")
    done = cli("export", "model.pth", "--onnx", "--trust-code")
    assert (done.code, (tmp_path / "model.onnx").exists()) == (1, False)
    assert f"{place} is off" in done.err


def test_a_json_spec_a_part_an_opset_and_float16(cli, tmp_path):
    model = nn.Sequential(OrderedDict(body=nn.Conv1d(2, 3, 3), head=nn.Linear(1, 1)))
    layers = {"body": {"class": "torch.nn.Conv1d", "args": [2, 3, 3]}, "head": {"class": "Linear", "args": [1, 1]}}
    (tmp_path / "spec.json").write_text(json.dumps({"class": "torch.nn.Sequential", "args": layers}))
    torch.save(model.state_dict(), tmp_path / "model.pth")
    options = "--model spec.json --module body --opset 17 --dtype f16 --input-shape 1,2,5"
    assert cli("export", "model.pth", "--onnx", *options.split()).code == 0
    written = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert written.opset_import[0].version == 17
    assert {tensor.data_type for tensor in written.graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert_computes(tmp_path / "model.onnx", model.body, torch.randn(3, 2, 5), 1e-2)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: torch.jit.trace(Gate(), torch.ones(1, 3)), (3,)),
        (lambda: torch.jit.freeze(torch.jit.script(Gate().eval())), (3,)),
        (lambda: torch.jit.script(nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(3))), (1, 7, 5)),
    ],
    ids=["traced", "frozen", "uneven-pool"],
)
def test_torchscript_needs_trust_and_gets_a_dynamic_batch(cli, tmp_path, make, shape):
    model = make()
    model.save(tmp_path / "model.pt")
    (command,) = commands(cli("export", "model.pt", "--onnx").err)
    assert cli(*command, "--input-shape", str((1, *shape))).out.splitlines()[-1] == "matches PyTorch"
    assert_computes(tmp_path / "model.onnx", model, torch.randn(4, *shape))


def test_a_pt2_program_keeps_its_saved_sizes(cli, tmp_path):
    model = Gate()
    torch.export.save(torch.export.export(model, (), {"x": torch.ones(2, 3)}), tmp_path / "model.pt2")
    done = cli("export", "model.pt2", "--onnx", "--trust-code")
    assert "fixes its input at [2, 3]" in done.err
    assert_computes(tmp_path / "model.onnx", model, torch.randn(2, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model nets.py:Tagger --args [6]", "head.weight is [5, 4] in the file, [6, 4] in the model"),
        ("--model nets.py:Tagger --args [5] --input-shape 2,3,4,5 --input-shape 1", "Check --input-shape"),
        ("--model nets.py:Tagger", "missing 1 required positional argument: 'classes'"),
        ("--trust-code", "--model FILE.py:Net"),
    ],
)
def test_code_that_does_not_fit_is_one_error(cli, own, tmp_path, arguments, message):
    own("Tagger", [5])
    done = cli("export", "model.pth", "--onnx", *arguments.split())
    assert (done.code, done.out, (tmp_path / "model.onnx").exists()) == (2, "", False)
    assert message in done.err


def test_trust_cannot_supply_a_class_that_is_not_installed(cli):
    done = cli("export", Case("pytorch/torch-1-8-code-custom").file, "-o", "out.onnx", "--trust-code")
    assert done.code == 2
    assert "SkipNet" in done.err
    assert "--model" in done.err


def test_a_first_axis_that_torch_only_claims_to_be_dynamic_is_fixed(cli, own):
    model, x = own("TimeMajor", [3, 4]), torch.randn(5, 2, 3)
    code, _, err = cli("export", "--onnx", "--model", "nets.py:TimeMajor", "--args", "[3, 4]", "--input-shape", "5,2,3")
    assert code == 0, err
    np.testing.assert_allclose(Session("model.onnx").run([x.numpy()])[0], model(x).detach(), atol=1e-5)


def test_a_part_of_a_hugging_face_folder_is_pointed_to_its_own_class(cli, tmp_path):
    (tmp_path / "hub").mkdir()
    torch.save({"pooler.dense.weight": torch.ones(2, 2)}, "hub/pytorch_model.bin")
    (tmp_path / "hub" / "config.json").write_text('{"architectures": ["BertModel"]}')
    np.save("x.npy", np.ones(2))
    command = shlex.split(cli("run", "hub", "x.npy", "--module", "pooler").err.splitlines()[-1])
    assert command[:3] == ["nnconvert", "run", "hub"]
    assert command[-3:-1] == ["transformers:BertModel.from_pretrained", "--args"]
    assert [(tmp_path / folder).name for folder in json.loads(command[-1])] == ["hub"]
