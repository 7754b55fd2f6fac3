"""Files that old releases wrote, against what those releases said of them."""

import pytest

from nnconvert._errors import UnreadableError
from nnconvert._formats.detect import read_contents
from nnconvert._formats.open import open_checkpoint
from tests.support.cases import Case, cases
from tests.support.mutations import assert_survives_mutations


@pytest.mark.parametrize("case", cases("pytorch/*") + cases("odd/*"))
def test_weights_and_layers_are_the_writers_own(case):
    checkpoint = open_checkpoint(case.file)
    found = {name: (t.dtype.name, list(t.shape), t.sha256()) for name, t in checkpoint.tensors.items()}
    assert found == {name: (t["dtype"], t["shape"], t["sha256"]) for name, t in case.facts["weights"].items()}
    if "layers" in case.facts:
        leaves = [module.type for _, module in checkpoint.named_modules() if not module.children]
        assert leaves == case.facts["layers"]


@pytest.mark.parametrize(
    ("name", "container", "writer"),
    [
        ("pytorch/torch-0-1-9-seq-mlp", "pytorch-tar", "PyTorch 0.1"),
        ("pytorch/torch-0-1-12-seq-mlp", "pytorch-legacy", "PyTorch 0.3 or earlier"),
        ("pytorch/torch-1-0-seq-conv", "pytorch-legacy", "PyTorch 0.4 to 1.3"),
        ("pytorch/torch-1-4-state", "pytorch-legacy", "PyTorch 0.4 or later"),
        ("pytorch/torch-1-8-seq-conv", "pytorch-zip", "PyTorch 1.4 to 2.0"),
        ("pytorch/torch-1-1-torchscript", "torchscript", "PyTorch 1.0 to 1.2"),
        ("pytorch/dcp-two-ranks-columns", "pytorch-distributed", "PyTorch"),
        ("odd/numpy1-dict", "pickle", "Python's pickle"),
    ],
)
def test_format_and_writer(name, container, writer):
    contents = read_contents(Case(name).file)
    assert (contents.format, contents.writer) == (container, writer)


@pytest.mark.parametrize("release", ["0-1-9", "0-1-12", "1-1", "1-4"])
def test_old_files_hold_their_classes_source(release):
    model = read_contents(Case(f"pytorch/torch-{release}-code-custom").file).root
    for _, module in model.named_modules():
        assert f"class {module.type}(" in module.source
        assert all(parameter.requires_grad for parameter in module.parameters.values())


def test_a_cut_off_tar_says_so(tmp_path):
    data = Case("pytorch/torch-0-1-9-seq-mlp").file.read_bytes().rstrip(b"\0")
    for length in (300, 512, 700, 2000, len(data) // 2, len(data) - 100):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(UnreadableError, match="cut off"):
            read_contents(tmp_path / "cut")


@pytest.mark.parametrize(
    "name",
    [
        "pytorch/torch-0-1-9-training",
        "pytorch/torch-0-1-12-seq-mlp",
        "pytorch/torch-1-4-training",
        "pytorch/torch-1-12-training",
        "pytorch/torch-1-1-torchscript",
        "pytorch/dcp-two-ranks-columns",
        "odd/numpy1-python2-blobs",
        "odd/yolo-ema-only-dill",
    ],
)
def test_damage_gives_a_result_or_our_error(name, tmp_path):
    assert_survives_mutations(Case(name).file, tmp_path)
