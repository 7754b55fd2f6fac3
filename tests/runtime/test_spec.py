import json
import re

import pytest
from torch import nn

from nnconvert._errors import UsageError
from nnconvert._runtime.spec import build_named, build_spec, build_spec_file

LINEAR = {"class": "torch.nn.Linear", "args": [4, 2]}
SOURCE = """
from torch import nn
print("importing")
class Net(nn.Linear):
    def __init__(self, width=3):
        super().__init__(width, 1)
def broken():
    return 1 / 0
def leaves():
    raise SystemExit(2)
def number():
    return 3
"""


def sequential(*layers):
    return {"class": "torch.nn.Sequential", "args": list(layers)}


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    (tmp_path / "own_net.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # also undoes what the test adds


def test_specs_nest_with_lists_and_names():
    convolution = {"class": "nn.Conv2d", "args": {"in_channels": 1, "out_channels": 2, "kernel_size": [3, 1]}}
    named = {"class": "Sequential", "args": {"act": {"class": "ReLU"}, "fc": LINEAR}}
    wanted = nn.Sequential(nn.Conv2d(1, 2, (3, 1)), nn.Sequential())
    wanted[1].act, wanted[1].fc = nn.ReLU(), nn.Linear(4, 2)
    assert repr(build_spec(sequential(convolution, named), False)) == repr(wanted)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            sequential(LINEAR, {"class": "torch.nn.Relu"}),
            "spec.args[1].class: torch.nn has no module class Relu. Did you mean ReLU?",
        ),
        (
            {"class": "Linear", "args": {"in_feature": 1}},
            "spec.args: Linear has no argument 'in_feature'. Did you mean in_features?",
        ),
        (sequential({"class": "Linear", "args": [1]}), "spec.args[0].args: calling Linear failed: TypeError"),
        (sequential(LINEAR, "ReLU"), "spec.args[1]: a Sequential takes layers"),
        ({"class": "Linear", "arguments": []}, 'spec: unknown key "arguments"'),
        ({"class": "Linear", "args": 3}, "spec.args: expected an object or a list"),
        ({"class": "Linear", "args": {"bias": "false"}}, 'spec.args.bias: "false" is text'),
        ({"class": "MaxPool2d", "args": ["2"]}, 'spec.args[0]: "2" is text'),
        ({"class": 3}, "spec.class: expected a name"),
        ([LINEAR], "a spec is an object"),
    ],
)
def test_a_mistake_names_its_place(spec, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        build_spec(spec, False)


def test_only_torch_nn_classes_are_built_without_trust(own_code, capsys):
    spec = sequential({"class": "own_net.Net", "args": [5]})
    with pytest.raises(UsageError, match="--trust-code"):
        build_spec(spec, False)
    with pytest.raises(UsageError, match="no module class Parameter"):
        build_spec({"class": "torch.nn.Parameter"}, False)
    assert build_spec(spec, True)[0].in_features == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "spec.json").write_text(json.dumps(LINEAR, indent=1), encoding, newline="\r\n")
    assert build_spec_file(tmp_path / "spec.json", False).out_features == 2


@pytest.mark.parametrize("name", ["own_net:Net", "own_net.Net", "own_net.py:Net"])
@pytest.mark.parametrize("args", ['{"width": 7}', "[7]", {"width": 7}])
def test_each_way_to_name_a_class(own_code, capsys, name, args):
    assert build_named(name, args, False).in_features == 7
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("own_net.py:Nett", None, "Did you mean Net?"),
        ("own_net.py", None, "names no class"),
        ("absent.py:Net", None, "there is no file absent.py"),
        ("absent_package:Net", None, "No module named 'absent_package'"),
        ("own_net.py:broken", None, "ZeroDivisionError: division by zero (own_net.py, line 8)"),
        ("own_net.py:leaves", None, "SystemExit"),
        ("own_net.py:number", None, "not a torch.nn.Module"),
        ("own_net.py:Net", "{width: 3}", "--args is not JSON"),
        ("own_net.py:Net", '{"with": 3}', "Did you mean width?"),
    ],
)
def test_a_failure_in_the_users_code_is_one_error(own_code, name, args, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        build_named(name, args, False)
