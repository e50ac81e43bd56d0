"""Each error's line of Spark is run, and the rows then train."""

import keras
import pytest

from sparktrain import SparkModel
from sparktrain.errors import DataError
from sparktrain.ml import KerasEstimator

pytestmark = pytest.mark.slow

DAY = "date_add(date'1970-01-01', int(id))"


def model_of(width=1, classes=30):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(classes, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def mended(error, frame):
    (line,) = (line.strip() for line in str(error).splitlines() if line.startswith("  "))
    exec(line, scope := {"df": frame})
    return scope["df"]


@pytest.mark.parametrize(
    ("x", "y", "message", "last"),
    [
        (f"if(id < 5, null, {DAY})", "0", "'x' holds a date, which makes no tensor, in 1,195 of the 1,200", (1199, 0)),
        ("timestamp_seconds(id)", "0", "holds a timestamp, .* in 1,200 of the 1,200 rows", (1199, 0)),
        (
            "if(id > 1192, null, id)",
            "if(id < 3, null, 1)",
            "null, in 7 of the 1,200 rows; 'y' holds a null, in 3",
            (0, 1),
        ),
        ("if(id > 1197, double('nan'), id)", "0", "'x' holds NaN, in 2 of the 1,200 rows", (0, 0)),
        ("if(id = 0, null, array(if(id > 1197, null, id)))", "0", "holds a null, in 3 of the 1,200 rows", ([1197], 0)),
        ("id", "if(id > 9, 'it\\'s', 'batch_size')", "'y' holds string, .* in 1,200 of the 1,200 rows", (1199, 1)),
        ("id", "concat('c', 10 + id % 30)", "by a number, counting from 0", (1199, 29)),
        ("id", "string(id % 12)", "This casts them", (1199, 11)),
    ],
)
def test_the_error_counts_all_rows_and_its_line_mends_them(spark, x, y, message, last):
    frame = spark.range(1200, numPartitions=3).selectExpr(f"{x} as x", f"{y} as y")
    spark_model = SparkModel(model_of(), features_col="x", label_col="y")
    with pytest.raises(DataError, match=message) as raised:
        spark_model.evaluate(frame)

    frame = mended(raised.value, frame)
    assert tuple(frame.select("x", "y").collect()[-1]) == last
    assert spark_model.evaluate(frame.dropna())["loss"] >= 0


def test_awkward_names_in_a_fit_its_validation_and_a_stage(spark):
    good = spark.range(64).selectExpr("id as `a.b`", "named_struct('c d', id) as s", "1 as label")
    gaps = good.selectExpr("nullif(`a.b`, 3) as `a.b`", "named_struct('c d', nullif(`a.b`, 4)) as s", "label")
    spark_model = SparkModel(model_of(2), features_col=["a.b", "s.c d"], num_workers=2)
    with pytest.raises(DataError, match=r"'a.b' holds a null, in 1 of the 64 validation rows; 's.c d'"):
        spark_model.fit(good, validation_data=gaps)
    with pytest.raises(DataError, match=r'(?s)in 1 of the 64 rows.*handle_invalid="skip"') as raised:
        spark_model.fit(gaps)
    spark_model.fit(mended(raised.value, gaps))
    assert sum(worker.rows_trained for worker in spark_model.report.workers) == 63

    named = good.selectExpr("`a.b`", "s", "'cat' as label").limit(10)
    with pytest.raises(DataError, match=r"(?s)in 10 of the 10 validation rows.*those of the training rows"):
        spark_model.fit(good, validation_data=named)

    dated = spark.range(64).selectExpr(f"named_struct('batch_size', {DAY}) as s", "1 as label")
    estimator = KerasEstimator(model=model_of(), featuresCol="s.batch_size", numWorkers=1)
    with pytest.raises(DataError, match="holds a date") as raised:
        estimator.fit(dated)
    assert len(estimator.fit(mended(raised.value, dated)).history["loss"]) == 1
