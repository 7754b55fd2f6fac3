"""An argument in a suggested command reaches the program as it was, and nothing in it runs."""

import json
import random
import re
import shlex
from types import SimpleNamespace

import pytest

from nnconvert import _wording
from nnconvert._wording import args_flag, quoted


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(_wording, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delenv("MSYSTEM", raising=False)


def as_the_c_runtime_reads(line):
    """By Microsoft's rules for the arguments of a C program."""
    arguments, is_quoted = [""], False
    while line:
        if escape := re.match(r'(\\+)"', line):
            pairs, odd = divmod(len(escape[1]), 2)
            text, used = "\\" * pairs + '"' * odd, 2 * (pairs + odd)
        elif is_quoted and line.startswith('""'):
            text, used = '"', 2
        elif line[0] == '"':
            text, used, is_quoted = "", 1, not is_quoted
        elif line[0] == " " and not is_quoted:
            text, used, arguments = "", 1, [*arguments, ""]
        else:
            text, used = line[0], 1
        arguments[-1], line = arguments[-1] + text, line[used:]
    return arguments


def texts(alphabet):
    chance = random.Random(0)
    return ["".join(chance.choices(alphabet, k=chance.randrange(8))) for _ in range(2000)]


def test_usual_arguments_on_windows(windows):
    assert quoted(r"C:\runs\net.py:Net") == r"C:\runs\net.py:Net"
    assert quoted(r"\\wsl$\my models\a.pth") == r'"\\wsl$\my models\a.pth"'
    assert args_flag({"width": 8}) == '--args "{""width"": 8}"'


def test_windows_passes_an_argument_on_and_cmd_sees_no_operator(windows):
    for text in texts("a \\\"'&|<>^;,(){}@#"):
        assert as_the_c_runtime_reads(f"{quoted(text)} next") == [text, "next"]
        assert set(re.sub(r'"[^"]*"', "", quoted(text))) <= set("a\\")


@pytest.mark.parametrize("text", ["$(calc)", "$env:PATH", "${x}", "%PATH%", "a`nb", "\u201d; calc"])
def test_windows_expands_nothing_and_json_keeps_its_meaning(windows, text):
    assert not re.search("[$`\u201d]|%.*%", quoted(text))
    assert json.loads(as_the_c_runtime_reads(args_flag([text]))[1]) == [text]


def test_git_bash_takes_posix_quotes(windows, monkeypatch):
    monkeypatch.setenv("MSYSTEM", "MINGW64")
    for text in texts("a \\\"'$`&"):
        assert shlex.split(quoted(text)) == [text]
