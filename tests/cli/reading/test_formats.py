import gzip

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest

from sparktrain.cli.reading import Wanted, read_files, read_table
from sparktrain.errors import DataError
from sparktrain.storage import locate

pytestmark = pytest.mark.slow

WANTED = Wanted(columns=["a", "b"])
TABLE = pa.table({"a": [2**62 + 1], "b": [0.5]})
ROW = (2**62 + 1, 0.5)


def rows(spark, uri):
    return sorted(map(tuple, read_files(spark, str(uri), WANTED).collect()))


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.orc.write_table], ids=["parquet", "orc"])
def test_the_format_is_told_by_content_and_no_subfolder_is_missed(spark, tmp_path, write):
    tmp_path /= "owner=me"  # Above the data, so it is no partition.
    for name in ("plain/one", "plain/more/two", "split/day=1/one", "split/day=2/two"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(TABLE, tmp_path / name)
    assert rows(spark, tmp_path / "plain") == [ROW, ROW]
    assert rows(spark, tmp_path / "split") == [(*ROW, 1), (*ROW, 2)]


def test_a_file_beside_partitions_is_read_too(spark, tmp_path):
    (tmp_path / "day=1").mkdir()
    for name in ("day=1/one", "late"):
        pyarrow.parquet.write_table(TABLE, tmp_path / name)
    assert read_files(spark, str(tmp_path), WANTED).orderBy("day").collect() == [(*ROW, None), (*ROW, 1)]


def test_an_unused_column_of_nanoseconds_does_no_harm(spark, tmp_path):
    pyarrow.parquet.write_table(TABLE.append_column("at", pa.array([1], pa.timestamp("ns"))), tmp_path / "one")
    assert read_files(spark, str(tmp_path), WANTED).select("a", "b").collect() == [ROW]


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
        ({"sales": b"PAR1\0 cut short"}, r"(?s)Spark cannot read .*not a Parquet file"),
        ({"sales/1": b"a,b\n1,2", "sales/2": b"PAR1\0"}, "2 is parquet, and .*1 is not"),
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
