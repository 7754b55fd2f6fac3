import re
import shlex
import shutil
from pathlib import Path

import pytest

from nnconvert import _limits
from nnconvert._cli.app import COMMANDS
from tests.generators import command_reference
from tests.support.cases import FIXTURES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def demo(cli, tmp_path):
    shutil.copytree(FIXTURES / "demo", tmp_path, dirs_exist_ok=True)


def test_the_python_examples_run(demo):
    blocks, scope = code_blocks("docs/python.md", "python"), {}
    assert blocks
    for block in blocks:
        exec(block, scope)


def test_the_readme_commands_run(cli, demo):
    lines = [line for block in code_blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("nnconvert ")]
    assert {arguments[0] for arguments in commands} >= set(COMMANDS)
    for arguments in commands:
        assert cli(*arguments).code == (1 if arguments[0] == "diff" else 0), arguments


def test_the_command_reference_is_current():
    assert command_reference.PAGE.read_text("utf-8") == command_reference.page(), "run `make docs`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(cli, command):
    assert f"Example: nnconvert {command}" in cli(command, "--help").out


def test_every_limit_is_documented():
    page = (ROOT / "docs" / "formats.md").read_text("utf-8")
    limits = [value for value in vars(_limits).values() if isinstance(value, _limits.Limit)]
    assert [limit for limit in limits if f"| {limit.most:,} | {limit.what} |" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
