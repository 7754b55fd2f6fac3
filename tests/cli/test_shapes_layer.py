import json
import subprocess
import sys

import pytest

from nnconvert._errors import UsageError
from nnconvert._ops.window_shape import window_shape
from tests.support.cases import FIXTURES


def report(cli, line):
    outcome = cli("shapes", *line.split(), "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def test_every_recorded_answer_of_the_six_frameworks():
    for line in (FIXTURES / "shapes.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        output, pads = row.pop("output", None), row.pop("pads", None)
        if row.pop("error", False):
            with pytest.raises(UsageError, match=f"{row['convention']} rejects this layer"):
                window_shape(**row)
        else:
            result = window_shape(**row)
            assert list(result.output) == output, line
            assert pads is None or list(map(list, result.pads)) == pads, line


def test_without_an_input_there_is_a_formula_a_table_and_a_tip(cli):
    code, out, err = cli("shapes", "--kernel", 3, "--stride", 2)
    assert code == 0
    assert "out = floor((in - 3) / 2) + 1" in out
    assert ["224", "111", "0", "1"] in [line.split() for line in out.splitlines()]
    assert "--padding 1" in err
    assert "224 -> 112" in err


@pytest.mark.parametrize("sizes", ["9,12", "9x12", "9X12", "(9, 12)", "[9 12]"])
def test_lists_and_choices_as_people_type_them(cli, sizes):
    typed = ["--input", sizes, "--padding", "SAME", "--convention", "TensorFlow", "--op", "MaxPool"]
    result = json.loads(cli("shapes", "--kernel", 4, "--stride", 2, *typed, "--json").out)
    assert (result["output"], result["pads"]) == ([5, 6], [[1, 2], [1, 1]])


@pytest.mark.parametrize(
    ("extra", "shape"), [("", [8, 6, 7]), ("--batch 2", [2, 8, 6, 7]), ("--batch 2 --layout NHWC", [2, 6, 7, 8])]
)
def test_the_full_shape(cli, extra, shape):
    assert report(cli, f"--kernel 3 --input 8x9 --channels 8 {extra}")["shape"] == shape


def test_a_poolings_stride_defaults_as_in_its_framework(cli):
    assert report(cli, "--op maxpool --kernel 2 --input 8")["output"] == [4]
    assert report(cli, "--op maxpool --kernel 2 --input 8 --convention onnx")["output"] == [7]


def test_keras_tells_an_output_padding_of_zero_from_none(cli):
    layer = "--op deconv --convention tensorflow --input 4 --kernel 3 --stride 2 --padding same"
    assert report(cli, layer)["output"] == [8]
    assert report(cli, f"{layer} --output-padding 0")["output"] == [7]


def test_notes_name_unread_cells_and_conventions_that_differ(cli):
    notes = " ".join(report(cli, "--op maxpool --kernel 2 --stride 3 --ceil --input 6x5")["notes"])
    assert "No window reads 2 of the 6 rows or 1 of the 5 columns" in notes
    assert "caffe, bigdl, bigdl-dnn give 3x2" in notes
    assert "tensorflow rejects it" in notes


def test_all_conventions_side_by_side(cli):
    layer = "--op maxpool --kernel 1 --stride 2 --ceil --convention all"
    result = report(cli, f"{layer} --input 6")
    outputs = {answer["convention"]: answer["output"] for answer in result["answers"]}
    assert outputs == {"torch": [3], "onnx": [3], "tensorflow": None, "caffe": [4], "bigdl": [4], "bigdl-dnn": [3]}
    assert result["output"] is None
    assert "tensorflow: there is no ceil mode" in cli("shapes", *layer.split(), "--input", 6).out
    rows = [line.split() for line in cli("shapes", *layer.split()).out.splitlines()]
    assert ["224", "112", "112", "-", "113", "113", "112"] in rows


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "--kernel 3"),
        ("--kernel 0", "--kernel must be at least 1"),
        ("--kernel 3.5", "whole numbers"),
        ("--kernel 99999999999", "at most"),
        ("--kernel 3 --padding -1", "--padding must be at least 0"),
        ("--kernel 3 --padding sam", "Did you mean same?"),
        ("--kernel 3 --convention pytorch", "Did you mean torch?"),
        ("--kernel 3,3 --input 8,8,8", "--kernel has 2"),
        ("--kernel 3 --input 1,3,224,224", "--channels"),
        ("--kernel 3 --input-shape 1,3,224,224", "--input 224,224"),
        ("model.pth --kernel 3", "--input-shape"),
        ("--kernel 3 --batch 2", "--channels"),
        ("--kernel 3 --output-padding 1", "--op deconv"),
        ("--kernel 3 --ceil", "only pooling"),
        ("--kernel 3 --op avgpool --dilation 2", "no dilation"),
        ("--kernel 5 --input 4", "spans 5 cells, but the input has 4"),
        ("--kernel 3 --stride 2 --padding same", "onnx, tensorflow, bigdl, bigdl-dnn give 112"),
    ],
)
def test_bad_input_says_why(cli, line, words):
    code, out, err = cli("shapes", *line.split())
    assert (code, out) == (2, "")
    assert words in err


def test_one_layer_needs_no_heavy_import():
    script = (
        "import sys; from nnconvert._cli.app import run; run(['shapes', '--kernel', '3']);"
        "print(sorted({'numpy', 'torch', 'onnx', 'rich'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
