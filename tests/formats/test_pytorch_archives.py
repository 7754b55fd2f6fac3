"""TorchScript, .pt2, distributed checkpoints, and archives that were unpacked or damaged."""

import io
import json
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.package
from torch import nn

from nnconvert._errors import NnconvertError, UnreadableError
from nnconvert._formats.detect import read_contents
from nnconvert._formats.open import open_checkpoint
from tests.support.cases import Case
from tests.support.mutations import assert_survives_mutations
from tests.support.torch_files import assert_same_state, assert_same_tensor, records_of, unzipped, write_zip

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = ["Sequential", "Linear", "ReLU", "Sequential", "BatchNorm1d", "Linear"]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False)))
    net[2][1].weight = net[0].weight
    return net.eval()


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    folder, sample = tmp_path_factory.mktemp("archives"), torch.randn(2, 3)
    torch.save(model.state_dict(), folder / "state.pt")
    torch.jit.script(model).save(folder / "script.pt")
    torch.jit.trace(model, sample).save(folder / "trace.pt")
    torch.export.save(torch.export.export(model, (sample,)), folder / "export.pt2")
    dcp.save(
        {"model": model.state_dict(), "groups": [{"lr": 0.1, "step": torch.ones(1)}]}, checkpoint_id=folder / "dcp"
    )
    return folder


@pytest.mark.parametrize(
    ("name", "kind"), [("script.pt", "torchscript"), ("trace.pt", "torchscript"), ("export.pt2", "pt2")]
)
def test_compiled_models_keep_their_tree_and_weights(name, kind, model, files):
    checkpoint = open_checkpoint(files / name)
    assert checkpoint.format == kind
    assert_same_state(checkpoint.tensors, model.state_dict())
    assert [module.type for _, module in checkpoint.named_modules()] == LAYERS
    assert checkpoint.module.children["0"].class_name == "torch.nn.modules.linear.Linear"
    assert checkpoint.buffer_names == {name for name, _ in model.named_buffers()}
    assert checkpoint.tensors["0.weight"].place == checkpoint.tensors["2.1.weight"].place


def test_scripted_layers_show_their_constants_and_code(files):
    layer = read_contents(files / "script.pt").root.children["0"]
    assert layer.options == {"in_features": 3, "out_features": 3}
    assert "torch.linear(" in layer.source


def test_torchscript_without_buffer_lists_takes_other_tensors_for_buffers(model, files, tmp_path):
    records = {name: re.sub(rb"  __buffers__.*\n", b"", data) for name, data in records_of(files / "trace.pt").items()}
    assert_same_state(open_checkpoint(write_zip(tmp_path / "m", records)).tensors, model.state_dict())


def test_a_frozen_model_lists_its_constants(tmp_path):
    layer = nn.Linear(2, 3, bias=False).eval()
    torch.jit.freeze(torch.jit.script(layer)).save(tmp_path / "m")
    checkpoint = open_checkpoint(tmp_path / "m")
    assert_same_state(checkpoint.tensors, {"c0": layer.weight})
    assert "frozen" in checkpoint.contents.notes[0]


@pytest.mark.parametrize(
    "names",
    [("serialized_exported_program.json", "serialized_state_dict.pt"), ("m/models/a.json", "m/data/weights/a.pt")],
)
def test_older_pt2_layouts_nest_a_state_dict(names, model, files, tmp_path):
    torch.save(model.state_dict(keep_vars=True), nested := io.BytesIO())
    program = json.loads(records_of(files / "export.pt2")["export/models/model.json"])
    records = {names[0]: json.dumps(program), names[1]: nested.getvalue(), "m/archive_format": "pt2"}
    checkpoint = open_checkpoint(write_zip(tmp_path / "m.pt2", records))
    assert_same_state(checkpoint.tensors, model.state_dict())
    assert [module.type for _, module in checkpoint.named_modules()] == LAYERS


@pytest.mark.parametrize("name", ["", ".metadata"])
def test_a_distributed_checkpoint_is_nested_as_it_was_saved(name, model, files):
    contents = read_contents(files / "dcp" / name)
    assert_same_state(contents.root["model"], model.state_dict())
    (group,) = contents.root["groups"]
    assert group["lr"] == 0.1
    assert sorted(contents.files) == sorted((files / "dcp").iterdir())


def sharded(folder, whole, boxes):
    """Saves each (corner, size) of `whole` as a tensor, then has torch's own index describe them as one."""
    dcp.save({str(i): whole[r : r + h, c : c + w] for i, ((r, c), (h, w)) in enumerate(boxes)}, checkpoint_id=folder)
    index = dcp.FileSystemReader(folder).read_metadata()
    chunks = [dcp.metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(size)) for corner, size in boxes]
    index.state_dict_metadata = {
        "w": dcp.TensorStorageMetadata(index.state_dict_metadata["0"].properties, whole.shape, chunks)
    }
    index.storage_data = {
        dcp.metadata.MetadataIndex("w", boxes[int(k.fqn)][0]): v for k, v in index.storage_data.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    return folder


@pytest.mark.parametrize(
    "boxes",
    [
        [((3, 0), (2, 4)), ((0, 0), (3, 4)), ((5, 0), (0, 4))],
        [((0, 0), (5, 1)), ((0, 1), (2, 3)), ((2, 1), (3, 3))],
    ],
)
def test_uneven_pieces_are_reassembled(boxes, tmp_path):
    whole = torch.randn(5, 4)
    assert_same_tensor(read_contents(sharded(tmp_path, whole, boxes)).root["w"], whole)


@pytest.mark.parametrize("boxes", [[((0, 0), (3, 4))], [((0, 0), (3, 4)), ((2, 0), (2, 4))]])
def test_pieces_that_leave_a_gap_are_refused(boxes, tmp_path):
    with pytest.raises(UnreadableError, match="pieces"):
        read_contents(sharded(tmp_path, torch.randn(5, 4), boxes)).root["w"].read()


@pytest.mark.parametrize(
    ("lost", "problem"), [("__1_0.distcp", "__1_0.distcp is missing"), (".metadata", ".metadata is missing")]
)
def test_a_lost_file_of_a_distributed_checkpoint_is_named(lost, problem, tmp_path):
    folder = shutil.copytree(Case("pytorch/dcp-two-ranks-columns").file, tmp_path / "c")
    (folder / lost).unlink()
    with pytest.raises(UnreadableError, match=problem):
        read_contents(folder)


def test_a_package_is_named(tmp_path):
    with torch.package.PackageExporter(tmp_path / "m") as package:
        package.save_text("notes", "a.txt", "")
    with pytest.raises(NnconvertError, match="PackageImporter"):
        read_contents(tmp_path / "m")


def test_one_shard_points_to_its_folder(files):
    with pytest.raises(NnconvertError, match="folder"):
        read_contents(files / "dcp" / "__0_0.distcp")


def test_a_shard_outside_the_folder_is_not_read(files, tmp_path):
    folder = shutil.copytree(files / "dcp", tmp_path / "c")
    (folder / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(UnreadableError, match="outside"):
        read_contents(folder)


def test_an_unzipped_checkpoint_opens_and_its_pickle_alone_only_lists(model, files, tmp_path):
    folder = unzipped(files / "state.pt", tmp_path / "folder")
    for path in (folder, folder / "data.pkl"):
        assert_same_state(read_contents(path).root, model.state_dict())
    shutil.rmtree(folder / "data")
    weight = read_contents(folder / "data.pkl").root["0.weight"]
    assert weight.shape == (3, 3)
    with pytest.raises(UnreadableError, match="data/0 is missing"):
        weight.read()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_text_mode_transfer_is_named(is_zip, tmp_path):
    path = tmp_path / "m"
    torch.save({"w": torch.ones(2)}, path, _use_new_zipfile_serialization=is_zip)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(UnreadableError, match="line endings"):
        read_contents(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_at_any_byte_says_so(is_zip, tmp_path):
    torch.save({"w": torch.ones(2), "lr": 0.1}, data := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    for length in range(4, len(data.getvalue()), 7 if is_zip else 1):
        (tmp_path / "m").write_bytes(data.getvalue()[:length])
        with pytest.raises(UnreadableError, match="cut off"):
            read_contents(tmp_path / "m")


@pytest.mark.parametrize("name", ["script.pt", "export.pt2"])
def test_damage_to_records_gives_a_result_or_our_error(name, files, tmp_path):
    assert_survives_mutations(unzipped(files / name, tmp_path / "folder"), tmp_path)
