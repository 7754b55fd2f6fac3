import json

import pytest
import torch
from torch import nn

import nnconvert
from tests.support.cases import Case


@pytest.fixture
def twins(cli):
    """Two layers of one shape whose names prove nothing: `first` belongs in `right`."""
    source = nn.ModuleDict({"first": nn.Linear(3, 3), "second": nn.Linear(3, 3)})
    torch.save(source.state_dict(), "src.pth")
    torch.save(nn.ModuleDict({"left": nn.Linear(3, 3), "right": nn.Linear(3, 3)}).state_dict(), "dst.pth")
    return source


def assert_crossed(source):
    result = torch.load("out.pth")
    assert torch.equal(result["right.weight"], source.first.weight)
    assert torch.equal(result["left.bias"], source.second.bias)


def test_a_refusal_shows_the_candidates_and_writes_nothing(cli, twins, tmp_path):
    code, out, err = cli("copy", "src.pth", "dst.pth", "-o", "out.pth")
    assert code == 2
    assert "candidates: first, second" in out
    assert "left.weight" in err
    assert not (tmp_path / "out.pth").exists()


def test_a_refusal_is_json_too(cli, twins):
    code, out, _ = cli("copy", "src.pth", "dst.pth", "-o", "out.pth", "--json", "--rename", "first=right")
    report = json.loads(out)
    assert code == 2
    wanted = {"from": "first.bias", "to": "right.bias", "how": "name", "transform": None, "cast": None}
    assert report["copied"][1] == wanted
    assert [kept["name"] for kept in report["kept"]] == ["left.weight", "left.bias"]
    assert report["unused"] == ["second.weight", "second.bias"]


def test_a_saved_map_is_edited_and_used(cli, twins, tmp_path):
    assert cli("copy", "src.pth", "dst.pth", "--save-map", "map.txt").code == 2
    text = (tmp_path / "map.txt").read_text()
    for leaf in ("weight", "bias"):
        for pair in (f"first.{leaf} -> right.{leaf}", f"second.{leaf} -> left.{leaf}"):
            text = text.replace(f"# {pair}", pair)
    (tmp_path / "map.txt").write_text(text)
    assert cli("copy", "src.pth", "dst.pth", "--map", "map.txt", "-o", "out.pth").code == 0
    assert_crossed(twins)


@pytest.mark.parametrize("name", ["map.txt", "map.json"])
def test_a_saved_map_holds_the_flags_and_a_deleted_pair_stays_deleted(cli, twins, tmp_path, name):
    cli("copy", "src.pth", "src.pth", "--transpose", "first.*", "--save-map", name)
    lines = (tmp_path / name).read_text().splitlines()
    (tmp_path / name).write_text("\n".join(line for line in lines if "second" not in line))
    code, out, _ = cli("copy", "src.pth", "src.pth", "--map", name, "-o", "out.pth", "--partial", "--json")
    assert (code, len(json.loads(out)["kept"])) == (0, 2)
    assert torch.equal(torch.load("out.pth")["first.weight"], twins.first.weight.t())


@pytest.mark.parametrize(
    "text",
    [
        "first -> right\nsecond -> left",
        "\ufeffMy map\r\nsource,target\r\n\r\nfirst,right\r\nsecond,left,\r\n,,\r\n",
        '"first";"right"\n"second";"left";"as-is"',
        "first\tright  # a comment\n  second   left",
        "first: right\nsecond = left",
        "first→right\nsecond=>left",
        "first -> left\nfirst.weight -> right.weight\nsecond.bias -> left.bias\nsecond.bias -> right.bias",
        '{"first": "right", "second": "left"}',
        '[{"from": "first", "to": "right"}, {"from": "second", "to": "left"}]',
    ],
)
def test_a_map_is_read_as_people_write_it(cli, twins, tmp_path, text):
    (tmp_path / "map").write_bytes(text.encode())
    assert cli("copy", "src.pth", "dst.pth", "--map", "map", "-o", "out.pth").code == 0
    assert_crossed(twins)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("first -> right\nsecnod -> left", "line 2: SRC has no tensor or layer 'secnod'. Did you mean second?"),
        ("right -> first", "DST's name first"),
        ("first -> left\nsecond -> left", "line 1 and line 2 both fill left"),
        ("first -> left\nwhat is this", "line 2 is not a pair"),
        ("first -> left permute 0,0", "no order of axes"),
        ("first.weight -> left", "hold no tensors of one name"),
        ("# nothing", "no pairs"),
        ('{"first": 1}', "entry 1"),
        ('{"first": ', "not valid JSON"),
    ],
)
def test_a_mistake_in_a_map_is_named(cli, twins, tmp_path, text, cause):
    (tmp_path / "map").write_text(text)
    code, _, err = cli("copy", "src.pth", "dst.pth", "--map", "map", "--dry-run")
    assert code == 2
    assert cause in err


def test_permute_and_rename_bring_in_a_tensorflow_kernel(cli):
    kernel = torch.randn(3, 2, 4, 5)
    torch.save({"conv/kernel": kernel}, "src.pth")
    torch.save({"stem.weight": torch.zeros(5, 4, 3, 2)}, "dst.pth")
    flags = "--rename", "/kernel=.weight", "--permute", "*/kernel=3,2,0,1"
    assert cli("copy", "src.pth", "dst.pth", "-o", "out.pth", *flags).code == 0
    assert torch.equal(torch.load("out.pth")["stem.weight"], kernel.permute(3, 2, 0, 1))
    assert "no tensor with 2 axes fits 'fc'" in cli("copy", "src.pth", "dst.pth", "--dry-run", "--transpose", "fc").err


def test_each_input_takes_its_own_key_and_old_sources_need_no_counter(cli):
    norm = nn.BatchNorm1d(2).state_dict(prefix="bn.")
    old = {name: value + 1 for name, value in norm.items() if "batches" not in name}
    torch.save({"model": norm, "ema": old}, "src.pth")
    torch.save({"student": norm, "teacher": nn.BatchNorm1d(2).state_dict(prefix="bn.")}, "dst.pth")
    assert cli("copy", "src.pth", "dst.pth", "-o", "out.pth", "--src-key", "ema", "--dst-key", "teacher").code == 0
    torch.testing.assert_close(torch.load("out.pth"), {"student": norm, "teacher": norm | old})


def test_an_output_name_that_the_system_rejects(cli, twins):
    code, _, err = cli("copy", "src.pth", "src.pth", "-o", "x" * 300)
    assert code == 2
    assert "cannot write" in err


def test_a_folded_line_never_hides_a_reordering(cli):
    for file, names in {
        "down": ["up3", "up2", "up1"],
        "up": ["up1", "up2", "up3"],
        "dst": ["de1", "de2", "de3"],
    }.items():
        layers = nn.ModuleDict({f"{name}_layer": nn.Linear(3, 3) for name in names})
        torch.save(layers.state_dict(), f"{file}.pth")
    assert "de*_layer <- up*_layer" in cli("copy", "up.pth", "dst.pth", "-o", "a.pth").out
    assert cli("copy", "down.pth", "dst.pth", "-o", "b.pth").code == 2
    assert "de1_layer <- up3_layer" in cli("copy", "down.pth", "dst.pth", "--by", "position", "-o", "b.pth").out


@pytest.mark.parametrize(("name", "out"), [("torch-0-1-9-seq-mlp", "out.pt"), ("dcp-two-ranks-columns", "out.pth")])
def test_a_pytorch_dst_that_cannot_be_patched_gives_just_the_weights(cli, name, out):
    dst = str(Case(f"pytorch/{name}").file)
    shapes = {name: tensor.shape for name, tensor in nnconvert.open(dst).tensors.items()}
    state = {name: torch.full(shape, float(number)) for number, (name, shape) in enumerate(shapes.items())}
    torch.save(state, "src.pth")
    code, _, err = cli("copy", "src.pth", dst, "-o", out)
    assert code == 0
    assert "holds just the weights" in err
    torch.testing.assert_close(torch.load(out), state, check_dtype=False, rtol=0, atol=0)
