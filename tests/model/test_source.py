import pytest

from nnconvert._errors import UnreadableError
from nnconvert._model.source import Source


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model" / "data").mkdir(parents=True)
    for name in ("model/index", "model/data/0", "outside"):
        (tmp_path / name).write_text(name)
    (tmp_path / "model" / "link").symlink_to(tmp_path / "outside")
    return Source(tmp_path / "model" / "index")


@pytest.mark.parametrize("name", ["data/0", "data\\0", "./data/0"])
def test_a_sibling_is_found_with_either_separator(model, name):
    assert model.sibling(name).head == b"model/data/0"


@pytest.mark.parametrize("name", ["../outside", "..\\outside", "/outside", "C:outside", "a\0b", "link"])
def test_a_sibling_may_not_leave_the_folder(model, name):
    with pytest.raises(UnreadableError, match="outside the model's folder"):
        model.sibling(name)


def test_a_missing_file_fails_only_when_it_is_read(model):
    missing = model.sibling("missing")
    assert not missing.is_file()
    with pytest.raises(UnreadableError, match="no such file"):
        missing.read(0, 1)


def test_siblings_stay_put_when_the_working_folder_changes(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = Source(model.path.relative_to(tmp_path))
    monkeypatch.chdir(tmp_path / "model" / "data")
    assert [entry.name for entry in relative.parent.entries()] == ["data", "index", "link"]
    assert relative.sibling("data/0").local_path() == tmp_path / "model" / "data" / "0"
