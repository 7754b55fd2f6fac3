import pytest

from nnconvert._errors import UnreadableError
from nnconvert._formats.number_table import read_rows


def read(tmp_path, data):
    path, notes = tmp_path / "table.txt", []
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row for _, row in read_rows(path, notes)], notes


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3e2\n4 5 6\n",
        "  1.5   -2  300\r4 5 6",
        "\ufeff1.5,-2,300\r\n\r\n,,\r\n4, 5, 6,\r\n",
        "1.5\t-2\t300\n4\t5\t6\t\n",
        "sep=;\n1,5;-2;300,000\n4;5;6\n",
        "1,5\t-2\t300\n4\t5\t6\n",
        '"a","b","c"\n"1,5","-2","300"\n"4","5","6"\n',
        "Experiment 3\n\nx y z\n1.5 -2 300 # first\n# a comment\n4 5 6\n",
        "größe,b,c\n1.5,-2,300\n4,5,6\n".encode("latin-1"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text)[0] == [[1.5, -2, 300], [4, 5, 6]]


def test_a_skipped_or_doubtful_heading_gets_a_note(tmp_path):
    assert "line 1, 2" in read(tmp_path, "Title\na,b\n1,2\n")[1][0]
    assert "column numbers" in read(tmp_path, "0,1,2\n4,5,6\n")[1][0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 2 3\n4 five 6\n", "line 2, column 2: 'five'"),
        ("1 2 O\n4 5 6\n", "line 1, column 3: 'O'"),
        ("1,2\n#DIV/0!,4\n", "line 2, column 1: '#DIV/0!'"),
        ("1,,3\n", "line 1, column 2: an empty cell"),
        ("1 2\ntotal sum\n", "line 2"),
        ("1,234\t5\n", "decimals or thousands"),
        ("a,b\n", "no row of numbers"),
        ("1 2\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_what_is_in_doubt_is_named(tmp_path, text, words):
    with pytest.raises(UnreadableError, match=words):
        read(tmp_path, text)
