"""Models for which one comparison would agree, although the file is wrong; and what torch's exporters get wrong."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from nnconvert._forward import torch_attempts
from nnconvert._forward.against_torch import _wrong_shapes
from nnconvert._forward.closeness import beyond, gap
from nnconvert._runtime.call import Call, flatten
from nnconvert._runtime.session import Session
from nnconvert._runtime.timing import Timer, asks_for_gpu
from nnconvert._runtime.torch_export import _by_tracing
from nnconvert._runtime.trace import Trace

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.seen, self.calls = nn.Linear(4, 3), None, 0
        self.register_buffer("hidden", torch.zeros(3))

class InBuffer(Dense):
    def forward(self, x):
        self.hidden += self.fc(x)[0]
        return self.fc(x) + self.hidden

class FrozenByFirstCall(Dense):
    def forward(self, x):
        self.seen = x.mean() if self.seen is None else self.seen
        return self.fc(x - self.seen)

class FrozenInClass(Dense):
    offset = None

    def forward(self, x):
        type(self).offset = x.mean() if self.offset is None else self.offset
        return self.fc(x - self.offset)

class WarmsUp(Dense):
    def forward(self, x):
        self.calls += 1
        return self.fc(x) * (2 if self.calls > 100 else 1)

class AlwaysDrops(Dense):
    def forward(self, x):
        return self.fc(F.dropout(x))

class Branches(Dense):
    def forward(self, x):
        if x.max() > 1000:
            x = x / 255
        return self.fc(x)

class FindsNothing(Dense):
    def forward(self, x):
        scores = self.fc(x).tanh()
        return scores[scores > 2]

class IgnoresInput(Dense):
    def forward(self, x):
        return self.fc(x * 0)

class Constrained(Dense):
    def forward(self, x):
        assert not x.isnan().any()
        self.fc.weight.data = torch.renorm(self.fc.weight.data, 2, 0, 0.1)
        self.seen = x
        return torch.clamp(self.fc(x), 0.001, 1)

class Heads(Dense):
    def forward(self, features):
        return {"scores": self.fc(features), "rest": (features + 1, features * 2)}

    def embed(self, features):
        return features.tanh()

class Policy(Dense):
    def forward(self, x):
        return torch.distributions.Normal(x, 1.0, validate_args=False), self.fc(x), None

class Squeezes(Dense):
    def forward(self, x, unused):
        return self.fc(x.cuda())[:, :1].squeeze()

class Narrows(Dense):
    def forward(self, x):
        return self.fc(x).bfloat16()

class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 2, batch_first=True)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0][0]

class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3, padding=1)

    def forward(self, x):
        return self.conv(x)

class ScalesByHeight(Picture):
    def forward(self, x):
        return self.conv(x) / float(x.shape[2])

class BranchesOnSize(Picture):
    def forward(self, x):
        return self.conv(x) * (2 if x.shape[2] > 300 else 1)

class CachesItsGrid(Picture):
    grid = None

    def forward(self, x):
        if self.grid is None or self.grid.shape[0] != x.shape[3]:
            self.grid = torch.arange(x.shape[3])
        return self.conv(x) + self.grid
"""


@pytest.fixture
def export(cli):
    """Saves a class's weights and exports them. Gives the outcome, and a function that builds the model anew."""
    Path("proof_nets.py").write_text(SOURCE)

    def call(name, *flags):
        def fresh():
            torch.manual_seed(0)
            return runpy.run_path("proof_nets.py")[name]().eval()

        torch.save(fresh().state_dict(), "m.pth")
        return cli("export", "m.pth", "--onnx", "--json", "--force", "--model", f"proof_nets.py:{name}", *flags), fresh

    return call


def assert_computes(function, *inputs):
    with torch.no_grad():
        wanted = flatten(function(*inputs))
    for found, want in zip(Session(Path("m.onnx")).run([x.numpy() for x in inputs]), wanted, strict=True):
        np.testing.assert_allclose(found, want, atol=1e-5)


def proved(done):
    assert done.code == 0, done.err
    report = json.loads(done.out)
    assert report["proof"]["level"] == "torch", report["notes"]
    return report


@pytest.mark.parametrize(
    ("name", "cause"),
    [("InBuffer", "state, in hidden"), ("FrozenByFirstCall", "keeps state"), ("Branches", "values in Python")],
)
def test_what_a_graph_cannot_hold_is_refused(export, name, cause):
    done, _ = export(name)
    assert (done.code, Path("m.onnx").exists()) == (2, False)
    assert cause in done.err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("FrozenInClass", "FrozenInClass.offset"),
        ("WarmsUp", "state, in calls"),
        ("AlwaysDrops", "dropout in training mode"),
        ("FindsNothing", "empty"),
        ("IgnoresInput", "do not depend on the input"),
    ],
)
def test_no_match_is_claimed_where_agreement_proves_nothing(export, name, cause):
    done, _ = export(name)
    assert done.code == 0, done.err
    proof = json.loads(done.out)["proof"]
    assert (proof["level"], proof["error"], "matches" in proof["wording"]) == ("shapes", None, False)
    assert cause in done.err


@pytest.mark.parametrize("file", ["m.pt", "m.pt2"])
def test_a_trace_made_in_training_mode_is_refused(cli, file):
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    if file == "m.pt":
        torch.jit.trace(model, x).save(file)
    else:
        torch.export.save(torch.export.export(model, (x,)), file)
    done = cli("export", file, "--onnx", "--trust-code", "--input-shape", "4,3")
    assert done.code == 2
    assert "training mode" in done.err


def test_a_weight_constraint_a_kept_input_an_assertion_and_a_mixed_clamp_are_no_obstacle(export):
    done, fresh = export("Constrained")
    proved(done)
    assert_computes(fresh(), torch.randn(5, 4))


def test_a_packed_sequence_is_right_at_other_lengths(export):
    done, fresh = export("Packed", "--input-shape", "2,6,3", "--input-shape", "2")
    assert [value["dtype"] for value in proved(done)["inputs"]] == ["float32", "int64"]
    assert_computes(fresh(), torch.randn(3, 9, 3), torch.tensor([9, 4, 1]))


@pytest.mark.parametrize(
    ("name", "flags", "axes"),
    [
        ("CachesItsGrid", [], ["batch", 3, "height", "width"]),
        ("BranchesOnSize", [], ["batch", 3, 16, 16]),
        ("Picture", ["--dynamic", "none"], [1, 3, 16, 16]),
        ("Picture", ["--dynamic", "3"], [1, 3, 16, "width"]),
        ("Picture", ["--no-verify"], ["batch", 3, 16, 16]),
    ],
)
def test_an_axis_is_dynamic_only_where_the_export_is_right_at_other_sizes(export, name, flags, axes):
    done, fresh = export(name, "--input-shape", "1,3,16,16", *flags)
    report = json.loads(done.out)
    assert (report["inputs"][0]["shape"], report["outputs"][0]["shape"]) == (axes, [axes[0], 2, *axes[2:]])
    assert_computes(fresh(), torch.randn([{"batch": 3, "height": 11, "width": 30}.get(a, a) for a in axes]))


def test_a_listed_axis_that_both_exporters_bake_in_is_refused(export):
    done, _ = export("ScalesByHeight", "--input-shape", "1,3,16,16", "--dynamic", "0,2")
    assert (done.code, Path("m.onnx").exists()) == (2, False)
    assert "--dynamic" in done.err


def test_outputs_and_layers_are_taken_in_the_order_typed_and_named(export):
    taken = ["--take-output", "2", "--take-output", "fc", "--take-output", "scores"]
    done, fresh = export("Heads", "--input-shape", "x=1,4", *taken, "--output-names", "a,b,c")
    report = proved(done)
    assert [value["name"] for value in (*report["inputs"], *report["outputs"])] == ["x", "a", "b", "c"]
    assert_computes(lambda x: [x * 2, fresh().fc(x), fresh().fc(x)], torch.randn(2, 4))
    assert "scores, rest_0, rest_1" in export("Heads", "--take-output", "boxes")[0].err


def test_another_method_is_exported(export):
    proved(export("Heads", "--method", "embed", "--input-shape", "1,4")[0])
    assert_computes(torch.tanh, torch.randn(2, 4))
    assert "Did you mean embed?" in export("Heads", "--method", "embedd")[0].err


@pytest.fixture
def only_tracing(monkeypatch):
    monkeypatch.setattr(torch_attempts, "exporters_for", lambda *_, **__: [_by_tracing])


def test_a_result_that_is_no_tensor_is_not_dropped_silently(export, only_tracing):
    assert "the Normal that it returns is left out" in " ".join(proved(export("Policy")[0])["notes"])


def test_a_trace_keeps_an_unused_input_and_does_not_fix_a_squeezed_batch(export, only_tracing):
    done, fresh = export("Squeezes", "--input-shape", "1,4", "--input-shape", "1,2", "--dynamic", "batch")
    assert proved(done)["outputs"][0]["shape"] == [None]
    assert_computes(lambda x, _: fresh().fc(x)[:, 0], torch.randn(5, 4), torch.randn(5, 2))


def test_an_input_may_not_get_the_name_of_another_argument(export):
    done, _ = export("Squeezes", "--input-shape", "unused=1,4", "--input-shape", "1,4")
    assert (done.code, "names unused in the place of x" in done.err) == (2, True)


def test_a_cast_to_bfloat16_is_named(export):
    assert "casts to bfloat16" in export("Narrows")[0].err


def test_timing_redirects_only_code_that_asks_for_a_gpu_and_moves_plain_tensors():
    names = {}
    exec(SOURCE, names)
    x = torch.randn(2, 4)
    assert asks_for_gpu(Call(names["Squeezes"]()), [x, x])
    assert not asks_for_gpu(Call(names["Heads"]()), [x])
    model = names["FrozenByFirstCall"]()
    model.seen = torch.ones(4)
    Timer(Call(model), [x], torch.device("meta"), backward=False)
    assert model.seen.is_meta


def test_subnormal_numbers_need_not_agree():
    differ = [list(beyond([np.float32([0])], [np.float32([value])], [], 3e-5, 0)) != [] for value in (1e-44, 1e-30)]
    assert differ == [False, True]


def test_a_mask_value_does_not_hide_an_error():
    assert gap(np.array([-1e9, 1.5], "float32"), np.array([-1e9, 1], "float32")).relative == 0.5


def test_a_layer_of_the_wrong_shape_is_a_fault_although_pytorch_cannot_go_on_from_it():
    found, wanted = (Trace({"pool": [np.ones((1, size))]}, []) for size in (4, 2))
    assert list(_wrong_shapes(found, wanted)) == ["layer pool has the shape [1, 4] in place of [1, 2]"]
