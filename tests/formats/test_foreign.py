import re

import pytest

from tests.support.cases import cases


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
        (b"\n" * 2000 + b"<center><h1>502 Bad Gateway</h1></center>", "HTML"),
        ("<!DOCTYPE html>".encode("utf-16"), "HTML"),
        ("PK\3\4\0\0".encode("utf-16"), "UTF-16 text"),
        (b'{"timestamp": 1, "status": 404}', "JSON error"),
        (b"\x08\x01\x12\xd4\x9c\x02\n\xa1\x0b\x12\xf0\x0a\n\x44\n\x05AddV2" + bytes(50), "SavedModel"),
        (b"\x81\xa6params\x81\xa4bias\xc7\x20\x01\x93\x91\x04\xa7float32\xc4\x10" + bytes(16), "Flax"),
        (b"\xff" * 8 + b'{"w": {}}', "too many bytes in a header"),
        (b"PK\3", "cut off"),
        (b"1\n2\n3\n", "text file"),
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
