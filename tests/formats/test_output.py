import errno
from pathlib import Path

import pytest

from nnconvert._errors import OutputError
from nnconvert._formats.write.output import staged_file, staged_folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), OutputError)]
)
def test_a_failed_write_leaves_no_trace(tmp_path, failure, seen):
    with pytest.raises(seen), staged_file(tmp_path / "new" / "folder" / "out", force=False) as path:
        path.write_text("half")
        raise failure
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing_rename", range(7))
def test_an_interrupted_commit_puts_the_earlier_files_back(tmp_path, monkeypatch, failing_rename):
    earlier = {"a": "old a", "b": "old b", "stale": "old"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    replace, calls = Path.replace, iter(range(100))

    def interrupted_once(source, target):
        if next(calls) == failing_rename:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted_once)
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path, force=True) as stage:
        stage.path("stale")
        for name in "abc":
            stage.path(name).write_text("new")
    assert contents(tmp_path) == earlier


def test_an_existing_file_needs_force_and_an_input_is_never_replaced(tmp_path):
    model, link = tmp_path / "model", tmp_path / "link"
    model.write_text("model")
    link.symlink_to(model)
    with pytest.raises(OutputError, match="--force"), staged_file(model, force=False):
        pass
    with pytest.raises(OutputError, match="never replaced"), staged_file(model, force=True, inputs=[link]):
        pass
    with staged_file(model, force=True) as path:
        path.write_text("new")
    assert contents(tmp_path) == {"model": "new", "link": "new"}
