import gzip
import re

import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest
from pyspark.ml.linalg import Vectors

from sparktrain.cli.reading import Wanted, files, read_files, read_table
from sparktrain.errors import DataError
from sparktrain.storage import locate

pytestmark = pytest.mark.slow

TABLE = pa.table({"a": [2**62 + 1], "b": [0.5]})
ROW = (2**62 + 1, 0.5)
NULL = "__HIVE_DEFAULT_PARTITION__"
PARQUET = TABLE.to_pandas().to_parquet()


def rows(spark, uri, *columns, **options):
    frame = read_files(spark, str(uri), Wanted(columns=columns or ["a", "b"], **options))
    return sorted(map(tuple, frame.collect()), key=str)


def write_parts(folder, parts):
    for name, columns in parts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table(columns), folder / name)


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.orc.write_table], ids=["parquet", "orc"])
def test_the_format_is_told_by_content_and_no_subfolder_is_missed(spark, tmp_path, write):
    tmp_path /= "owner=me"  # Above the data, so it is no partition.
    for name in ("plain/one", "plain/more/two", "split/day=1/one", "split/day=2/two"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(TABLE, tmp_path / name)
    assert rows(spark, tmp_path / "plain") == [ROW, ROW]
    assert rows(spark, tmp_path / "split") == [ROW, ROW]
    assert rows(spark, tmp_path / "split/day=*", "a", "day") == [(ROW[0], 1), (ROW[0], 2)]


def test_a_file_beside_partitions_is_read_too_and_notes_are_named(spark, tmp_path, caplog):
    write_parts(tmp_path, {"day=1/one": TABLE, "day=2/hour=3/one": TABLE, "late": TABLE})
    for name in ("README.md", "schema.json", "notes.txt"):
        (tmp_path / name).write_text("{}")
    assert rows(spark, tmp_path) == [ROW] * 3
    assert re.search("Reading 3 of 6 files.*README.md, .*notes.txt, .*schema.json", caplog.text)
    with pytest.raises(DataError, match=r"late has no column 'day'.*\n.*--handle-invalid skip"):
        rows(spark, tmp_path, "b", "day")
    assert rows(spark, tmp_path, "b", "day", skip=True) == [(0.5, 1), (0.5, 2), (0.5, None)]


def test_a_file_that_spark_would_pass_over_is_an_error(spark, tmp_path):
    write_parts(tmp_path, {"one": TABLE, "_two": TABLE})
    with pytest.raises(DataError, match=r"leave out 1 of 2 files, such as .*_two"):
        files.load(spark, [f"file:{path}" for path in tmp_path.iterdir()], "parquet", "a long", "")


def test_unused_columns_do_no_harm_whatever_their_types(spark, tmp_path):
    odd = [pa.timestamp("ns"), pa.time64("us"), pa.time64("ns"), pa.duration("s")]
    unused = {f"odd{at}": pa.array([1], type_) for at, type_ in enumerate(odd)}
    about = pa.StructArray.from_arrays([unused["odd2"], pa.array([7])], ["at", "size"])
    used = {"a": [ROW[0]], "b": [ROW[1]], "about": about}
    write_parts(tmp_path, {"one": used | unused, "two": used | {"odd0": ["text"]}})
    assert rows(spark, tmp_path, "a", "B", "about.size") == [(*ROW, 7)] * 2
    with pytest.raises(DataError, match=r"one: column 'odd1' holds time64\[us\]"):
        rows(spark, tmp_path, "odd1")


def test_columns_keep_their_values_as_arrow_and_spark_write_them(spark, tmp_path):
    columns = {
        "category": pa.array(pd.Categorical(["x"])),
        "large": pa.array(["é"], pa.large_string()),
        "hash": pa.array([2**64 - 1], pa.uint64()),
        "pixels": pa.array([[255, 0]], pa.list_(pa.uint8(), 2)),
        "nested": pa.array([[[0.5]]], pa.large_list(pa.large_list(pa.float32()))),
        "price": pa.array([3], pa.decimal128(9, 2)),
        "bytes": [b"\xff"],
        "a.b c": [True],
    }
    write_parts(tmp_path, {"arrow": columns})
    assert rows(spark, tmp_path / "arrow", *columns) == [("x", "é", 2**64 - 1, [255, 0], [[0.5]], 3, b"\xff", True)]
    vector = Vectors.sparse(3, {1: 2.0})
    frame = spark.createDataFrame([(vector,)], ["v"]).withMetadata("v", {"ml_attr": {"num_attrs": 3}})
    frame.write.parquet(str(tmp_path / "spark"))
    found = read_files(spark, str(tmp_path / "spark"), Wanted(columns=["v"]))
    assert (found.collect(), found.schema) == ([(vector,)], frame.schema)


def test_parts_may_differ_in_the_types_of_numbers(spark, tmp_path):
    first = {"id": pa.array([1], pa.int32()), "price": [2], "sold": [True], "sizes": [[1]]}
    second = {"sizes": [[0.5]], "sold": [0], "Price": [2.5], "id": [2**62 + 1]}
    write_parts(tmp_path, {"1": first, "2": second, "3": dict.fromkeys(first, pa.nulls(1))})
    assert rows(spark, tmp_path, *first) == [(1, 2, 1, [1]), (2**62 + 1, 2.5, 0, [0.5]), (None,) * 4]

    write_parts(tmp_path, {"3": {"id": [3.0], "price": ["4"]}})
    with pytest.raises(DataError, match=f"2: column 'id' holds {2**62 + 1}, which would be rounded"):
        rows(spark, tmp_path, "id")
    with pytest.raises(DataError, match=r"'price' holds string in .*3, and double in "):
        rows(spark, tmp_path, "price")


def test_partitions_are_typed_as_the_model_needs(spark, tmp_path):
    names = ["name=01234/sold=true/rate=1", "name=7/sold=False/rate=0.5", f"name=a%3Ab/sold=true/rate={NULL}"]
    write_parts(tmp_path, {f"{name}/part": TABLE for name in names})
    found = rows(spark, tmp_path, "name", "sold", "rate", text={"name"})
    assert found == [("01234", True, 1), ("7", False, 0.5), ("a:b", True, None)]


@pytest.mark.parametrize("name", ["", "sales/*.parquet", "sal*", "sales/day=1"])
def test_a_delta_table_is_refused_however_it_is_named(spark, tmp_path, name):
    for folder in ("_delta_log", "day=1"):
        (tmp_path / "sales" / folder).mkdir(parents=True)
    for file in ("sales/0.parquet", "sales/day=1/1.parquet"):
        pyarrow.parquet.write_table(TABLE, tmp_path / file)
    with pytest.raises(DataError, match="sales is a Delta table"):
        rows(spark, tmp_path / name)


def test_a_glob_of_csv_files_on_hdfs(spark, hdfs, tmp_path):
    for name, content in {"1.csv": b"a;b\n1;0,5\n", "2.csv.gz": gzip.compress(b"b,a\n1.5,2\n"), "x": b"x"}.items():
        (tmp_path / name).write_bytes(content)
        locate(f"{hdfs.uri}/my csv/{name}").publish(tmp_path / name)
    assert rows(spark, f"{hdfs.uri}/my csv/*.csv*") == [(1, 0.5), (2, 1.5)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"sails": b"a,b"}, r"There is no .*/sales. Did you mean 'sails'\?"),
        ({"sales": b""}, "holds no data|is empty"),
        ({"sales": b"PK\x03\x04"}, "is an Excel workbook"),
        ({"sales": gzip.compress(b"a,b")}, "its name does not end in .gz"),
        ({"sales/1.csv.gz": b"a,b\n1,2\n"}, "Spark cannot read .*1.csv.gz: "),
        ({"sales": b"PAR1\0 cut short"}, "sales is damaged or was cut short"),
        ({"sales/1": b"a,b\n1,2", "sales/2": PARQUET}, "1 is csv, and .*2 is parquet"),
        ({"sales/1": PARQUET, "sales/2": bytes(99) + PARQUET[99:]}, "sales/2 (is not text|has no column)"),
        ({"sales/1.csv": b"a,b\n1,2", "sales/2.csv": b"3,4"}, "(?s)2.csv has no column 'a'.*with a pattern"),
        ({"sales/1": b"PAR1\0", "sales/_delta_log/0.json": b"{}"}, "is a Delta table"),
    ],
)
def test_files_that_cannot_be_read_get_a_few_lines(spark, tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as caught:
        rows(spark, tmp_path / "sales")
    assert len(str(caught.value).splitlines()) <= 3


@pytest.mark.parametrize(("name", "near"), [("shop_sails", "shop_sales"), ("defualt.shop", "default")])
def test_a_mistyped_table_is_named_with_the_nearest(spark, name, near):
    spark.range(1).createOrReplaceTempView("shop_sales")
    with pytest.raises(DataError, match=f"There is no table {name}.* Did you mean '{near}'"):
        read_table(spark, name)
