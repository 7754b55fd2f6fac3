import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.cases import Case


@pytest.fixture
def save(tmp_path):
    def run(factor=1.0):
        state = {f"block{i}.weight": np.full((8, 8), 0.5, np.float32) for i in range(4)}
        state["block2.weight"] *= factor
        save_file(state, tmp_path / "model.safetensors")
        return "model.safetensors"

    return run


@pytest.mark.parametrize(("factor", "code", "strict_code"), [(1, 0, 0), (100, 0, 1), (math.nan, 1, 1)])
def test_errors_exit_1_and_warnings_too_when_strict(cli, save, factor, code, strict_code):
    assert cli("scaling", save(factor)).code == code
    assert cli("scaling", save(factor), "--strict").code == strict_code


def test_a_finding_says_which_layer_how_far_and_against_what(cli, save):
    assert cli("scaling", save(100)).out.splitlines()[-2:] == [
        "warning: block2.weight: about 100x larger than the same layer in 3 other blocks (rms 50 against 0.5)",
        "1 warning in 4 layers (4 tensors)",
    ]


def test_a_file_that_records_no_scales_is_not_called_unscaled(cli, save):
    assert cli("scaling", save()).out.startswith("Layerwise scaled: not recorded")
    assert "protobuf" in cli("scaling", Case("bigdl/scale-set-on-container").file).out


def test_scaled_layers_are_listed(cli):
    rows = [line.split() for line in cli("scaling", Case("bigdl/java-frozen").file).out.splitlines()]
    assert ["fc1", "Linear", "frozen", "frozen"] in rows


def test_layers_lists_the_chosen_tensors(cli, save):
    rows = [line.split() for line in cli("scaling", save(-2), "--layers", "--match", "block[12]*").out.splitlines()]
    assert rows[4:6] == [["block1.weight", "0.5", "0.5", "0.5"], ["block2.weight", "-1", "1", "1"]]


def test_json_stays_strict_with_nan(cli, save):
    report = json.loads(cli("scaling", save(math.nan), "--json").out, parse_constant=pytest.fail)
    assert report["layers"][2]["statistics"]["weight"]["mean"] == "NaN"
    assert [(f["tensor"], f["severity"], f["kind"]) for f in report["findings"]] == [("block2.weight", "error", "nan")]


def test_activations_list_each_layer_of_a_torch7_model(cli):
    case = Case("torch7/lenet-tanh-logsoftmax")
    shape = ",".join(map(str, case.arrays("input")[0].shape))
    lines = cli("scaling", case.file, "--activations", "--input-shape", shape).out.splitlines()
    assert sum("█" in line for line in lines) == len(case.facts["layers"])
