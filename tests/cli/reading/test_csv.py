"""CSV as people save it. Each read costs Spark jobs, so the files that should work share a folder."""

import gzip
import json
import re

import pandas as pd
import pytest

from sparktrain.cli.reading import Wanted, csv_files, read_files
from sparktrain.errors import DataError

pytestmark = pytest.mark.slow

CLEAN = '@,id,price,city\n#,9007199254740993,1234.5,Zürich\n#,-2,0.25,"a, ""b"""\n#,3,-7,007\n'
ROWS = [(9007199254740993, 1234.5, "Zürich"), (-2, 0.25, 'a, "b"'), (3, -7.0, "007")]
GERMAN = '@;id;price;city\n#;9007199254740993;1.234,5;Zürich\n#;-2;0,25;"a, ""b"""\n#;3;-7;007\n'
TABS = '@\tid\tprice\tcity\t\n#\t9007199254740993\t1234.5\tZürich\t\n#\t-2\t.25\t"a, ""b"""\t\n#\t3\t-7.\t007\t\n'
LINES = CLEAN.splitlines()

# In each, @ stands for the name of a column that tells the files apart, and # for its value.
SAVED = {
    "clean.csv": CLEAN,
    "windows [copy 2] é.CSV": "\ufeff" + CLEAN.replace("@", '"@"').replace("\n", "\r\n"),
    "old mac.csv": CLEAN.replace("\n", "\r").rstrip(),
    "empty rows.csv": "\n" + CLEAN.replace("\n#,3", "\n\n  \n,,,\n#,3") + ",,,\n\n",
    "title.csv": 'Sales, by city\n"Exported:",2026,,,,,by me\n\n' + CLEAN,
    "header twice.csv": "\n".join([*LINES[:2], LINES[0], *LINES[2:]]),
    "padded.csv": CLEAN.replace("id,price,city", ' ID ,"Price ",\tCITY').replace(',"a', ', "a').replace("-7", " -7 "),
    "spelled.csv": CLEAN.replace("1234.5", '"1,234.5"').replace("0.25", "2.5E-1").replace("993", "993.0"),
    "typeset.csv": CLEAN.replace("1234.5", "1\u202f234.5").replace("-", "\u2212"),
    "padded with NUL.csv": CLEAN + "\0" * 20,
    "zipped.csv.gz": CLEAN,
    "in/a/subfolder.csv": CLEAN,
    "from spark.csv": CLEAN.replace('""b""', r"\"b\""),
    "german.csv": GERMAN,
    "sep line.csv": "sep=;\n" + GERMAN.replace("1.234", "1\u00a0234"),
    "utf-16.txt": TABS.replace("\n", "\r\n"),
    "unquoted.tsv": TABS.replace('"a, ""b"""', 'a, "b"').replace("\t\n", '\t"No end\n').replace('"No end', "x", 1),
    "reordered.csv": '\ufeff"city",note,price,id,@\r\nZürich,"two\n1,2,3,4",1234.5,9007199254740993,#\r\n'
    '"a, ""b""",5" pipe,0.25,-2,#\n007,6" pipe,-7,3,#\r\n',
}


def read(spark, path, columns=("a", "b"), **options):
    return read_files(spark, str(path), Wanted(columns=columns, **options))


def test_files_as_people_save_them_give_the_clean_files_rows(spark, tmp_path):
    for number, (name, text) in enumerate(SAVED.items()):
        content = text.replace("@", "file").replace("#", str(number)).encode("utf-16" if "16" in name else "utf-8")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (tmp_path / "_SUCCESS").write_text("not data")
    (tmp_path / "a part with no rows.csv").touch()

    frame = read(spark, tmp_path, ["file", "id", "price", "city"], text={"city"})

    found = {name: [] for name in SAVED}
    for number, *row in frame.collect():
        found[list(SAVED)[number]].append(tuple(row))
    assert found == dict.fromkeys(SAVED, ROWS)
    assert [kind for _, kind in frame.dtypes] == ["bigint", "bigint", "double", "string"]


def test_a_number_has_one_value_under_each_decimal_mark_or_none(spark):
    cases = {
        "1,234": (1234, 1.234),
        "1.234": (1.234, 1234),
        "0,123": (None, 0.123),
        "1,234,567": (1234567, None),
        "-1.234,50": (None, -1234.5),
        "1'234.5": (1234.5, None),
        "+1e3": (1000, 1000),
        "TRUE": (1, 1),
        "false": (0, 0),
        **dict.fromkeys(["", "-", "1d", "0x10", "NaN", "inf", "12 kg", "(5)", "5-", "1 2", "1.2.3"], (None, None)),
    }
    frame = spark.createDataFrame([[text] for text in cases], "cell string").coalesce(1)
    values = [csv_files.digits(frame.cell, mark).cast("double") for mark in ".,"]
    assert {text: (point, comma) for text, point, comma in frame.select("cell", *values).collect()} == cases


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('T\n\na,b,c\n1,2,"x\ny"\n3,n/a,z\n', r"f.csv, line 6: column 'b' holds 'n/a', which is not a number"),
        ("a,b,c\n1,2,\n3,4,\n1,5,2,\n", r"line 4: the row '1,5,2,' has more or fewer cells than the header"),
        ("a,b,c\n1,2,3\n1,3\n4,5,6\n", r"line 3: the row '1,3' has more or fewer cells"),
        ("a,b,c\n1,,3\n1,2,3\n", r"line 2: column 'b' is empty.\nFill it in, or pass --handle-invalid skip"),
        ("a,b\n1,\n2,red\n4,blue\n", r"holds 'red'.*\nWrite plain numbers.*StringLookup.$"),
        ("a;b\n1.234;2\n", r"line 2: column 'a' holds '1.234', which may have decimals or thousands.\n.*--csv-decimal"),
        ('a,b\n"1,234",2\n', r"holds '1,234', which may have decimals or thousands"),
        ("a;b\n1.5;1\n2,5;1\n", r"line 3: .* '2,5', which is not a number with the decimal mark '.'"),
        ("a,b\n9007199254740993,1\n9.0072E+15,1\n", "line 2: .* would be rounded, since the column has fractions"),
        ("a,b\n9223372036854775808,1\n", "does not fit a signed 64-bit integer"),
        ('a,b,c\n1,2,"x\n3,4,y\n', "line 2: a quote is not closed"),
        ('a,b,c\n1,2,ok\n1,2,"x\n3,4,"y"\n', "line 3: a quote is not closed"),
        ('a,b,c\n1,2,"x\n3,4,y\n5,6,"z\n', "f.csv.*\nA quote does not end with its cell"),
        ("c,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "line 4: the last row, 'Total,4,6', looks like a row of totals"),
        ("a,b\n1,2\n3,4\x005\n6,7\n", r"line 3: column 'b' holds '4\\x005'"),
        ("a,b\n1,2\n3,4\x005,6\n7,8\n", r"line 3: the row '3,4\\x005,6' has more"),
        ("c,a,b\nx,1,2\ny,3,4\nTotal (2 rows),4,6\n", "looks like a row of totals"),
        ("c,a,b\nx,1,2\nSubtotal,1,2\ny,3,4\n", "line 3: the row 'Subtotal,1,2' looks like a subtotal"),
        ("a,b\n", "has a header, but no rows"),
    ],
)
def test_what_could_be_misread_is_named_with_its_line(spark, tmp_path, text, message):
    (tmp_path / "f.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read(spark, tmp_path / "f.csv")


def test_options_settle_what_a_file_cannot_say(spark, tmp_path):
    (tmp_path / "f.csv").write_bytes("a;b\n1.234;5 €\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"line 2: column 'b' holds .*, read as .*\n.*--csv-encoding"):
        read(spark, tmp_path, text={"b"}, decimal=",", skip=True)
    assert read(spark, tmp_path, text={"b"}, decimal=",", encoding="windows-1252").collect() == [(1234, "5 €")]


def test_a_byte_that_is_not_utf_8_beyond_the_head_is_not_trained_as_a_lost_character(spark, tmp_path):
    (tmp_path / "f.csv").write_bytes(b"a,b\n" + b"1,%s\n" % (b"x" * 999) * 300 + "2,Zürich\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"line 302: column 'b' holds .*, read as utf_8.\n.*--csv-encoding"):
        read(spark, tmp_path, text={"b"})


def test_an_older_encoding_needs_no_name_while_the_cells_that_are_used_do_not_depend_on_it(spark, tmp_path):
    (tmp_path / "1.csv").write_bytes("a;b;Stück\n1\u00a0234,5;x;Müller\n".encode("cp1252"))
    (tmp_path / "2.csv").write_bytes("名前,a,b\n予定表のポイント,2,y\n".encode("cp932"))
    assert sorted(read(spark, tmp_path, text={"b"}).collect()) == [(2, "y"), (1234.5, "x")]


def test_texts_that_start_with_a_quote_are_read_as_they_were_written(spark, tmp_path):
    texts = ['"Yes," she said', '"No end', '"Whole"', 'an end"', "plain"]
    (tmp_path / "plain.tsv").write_text("b\ta\n" + "".join(f"{text}\t0\n" for text in texts))
    texts += ["two\n\tlines", json.dumps({"key": 'a "b"'})]
    pd.DataFrame({"a": 1, "b": texts}).to_csv(tmp_path / "pandas.tsv", sep="\t")
    frame = spark.createDataFrame([(2, text) for text in texts], "a int, b string").coalesce(1)
    frame.write.csv(str(tmp_path / "spark"), header=True)
    expected = [(number, text) for number, count in enumerate([5, 7, 7]) for text in texts[:count]]
    assert sorted(read(spark, tmp_path, text={"b"}).collect()) == sorted(expected)


def test_partitions_give_columns_and_notes_beside_them_are_named(spark, tmp_path, caplog):
    for name in ("zip=01234/sold=true/0.csv", "zip=a%2Fb c/sold=false/0.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("a,c\n1.5,x\n")
    (tmp_path / "late.txt").write_text("sold,zip,a\n1,007,2\n")
    (tmp_path / "README").write_text("| zip | sold | a |\n")
    (tmp_path / "about.txt").write_text("Sales of 2026, by place.\n")
    frame = read(spark, tmp_path, ["zip", "sold", "a"], text={"zip"})
    assert sorted(frame.collect()) == [("007", 1, 2), ("01234", 1, 1.5), ("a/b c", 0, 1.5)]
    assert re.search("Reading 3 of 5 files.*README, .*about.txt", caplog.text)


def test_another_column_can_prove_the_decimal_mark(spark, tmp_path):
    (tmp_path / "f.csv").write_text('a,b\n"3,129",2.5\n')
    assert read(spark, tmp_path).collect() == [(3129, 2.5)]


def test_rows_to_skip_become_nulls_and_the_first_is_logged(spark, tmp_path, caplog):
    (tmp_path / "f.csv").write_text("c,a,b\nTotal,9223372036854775807,1.234\nx,1,5,2\ny,?,2\n")
    assert read(spark, tmp_path, skip=True).collect() == [(2**63 - 1, 1.234), (None, None), (None, 2)]
    assert "line 3: the row 'x,1,5,2' has more" in caplog.text


def test_a_large_file_is_split_among_tasks_and_checked_beyond_its_head(spark, tmp_path, monkeypatch):
    lines = ["Title", "a,b,c", *(f'{row},{row % 7},"x, y"' for row in range(30_000))]
    (tmp_path / "f.csv").write_text("\n".join(lines))
    monkeypatch.setattr(csv_files, "SEARCH_BYTES", 1000)
    spark.conf.set("spark.sql.files.maxPartitionBytes", "200k")
    try:
        frame = read(spark, tmp_path)
        assert frame.rdd.getNumPartitions() > 1
        assert frame.selectExpr("count(*)", "sum(a)").first() == (30_000, sum(range(30_000)))

        (tmp_path / "f.csv").write_text("\n".join([*lines, '1,2,"x\n3,4,y"', "oops,1,z"]))
        with pytest.raises(DataError, match=r"f.csv: column 'a' holds 'oops'"):
            read(spark, tmp_path)
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")
