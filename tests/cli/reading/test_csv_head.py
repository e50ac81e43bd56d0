import pytest

from sparktrain.cli.reading import Wanted
from sparktrain.cli.reading.csv_files import examine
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
    assert (head.separator, len(head.not_data)) == (separator, rows)
    assert head.columns == tuple(f"_cell{at}" for at in positions)


@pytest.mark.parametrize(
    ("text", "width"),
    [("size,Größe\n1,2,\n3,4,\n", 3), ("size,Größe,\n1,2\n3,4\n", 2), ("size,Größe\n1,5,2\n3,5,4\n", 2)],
)
def test_rows_may_differ_from_the_header_only_by_a_separator_at_the_end(text, width):
    assert examine("f.csv", text.encode(), WANTED).width == width


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n\n", "it has none"),
        ("sise;Größe\n1;2\n".encode(), r"no column 'size'; it has 'sise', 'Größe'. Did you mean 'sise'\?"),
        (b"Report\n\nsizes;height\n1,5;2\n", r"no column 'size'; it has 'sizes', 'height'. Did you mean 'sizes'\?"),
        ("size Größe\n1 2\n".encode(), "between commas, semicolons"),
        (b"\0" * 512, "not text in any known encoding. It may be damaged"),
        (b"SQLite format 3\0\x10\0\x01", "no column 'size'; it has 'SQLite"),
        (b"1.5,2\n3,4\n", "it has '1.5', '2'.\nA row must name the columns"),
        ("size,size,Größe\n1,2,3\n".encode(), "2 columns named 'size'"),
        ("1,2\nsize,Größe\n3,4\n".encode(), r"has data above its header: \['1', '2'\]"),
    ],
)
def test_a_file_without_a_usable_header_is_refused_with_the_cause(content, message):
    with pytest.raises(DataError, match=message):
        examine("f.csv", content, WANTED)
