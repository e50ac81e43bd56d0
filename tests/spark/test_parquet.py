"""Arrays and vectors that tasks read from Parquet themselves. Spark's own reader is the reference."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql

from sparktrain import SparkModel
from sparktrain.errors import DataError
from sparktrain.spark.sources import frames, parquet
from sparktrain.spark.sources.columns import Selection
from sparktrain.spark.sources.parquet import DirectColumns

pytestmark = pytest.mark.slow
reads_directly = pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 15, reason="This Arrow cannot check pages")

WIDTH = 40


def rows(first, count, dtype="float32"):
    return [np.arange(n, n + WIDTH, dtype=dtype) for n in range(first, first + count)]


def write(path, first, count, name="features", values=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {"label": np.arange(first, first + count) % 2, "id": np.arange(first, first + count)}
    table |= {name: rows(first, count) if values is None else values} if name else {}
    pq.write_table(pa.table(table), path, **options)


def direct_of(frame):
    selection = Selection(frame, {("label", None): ["id"], ("features", None): ["features"]})
    return selection, DirectColumns.of(selection)


def to_arrow(frame):
    return pa.Table.from_batches(frame._collect_as_arrow())  # Spark 3.5 has no toArrow.


def assert_reads_as_spark_does(frame):
    selection, direct = direct_of(frame)
    assert list(direct.fields) == [1]
    sent = to_arrow(frame.select(direct.expressions(selection.expressions))).to_batches(max_chunksize=70)
    found = pa.Table.from_batches(list(direct.filled(sent)))
    expected = to_arrow(frame.select(selection.expressions))
    assert len(expected)
    assert [one.to_pylist() for one in found.columns] == [one.to_pylist() for one in expected.columns]


def classifier():
    import keras

    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet") / "my täble 100%"
    write(folder / "day=a b" / "0.parquet", 0, 500, row_group_size=90)
    write(folder / "day=a b" / "1.parquet", 500, 0, values=pa.array([], pa.list_(pa.float32())))
    write(folder / "day=c%3A" / "2.parquet", 500, 200, compression="zstd")
    return str(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.where("id % 7 = 0 or id between 300 and 420"),
        lambda frame: frame.where("id >= 360 and features[0] < 650"),  # Spark leaves out whole row groups.
        lambda frame: frame.where("day = 'c:'").select("id", sql.col("features").alias("x")).toDF("id", "features"),
    ],
)
@reads_directly
def test_a_scan_gives_sparks_rows_in_sparks_order(spark, table, change, monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 8 * WIDTH * 25)
    assert_reads_as_spark_does(change(spark.read.parquet(table)))


@reads_directly
def test_files_of_one_table_may_differ(spark, tmp_path):
    write(tmp_path / "0.parquet", 0, 5, values=rows(0, 5, "float64"))
    write(tmp_path / "1.parquet", 5, 5, name="FEATURES", values=rows(5, 5, "float64"))
    write(tmp_path / "2.parquet", 10, 5, name=None)
    write(tmp_path / "3.parquet", 15, 5)
    write(tmp_path / "4.parquet", 20, 5, values=pa.array(rows(20, 5), pa.list_(pa.float64(), WIDTH)))
    write(tmp_path / "5.parquet", 25, 3, values=pa.array([None, [], [None, 1.0]], pa.large_list(pa.float64())))
    view = getattr(pa, "list_view", pa.list_)(pa.float32())  # Arrow has it from 16 on.
    write(tmp_path / "6.parquet", 28, 4, values=pa.array([[1.0, 2.0], None, [], [None, 3.0]], view))
    frame = spark.read.schema("id long, features array<double>").parquet(*map(str, sorted(tmp_path.iterdir())))
    assert_reads_as_spark_does(frame)


@reads_directly
def test_vectors_and_nested_arrays_as_spark_writes_them(spark, tmp_path):
    vectors = [Vectors.dense(rows(0, 1)[0]), Vectors.sparse(WIDTH, dict.fromkeys(range(30), 2.0))] * 4 + [None]
    spark.createDataFrame(enumerate(vectors), ["id", "features"]).coalesce(1).write.parquet(f"{tmp_path}/vectors")
    frame = spark.read.parquet(f"{tmp_path}/vectors")
    assert_reads_as_spark_does(frame.where("id < 8"))  # PySpark's toArrow fails on a null vector.
    with SparkModel(classifier(), handle_invalid="skip").prepare(frame.withColumn("label", sql.lit(0))) as prepared:
        assert prepared._open().count_rows() == 8
    nested = spark.range(9, numPartitions=1).selectExpr("id", "array_repeat(sequence(id, id + 9), 4) AS features")
    nested.write.parquet(f"{tmp_path}/nested")
    assert_reads_as_spark_does(spark.read.parquet(f"{tmp_path}/nested"))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.withColumn("features", sql.reverse("features")),
        lambda frame: frame.orderBy("label"),
        lambda frame: frame.limit(5),
        lambda frame: frame.where("id < (SELECT max(id) FROM range(9))"),
        lambda frame: frame.union(frame),
        lambda frame: frame.join(frame.select("id"), "id"),
        lambda frame: frame.withColumn("_metadata", sql.lit(1)),
        lambda frame: frame.sparkSession.read.option("ignorecorruptfiles", "true").parquet(*frame.inputFiles()),
        lambda frame: frame.sparkSession.sql("SELECT * FROM {rows}", rows=frame),
    ],
)
def test_any_other_frame_is_left_to_spark(spark, tmp_path, change):
    write(tmp_path / "0.parquet", 0, 20)
    assert not direct_of(change(spark.read.parquet(str(tmp_path))))[1].fields


def test_a_cached_frame_needs_no_files(spark, tmp_path):
    write(tmp_path / "0.parquet", 0, 20)
    frame = spark.read.parquet(str(tmp_path)).cache()
    try:
        assert not direct_of(frame)[1].fields
    finally:
        frame.unpersist()


@reads_directly
def test_shards_and_predictions_are_those_of_sparks_reader(spark, table):
    frame, model = spark.read.parquet(table).where("id % 3 > 0"), SparkModel(classifier())
    other = frame.withColumn("features", sql.slice("features", 1, WIDTH))
    with model.prepare(frame) as direct, model.prepare(other) as converted:
        assert direct._open().store.manifest == converted._open().store.manifest
    predicted = model.predict(frame).select("id", "prediction")
    assert "features" not in predicted._jdf.queryExecution().executedPlan().collectLeaves().head().schema().json()
    ids, found = zip(*predicted.collect(), strict=True)
    np.testing.assert_allclose(found, model.model(np.stack(rows(0, 700))[list(ids)]), rtol=1e-4, atol=1e-3)
    assert model.predict(frame).columns == [*frame.columns, "prediction"]


@pytest.mark.parametrize("large", [0, 6])
def test_small_files_are_read_by_few_tasks_unless_one_would_get_all_the_large(spark, tmp_path, monkeypatch, large):
    monkeypatch.setattr(frames, "TASK_BYTES", 1 << 20)
    for n in range(400):
        count = 5000 if n < large else 1
        write(tmp_path / f"{n}.parquet", n, count, compression="none", use_dictionary=False)
    frame, context = spark.read.parquet(str(tmp_path)), spark.sparkContext
    assert (partitions := frame.rdd.getNumPartitions()) > 10
    context.setJobGroup(group := f"small files and {large}", "")
    try:
        with SparkModel(classifier()).prepare(frame) as prepared:
            assert prepared._open().count_rows() == 400 + 4999 * large
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    tracker = context.statusTracker()
    stages = [one for job in tracker.getJobIdsForGroup(group) for one in tracker.getJobInfo(job).stageIds]
    most = max(tracker.getStageInfo(one).numTasks for one in stages)
    assert most == partitions if large else most <= 2 * context.defaultParallelism


@reads_directly
def test_an_empty_first_file_does_not_send_the_others_through_spark(spark, tmp_path):
    for n in range(1, 4):
        write(tmp_path / f"{n}.parquet", 100 * n, 100)
    pq.write_table(pq.read_table(tmp_path / "1.parquet")[:0], tmp_path / "0.parquet")
    assert_reads_as_spark_does(spark.read.parquet(*map(str, sorted(tmp_path.iterdir()))))


@reads_directly
def test_a_large_row_group_is_held_a_piece_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1 << 20)
    values = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(10_000_000, np.float32), 1000)
    pq.write_table(pa.table({"features": values}), tmp_path / "0.parquet", compression="none")
    cursor = parquet._Cursor((tmp_path / "0.parquet").as_uri(), [pa.field("features", pa.list_(pa.float32()))])
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in cursor.take(np.arange(len(values)))) - before < values.nbytes / 3


@reads_directly
def test_a_damaged_page_is_an_error_that_names_its_file(spark, tmp_path):
    for n in range(2):
        options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
        write(tmp_path / f"{n}.parquet", 100 * n, 100, **options)
    start = pq.read_metadata(tmp_path / "1.parquet").row_group(0).column(2).data_page_offset
    with open(tmp_path / "1.parquet", "r+b") as file:
        file.seek(start + 8000)
        file.write(b"\x01\x02\x03\x04")
    frame = spark.read.parquet(str(tmp_path / "0.parquet"), str(tmp_path / "1.parquet"))
    with pytest.raises(DataError, match=r"Cannot read 'features' from file:.*1\.parquet: .*(CRC|checksum)"):
        SparkModel(classifier()).prepare(frame)
