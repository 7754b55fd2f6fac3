"""Runs the commands of docs/recipes.md on tiny files, and holds what they write to the frameworks' own results."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.cases import FIXTURES
from tests.support.hub_models import Graph, gap, padded_text

PAGE = Path(__file__).parent.parent / "docs" / "recipes.md"
SECTIONS = dict(part.split("\n", 1) for part in PAGE.read_text("utf-8").split("\n## ")[1:])
KERAS = FIXTURES / "keras" / "k2-h5-nested-frozen-base"
CAFFE = FIXTURES / "caffe" / "lr-mult-frozen-and-boosted"
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=16, classes=10):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3)
        self.norm = nn.BatchNorm2d(width)
        self.head = nn.Linear(width, classes)

    def forward(self, image):
        return self.head(self.norm(self.conv(image)).relu().mean((2, 3)))
"""


def commands(title):
    return "".join(re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)).splitlines()


@pytest.fixture
def follow(cli):
    """Runs a section's commands. A comment's "exits N" and quoted words must come true."""

    def run_section(title):
        outcomes = []
        for line in commands(title):
            command, _, comment = line.partition("#")
            outcome = cli(*shlex.split(command)[1:])
            code = re.search(r"exits (\d)", comment)
            assert outcome.code == (int(code[1]) if code else 0), (line, outcome.err)
            for words in re.findall(r'"(.*?)"', comment):
                assert words in outcome.out, line
            outcomes.append(outcome)
        return outcomes

    return run_section


@pytest.fixture
def net(tmp_path):
    (tmp_path / "project" / "runs").mkdir(parents=True)
    (tmp_path / "project" / "net.py").write_text(NET)
    scope = {}
    exec(NET, scope)
    torch.manual_seed(0)
    model = scope["Net"](width=4, classes=5)
    model(torch.randn(4, 3, 8, 8) + 2)  # moves the running statistics
    torch.save({"epoch": 3, "model": model.state_dict()}, tmp_path / "project" / "runs" / "best.pth")
    return model.eval().requires_grad_(False)


@pytest.fixture
def bert(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    model.save_pretrained(tmp_path / "bert")
    return model.eval()


@pytest.fixture
def caffe(tmp_path):
    """The forward pass that Caffe recorded."""
    for suffix in (".caffemodel", ".prototxt"):
        shutil.copy(CAFFE / f"model{suffix}", tmp_path / f"net{suffix}")
    return dict(np.load(CAFFE / "io.npz"))


def output_of(path, sample):
    graph = Graph(path)
    [output] = graph(**dict.fromkeys(graph.inputs, sample)).values()
    return output


def test_every_recipe_is_followed():
    followed = re.findall(r'follow\("(.*?)"\)', Path(__file__).read_text("utf-8"))
    assert set(SECTIONS) <= set(followed)


def test_a_checkpoint_becomes_onnx_by_the_command_that_its_refusal_prints(follow, net):
    refused, exported = follow("A repository's checkpoint to ONNX")
    assert "--onnx --code project\n" in refused.err
    assert exported.out.endswith("matches PyTorch\n")
    images = torch.randn(3, 3, 20, 12)
    assert gap(output_of("project/runs/best.onnx", images), net(images)) < 1e-5


def test_a_hub_model_becomes_int8(follow, bert):
    follow("A Hub model to int8")
    text = padded_text(2, 11)
    found = Graph("bert-int8/model.onnx")(**text, token_type_ids=torch.zeros(2, 11).long())
    assert gap(found["logits"], bert(**text).logits) < 0.05
    assert Path("bert-int8/model.onnx").stat().st_size < Path("bert/model.safetensors").stat().st_size / 2
    assert Path("bert-int8/config.json").read_bytes() == Path("bert/config.json").read_bytes()


def test_keras_and_caffe_files_give_what_their_frameworks_gave(follow, caffe):
    shutil.copy(KERAS / "model.h5", "classifier.h5")
    np.save("samples.npy", caffe["input0"])
    _, *exports, _ = follow("A Keras or Caffe file")
    assert all(export.out.endswith("numbers not compared\n") for export in exports)
    keras = dict(np.load(KERAS / "io.npz"))
    assert gap(output_of("classifier.onnx", keras["input0"]), keras["output0"]) < 1e-5
    assert gap(np.load("scores.npy"), caffe["output0"]) < 1e-5


def test_an_onnx_file_is_cut_renamed_and_moved_to_opset_13(follow, cli, caffe):
    assert cli("export", "net.caffemodel", "--onnx").code == cli("export", "net.caffemodel", "--npz").code == 0
    listed, _ = follow("A part of an ONNX file, for an older runtime")
    assert "conv2/Conv" in listed.out
    assert [entry.version for entry in onnx.load("features.onnx").opset_import] == [13]
    weights = {name: torch.tensor(values) for name, values in np.load("net.npz").items()}
    first = torch.conv2d(torch.tensor(caffe["input0"]), weights["conv1.weight"], weights["conv1.bias"])
    wanted = torch.conv2d(first.relu(), weights["conv2.weight"], weights["conv2.bias"])
    assert gap(Graph("features.onnx")(data=caffe["input0"])["features"], wanted) < 1e-5


def test_a_training_checkpoint_becomes_a_hub_folder(follow, bert):
    trained = type(bert)(bert.config)
    optimizer = torch.optim.Adam(trained.parameters())
    trained(**padded_text(2, 11)).logits.sum().backward()
    optimizer.step()
    wrapped = trained.state_dict(prefix="module.")
    torch.save({"epoch": 3, "state_dict": wrapped, "optimizer": optimizer.state_dict()}, "last.ckpt")
    follow("A training checkpoint to a Hub folder")
    for found in (type(bert).from_pretrained("tuned").state_dict(), load_file("weights/model.safetensors")):
        torch.testing.assert_close(dict(found), dict(trained.state_dict()), rtol=0, atol=0)


def test_a_merged_adapter_gives_what_peft_gives(follow, bert):
    peft = pytest.importorskip("peft")
    text, architecture = padded_text(2, 11), type(bert)
    plain = bert(**text).logits.detach().numpy()
    adapted = peft.get_peft_model(bert, peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    _, compared = follow("Merging a LoRA adapter")
    assert "attention.self.value" in compared.out
    merged = architecture.from_pretrained("merged")(**text).logits.detach().numpy()
    wanted = adapted.eval()(**text).logits
    assert gap(merged, wanted) < 1e-4 < gap(plain, wanted)


def test_weights_are_copied_into_another_implementation(follow, net):
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    mine = nn.Sequential(*features, nn.Linear(4, 5)).eval()
    torch.save(mine.state_dict(), "mine.pth")
    follow("Copying into another implementation")
    mine.load_state_dict(torch.load("filled.pth"))
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(mine(images), net(images))


def test_a_reference_proves_an_export_or_stops_it(follow, caffe):
    np.savez("io.npz", **caffe)
    np.savez("other.npz", input0=caffe["input0"], output0=caffe["output0"] + 0.1)
    _, failed, _ = follow("When verification fails")
    assert "differs from your reference" in failed.err
    assert sorted(path.name for path in Path().glob("*.onnx")) == ["proved.onnx", "unchecked.onnx"]
    assert gap(output_of("proved.onnx", caffe["input0"]), caffe["output0"]) < 1e-5


def test_a_partial_copy_that_pairs_nothing_says_why_it_is_refused(cli):
    torch.save(nn.Linear(3, 4).state_dict(), "source.pth")
    torch.save(nn.Linear(5, 6).state_dict(), "mine.pth")
    refused = cli("copy", "source.pth", "mine.pth", "-o", "out.pth", "--partial")
    assert refused.code == 2
    assert "--partial needs at least one pair" in refused.err
