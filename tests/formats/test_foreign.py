import re

import pytest

from tests.cases import cases


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (bytes(4096), "zero bytes"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 1\r\n", "git lfs pull"),
        (b"\n\n<HTML><body>404</body></HTML>", "HTML"),
        (b"\xef\xbb\xbf<!DOCTYPE html>", "HTML"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "error message"),
        (b'{"error":"Invalid username or password."}', "JSON error"),
        (b'{\n  "hidden_size": 8\n}', "no weights"),
        (b"Entry not found", "text file.*Entry not found"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "PNG image"),
        (bytes(range(200, 256)) + bytes(range(9)), "no model format.*c8 c9"),
    ],
)
def test_a_wrong_file_is_told_what_it_is(cli, tmp_path, content, words):
    (tmp_path / "model.pth").write_bytes(content)
    code, out, err = cli("inspect", "model.pth")
    assert (code, out) == (2, "")
    assert re.search(words, err)


@pytest.mark.parametrize("case", cases(having="refuse"))
def test_recorded_refusals(cli, tmp_path, case):
    code, _, err = cli("export", case.file, "-o", "out.safetensors")
    assert code == 2
    assert any(word.lower() in err.replace(str(case.file), "").lower() for word in case.facts["message"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "words"),
    [([], "empty"), (["config.json"], "no model file"), (["a.pth", "b.pth"], "several models: a.pth, b.pth")],
)
def test_a_folder_without_one_model(cli, tmp_path, files, words):
    for name in files:
        (tmp_path / name).touch()
    code, _, err = cli("inspect", ".")
    assert code == 2
    assert words in err
