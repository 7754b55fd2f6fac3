import io
import re
import sys

import pytest
import torch

from nnconvert._cli import terminal
from nnconvert._cli.terminal import Styled


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_screen(monkeypatch):
    """Returns what a function prints on a terminal of 40 columns."""
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def shown(action):
        screen = Screen()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen)
            patch.setattr(sys, "stderr", screen)
            action()
        return screen.getvalue()

    return shown


def test_colour_is_ours_alone_and_no_color_turns_it_off(on_screen, monkeypatch):
    def show():
        terminal.print_lines([Styled("\x1b[2J[red]name", "bold")])

    assert on_screen(show) == "\x1b[1m\\x1b[2J[red]name\x1b[0m\n"
    monkeypatch.setenv("NO_COLOR", "1")
    assert on_screen(show) == "\\x1b[2J[red]name\n"


def test_prose_breaks_between_words_and_a_command_stays_whole(on_screen, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    prose, command = "several words " * 8, "nnconvert export a-long-name.pth --onnx --trust-code"
    *lines, last = on_screen(lambda: terminal.print_error(f"{prose}\n  {command}")).splitlines()
    assert max(map(len, lines)) <= 40
    assert " ".join(lines).split() == ["error:", *prose.split()]
    assert last.strip() == command


def test_a_table_aligns_wide_characters_and_fits_the_screen(on_screen):
    rows = [["模型", "x" * 60, "1"], ["model", "y", "22"]]
    text = re.sub(r"\x1b\[\d*m", "", on_screen(lambda: terminal.print_lines(terminal.table(rows, "<<>", shrink=1))))
    assert text.splitlines() == [f"模型   {'x' * 28}…   1", f"model  y{' ' * 28}  22"]


def test_long_work_shows_a_bar_and_leaves_stdout_alone(on_screen, monkeypatch):
    monkeypatch.setattr(terminal, "_PROGRESS_DELAY_SECONDS", -1)

    def work():
        stdout = sys.stdout
        with terminal.progress_bar("Working") as progress:
            progress(1, 2)
            assert sys.stdout is stdout

    assert "Working" in on_screen(work)


def test_a_name_from_a_file_starts_no_line_of_an_error(cli):
    torch.save({"a\n  rm -r x": torch.ones(1)}, "m.pth")
    assert len(cli("inspect", "m.pth", "--match", "b").err.splitlines()) == 1
