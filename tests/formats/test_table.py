from contextlib import suppress
from importlib import import_module

import pytest

from nnconvert._errors import NnconvertError, UsageError
from nnconvert._formats import detect
from nnconvert._formats.table import COMPANIONS, FORMATS, Format
from nnconvert._model.source import Source
from tests.support.cases import FIXTURES


def matching(path, sign):
    found = []
    for row in FORMATS:
        with suppress(NnconvertError):
            if row.sign == sign and import_module(f"nnconvert._formats.{row.reader}").matches(Source(path)):
                found.append(row.reader)
    return found


@pytest.mark.parametrize("sign", ["magic", "container", "none"])
def test_no_two_rows_match_one_fixture(sign):
    files = [path for path in FIXTURES.rglob("*") if path.is_file() and path.stat().st_size]
    found = {path: matching(path, sign) for path in files}
    assert {path: readers for path, readers in found.items() if len(readers) > 1} == {}


@pytest.mark.parametrize("mark", [b"\x80\x02", b"\x80\x04", b"PK\x03\x04", b"}q\x01"])
def test_a_header_length_that_spells_a_pytorch_mark_is_still_safetensors(tmp_path, mark):
    (tmp_path / "m.pth").write_bytes(mark.ljust(8, b"\0") + b'{"w": {}}')
    assert matching(tmp_path / "m.pth", "magic") == ["safetensors"]


def test_every_companion_has_a_name():
    assert {flag for row in FORMATS for flag in row.companions} == set(COMPANIONS)


def test_a_new_row_is_named_where_its_companion_does_not_fit(tmp_path, monkeypatch):
    rows = [Format(title, "gguf", "magic", companions=("labels",)) for title in ("One", "Two")]
    monkeypatch.setattr(detect, "FORMATS", rows)
    monkeypatch.setitem(COMPANIONS, "labels", "label file")
    with pytest.raises(UsageError, match="--labels names a One or Two model's label file"):
        detect.read_contents(FIXTURES / "demo" / "model.pth", labels=tmp_path / "labels")
