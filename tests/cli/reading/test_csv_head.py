import pytest

from sparktrain.cli.reading.csv_head import Wanted, examine
from sparktrain.errors import DataError

WANTED = Wanted(columns=["size", "Größe"])


@pytest.mark.parametrize(
    ("text", "separator", "rows", "positions"),
    [
        ("size,Größe\n1,2\n", ",", 1, (0, 1)),
        ('"GRÖSSE " ; "a, b, c, d"; Size\n1,5;x;2,5\n', ";", 1, (2, 0)),
        ("Sizes, by size\n\nsize|Gro\u0308ße\n1|2\n", "|", 2, (0, 1)),
        ("sep=\t\rSize\tsize\tGröße\r1\t2\t3", "\t", 2, (1, 2)),
    ],
)
def test_the_header_is_the_first_row_with_every_wanted_column(text, separator, rows, positions):
    head = examine("f.csv", text.encode(), WANTED)
    assert (head.layout.separator, len(head.not_data), head.layout.positions) == (separator, rows, positions)


@pytest.mark.parametrize(
    ("text", "width"),
    [("size,Größe\n1,2,\n3,4,\n", 3), ("size,Größe,\n1,2\n3,4\n", 2), ("size,Größe\n1,5,2\n3,5,4\n", 2)],
)
def test_rows_may_differ_from_the_header_only_by_a_separator_at_the_end(text, width):
    assert examine("f.csv", text.encode(), WANTED).layout.width == width


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "f.csv is empty"),
        ("sise;Größe\n1;2\n".encode(), r"no column 'size'; it has 'sise', 'Größe'.\nDid you mean 'sise'\?"),
        (b"Report\n\nsizes;height\n1,5;2\n", r"no column 'size'; it has 'sizes', 'height'.\nDid you mean 'sizes'\?"),
        ("size,Größe\n1,2\n".encode("cp1252"), "not UTF-8.*--csv-encoding"),
        ("size Größe\n1 2\n".encode(), "separated by commas, semicolons"),
        (b"\0" * 512, "It holds NUL bytes"),
        (b"SQLite format 3\0\x10\0\x01", "no header. It holds NUL bytes"),
        (b"a\0\nb\0\n", "NUL bytes.*not UTF-16-LE text"),
        (b"1.5,2\n3,4\n", "it has '1.5', '2'.\nIf the file has no header"),
        ("size,size,Größe\n1,2,3\n".encode(), "2 columns named 'size'"),
        ("1,2\nsize,Größe\n3,4\n".encode(), "line 1, looks like data, but the header is on line 2"),
    ],
)
def test_a_file_without_a_usable_header_is_refused_with_the_cause(content, message):
    with pytest.raises(DataError, match=message):
        examine("f.csv", content, WANTED)
