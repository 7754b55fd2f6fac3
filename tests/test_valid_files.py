"""Sound files that are large or unusual work, or are refused for a true reason, and what is said of them is true."""

import gzip
import io
import pickle
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from onnx.helper import make_graph, make_model, make_node
from onnx.numpy_helper import from_array
from safetensors.torch import load_file
from torch import nn

import nnconvert
from nnconvert import _limits
from nnconvert._formats.parsing.layer_names import with_gradients
from nnconvert._model import gather, source
from tests.support.cases import FIXTURES

pytestmark = pytest.mark.usefixtures("cli")
HUGE = {
    "sparse": lambda: torch.sparse_coo_tensor([[0], [1]], [1.0], (170_000, 170_000), check_invariants=True),
    "expanded": lambda: torch.ones(1, 1).expand(170_000, 170_000),
}


def lower(monkeypatch, name, most):
    monkeypatch.setattr(_limits, name, getattr(_limits, name)._replace(most=most))


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_tensor_is_an_obstacle_only_to_what_reads_it(cli, kind):
    state = nn.Linear(8, 8).state_dict()
    torch.save({"model": state, "adj": HUGE[kind]()}, "beside.pth")
    nnconvert.export("beside.pth", "out.safetensors")
    torch.testing.assert_close(load_file("out.safetensors"), dict(state))
    torch.save(state | {"adj": HUGE[kind]()}, "among.pth")
    assert nnconvert.inspect("among.pth").parameters == 8 * 8 + 8
    assert "adj" in nnconvert.scaling("among.pth").notes[-1]
    for refusal in (cli("export", "among.pth", "--npz").err, cli("inspect", "among.pth", "--hash").err):
        assert "limit of 17,179,869,184" in refusal and "damaged" not in refusal
    with pytest.raises(nnconvert.UnreadableError, match="limit"):
        nnconvert.load_state("among.pth", "cpu")


@pytest.mark.parametrize("is_zip", [True, False])
def test_each_stored_tensor_raises_the_limit_on_objects(monkeypatch, is_zip):
    weights = {f"{n}.weight": torch.ones(1) for n in range(100)}
    adam = {n: {name: torch.ones(1) for name in ("step", "exp_avg", "exp_avg_sq")} for n in range(100)}
    torch.save({"model": weights, "optimizer": {"state": adam}}, "m.pth", _use_new_zipfile_serialization=is_zip)
    torch.save([[n] for n in range(5000)], "lists.pth", _use_new_zipfile_serialization=is_zip)
    lower(monkeypatch, "RECORDS", 1000)
    assert len(nnconvert.open("m.pth")) == 100
    with pytest.raises(nnconvert.UnreadableError, match="stored objects"):
        nnconvert.open("lists.pth")


def test_zeros_in_a_gzip_are_no_inflated_structure(monkeypatch):
    lower(monkeypatch, "INFLATED_BYTES", 1 << 20)
    buffer = io.BytesIO()
    torch.save({"w": torch.zeros(1 << 20)}, buffer)
    Path("m.pth.gz").write_bytes(gzip.compress(buffer.getvalue()))
    assert nnconvert.open("m.pth.gz")["w"].read() == bytes(4 << 20)


def test_a_trial_shape_that_meets_a_limit_is_not_the_file_s_fault(cli, monkeypatch):
    lower(monkeypatch, "GRAPH_NODES", 500)
    path = FIXTURES / "bigdl-layers" / "graph-v2-4" / "model.bigdl"
    done = cli("shapes", path)
    assert done.code == 0 or "--input-shape" in done.err


@pytest.fixture
def bytes_read(monkeypatch):
    lengths, read = [], source._WatchedFile.read

    def counting(file, size):
        data = read(file, size)
        lengths.append(len(data))
        return data

    monkeypatch.setattr(source._WatchedFile, "read", counting)
    return lengths


@pytest.mark.parametrize("is_large", [False, True])
def test_column_views_do_not_each_read_the_whole(monkeypatch, bytes_read, is_large):
    monkeypatch.setattr(gather, "_LARGEST_KEPT_BYTES", 0 if is_large else 1 << 30)
    views = {f"{n}.weight": view for n, view in enumerate(torch.randn(16, 64 * 128).chunk(64, dim=1))}
    torch.save(views, "m.pth")
    nnconvert.export("m.pth", "out.safetensors")
    assert sum(bytes_read) < 5 * Path("m.pth").stat().st_size
    torch.testing.assert_close(load_file("out.safetensors"), views, rtol=0, atol=0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_reads_a_fortran_array_a_few_times_only(monkeypatch, bytes_read, save):
    monkeypatch.setattr(gather, "_LARGEST_KEPT_BYTES", 0)
    model, x = nn.Sequential(nn.Linear(16, 2)).requires_grad_(False), torch.randn(8192, 16)
    torch.save(model, "m.pth")
    save("x.npz", np.asfortranarray(x))
    (got,) = nnconvert.run("m.pth", "x.npz", batch_size=128, keep=True, device="cpu").arrays()
    np.testing.assert_allclose(got, model(x), atol=1e-5)
    assert sum(bytes_read) < 8 * x.nbytes


def test_scattered_views_have_torch_s_values(monkeypatch):
    monkeypatch.setattr(gather, "_LARGEST_KEPT_BYTES", 0)
    monkeypatch.setattr(gather, "_GAP_BYTES", 40)
    chance, whole, views = random.Random(0), torch.arange(6 * 7 * 8 * 9.0).reshape(6, 7, 8, 9), {}
    for n in range(100):
        cut = tuple(slice(chance.randrange(3), chance.randrange(3, 7), chance.choice([1, 1, 3])) for _ in range(4))
        views[f"w{n}"] = whole[cut].permute(chance.sample(range(4), 4)).expand(2, -1, -1, -1, -1)
    torch.save(views, "m.pth")
    torch.testing.assert_close({name: t.torch() for name, t in nnconvert.open("m.pth").items()}, views)


def test_an_unknown_dtype_gets_no_size_by_guess():
    data = pickle.dumps({"w": torch.zeros(2, dtype=torch.uint16, device="meta")}, 2)
    Path("m.pkl").write_bytes(data.replace(b"uint16", b"uint24"))
    with pytest.raises(nnconvert.UnsupportedError, match="uint24"):
        nnconvert.open("m.pkl")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_with_an_index_for_each_rank():
    dcp.save({"w": torch.arange(4.0)}, checkpoint_id="saved", use_collectives=False)
    assert nnconvert.open("saved")["w"].numpy().tolist() == [0, 1, 2, 3]
    Path("saved/__1.metadata").write_bytes(Path("saved/__0.metadata").read_bytes())
    with pytest.raises(nnconvert.UnsupportedError, match="2 ranks"):
        nnconvert.open("saved")


def test_a_pt2_with_fake_weights_is_listed_without_values():
    with torch._subclasses.FakeTensorMode():
        layer, x = nn.Linear(4, 4), torch.ones(2, 4)
    torch.export.save(torch.export.export(layer, (x,)), "m.pt2")
    assert nnconvert.inspect("m.pt2").parameters == 20
    with pytest.raises(nnconvert.UnsupportedError, match="no tensors with values"):
        nnconvert.export("m.pt2", "out.npz")


@pytest.mark.parametrize("to", ["npz", "safetensors", "pth"])
def test_a_name_that_is_no_unicode_is_written_or_refused(cli, to):
    Path("m.pkl").write_bytes(pickle.dumps({"a\udcff": np.ones(2, "float32")}))
    done = cli("export", "m.pkl", "-o", f"out.{to}")
    if to == "pth":
        assert list(torch.load("out.pth")) == ["a\udcff"]
    else:
        assert done.code == 2 and not Path(f"out.{to}").exists()


def test_a_file_without_tensors_is_not_asked_for_a_class(cli):
    torch.save({"words": ["a", "b"]}, "data.pth")
    for command in (["export", "--onnx"], ["shapes"], ["profile"]):
        refusal = cli(*command, "data.pth").err
        assert "no tensors" in refusal and "--model" not in refusal


def save_constants(**arrays):
    constants = [from_array(np.asarray(array, "float32"), name) for name, array in arrays.items()]
    graph = make_graph([make_node("Identity", ["x"], ["y"])], "graph", [], [], constants)
    Path("m.onnx").write_bytes(make_model(graph).SerializeToString())
    return "m.onnx"


def test_weights_with_generated_names_are_layers_of_their_own(cli):
    arrays = {f"onnx::Conv_{n}": np.ones(2) if n % 2 else np.eye(2) for n in range(6)}
    layers = nnconvert.scaling(save_constants(**arrays)).layers
    assert [list(layer.statistics) for layer in layers] == [list(arrays)[n : n + 2] for n in (0, 2, 4)]
    assert [line.split()[0] for line in cli("scaling", "m.onnx", "--layers").out.splitlines() if "::" in line] == [
        *arrays
    ]


def test_a_graph_s_bounds_and_masks_are_no_errors_but_an_infinite_weight_is():
    mask = np.triu(np.full((3, 3), -np.inf), 1)
    findings = nnconvert.scaling(save_constants(c1=-np.inf, c2=mask, w=mask + 1)).findings
    assert [(finding.tensor, finding.kind) for finding in findings] == [("w", "inf")]
    torch.save({"logit_scale": torch.tensor(np.inf)}, "m.pth")
    assert [finding.kind for finding in nnconvert.scaling("m.pth").findings] == ["inf"]


def test_copies_of_a_layer_s_input_and_output_are_not_trained():
    scratch = ["input", "inputF", "outputT", "input2", "outputBuffer", "input_flat"]
    trained = ["alpha", "inputEmbedding", "inputW", "inputWeight", "outputBias", "output_scale"]
    fields = dict.fromkeys(each for name in scratch + trained for each in (name, f"grad{name[0].upper()}{name[1:]}"))
    assert with_gradients(fields) == trained


class Net(nn.Module):
    class Stem(nn.Module):
        pass

    def __init__(self):
        super().__init__()
        self.first, self.sources, self.kernel_size = Net.Stem(), [2, 7], (3, 5)


def test_nested_classes_and_lists_are_shown_as_what_they_are(cli):
    torch.save(Net(), "m.pth")
    shown = cli("inspect", "m.pth").out
    assert "Net(sources=[2, 7], kernel=3x5)" in shown and "first  Stem" in shown


def test_omegaconf_is_shown_as_its_values(monkeypatch):
    """The classes are stand-ins with the library's names and fields."""
    library = types.ModuleType("omegaconf")
    monkeypatch.setitem(sys.modules, "omegaconf", library)

    def make(name, **fields):
        instance = vars(library).setdefault(name, type(name, (), {"__module__": "omegaconf"}))()
        vars(instance).update(fields, _metadata={"optional": True}, _parent=None)
        return instance

    widths = make("ListConfig", _content=[make("AnyNode", _val=size) for size in (413, 371)])
    settings = make("DictConfig", _content={"widths": widths, "name": make("StringNode", _val=None)})
    torch.save({"state_dict": {"w": torch.ones(1)}, "cfg": settings}, "m.ckpt")
    assert nnconvert.open("m.ckpt").metadata == {"cfg": {"widths": [413, 371], "name": None}}
