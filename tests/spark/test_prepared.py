import shutil

import keras
import numpy as np
import pytest
from pyspark.sql import functions as sql

from sparktrain import SparkModel
from sparktrain.errors import DataError
from sparktrain.ml import KerasEstimator
from tests.support import task

pytestmark = pytest.mark.slow


def trained(spark_model):
    return sum(worker.rows_trained for worker in spark_model.report.workers)


def test_prepared_rows_serve_many_fits_once_the_source_is_gone(spark, tmp_path):
    x, y = task.data()
    task.frame(spark, [*x, None], [*y, 0]).write.parquet(str(tmp_path / "rows"))
    plain, deeper = SparkModel(task.classifier(), num_workers=2, handle_invalid="skip"), keras.layers.Dense(8)
    with plain.prepare(spark.read.parquet(str(tmp_path / "rows"))) as rows:
        shutil.rmtree(tmp_path / "rows")
        plain.fit(rows, epochs=2, checkpoint_dir=tmp_path / "run")
        assert (trained(plain), plain.report.rows_skipped) == (2 * task.ROWS, 1)
        assert plain.evaluate(rows) == pytest.approx(plain.evaluate(x, y), abs=1e-5)

        in_step = SparkModel(task.classifier(deeper), num_workers=2, mode="synchronous")
        history = in_step.fit(rows, epochs=2, validation_split=0.25, class_weight={0: 2.0})
        assert trained(in_step) / 2 == pytest.approx(0.75 * task.ROWS, abs=40)
        assert history.history["val_sparse_categorical_accuracy"][-1] > 0.9

    with pytest.raises(DataError, match="have been freed"):
        plain.fit(rows)
    rows.unpersist()
    plain.fit(x, y, epochs=3, checkpoint_dir=tmp_path / "run")  # They are the same rows.
    assert trained(plain) == task.ROWS
    assert task.keeps_up_with_keras(plain.model)


def test_a_model_that_does_not_match_is_refused_by_name(spark):
    def fit(model):
        SparkModel(model).fit(rows)

    fewer = keras.Sequential([keras.Input((task.FEATURES,)), keras.layers.Dense(3, "softmax")])
    fewer.compile("sgd", "sparse_categorical_crossentropy")
    with SparkModel(task.classifier()).prepare(*task.data()) as rows:
        with pytest.raises(DataError, match=r"As features it takes float32 of shape \(5,\), and they have .*\(8,\)"):
            fit(task.classifier(features=5))
        with pytest.raises(DataError, match=r"As label it takes .* from 0 to 2, and they have .* from 0 to 3"):
            fit(fewer)
        with pytest.raises(DataError, match="Prepared rows are for fit and evaluate"):
            SparkModel(task.classifier()).predict(rows)


def test_an_invalid_row_or_none_at_all_is_an_error_of_prepare(spark):
    spark_model = SparkModel(task.classifier())
    with pytest.raises(DataError, match="Column 'features' holds a null"):
        spark_model.prepare(task.frame(spark, [[0.0] * task.FEATURES, None], [0, 1]))
    with pytest.raises(DataError, match=r"no (valid )?rows"):
        spark_model.prepare(task.frame(spark).where("label < 0"))


def test_rows_that_are_not_to_be_shuffled_keep_their_partitions_and_are_freed(spark, tmp_path):
    x, y = task.data()
    task.frame(spark, [*x, None], [*y, 0]).write.parquet(str(tmp_path / "rows"))
    spark_model, kept = SparkModel(task.classifier(), repartition=False), spark.sparkContext._jsc.getPersistentRDDs
    before = set(kept())
    with SparkModel(spark_model.model, repartition=False, handle_invalid="skip").prepare(
        spark.read.parquet(str(tmp_path / "rows"))
    ) as rows:
        shutil.rmtree(tmp_path / "rows")
        spark_model.fit(rows)
    assert [worker.rows for worker in spark_model.report.workers] == [240, 240]
    assert set(kept()) <= before


def test_a_search_reads_its_rows_once_for_all_models_that_match(spark, monkeypatch):
    made, prepare, reads = [], SparkModel.prepare, spark.sparkContext.accumulator(0)
    monkeypatch.setattr(SparkModel, "prepare", lambda *given: made.append(prepare(*given)) or made[-1])
    counted = sql.udf(lambda label: reads.add(1) or label, "int", useArrow=False)
    rows = task.frame(spark).withColumn("label", counted("label"))
    regressor = keras.Sequential([keras.Input((task.FEATURES,)), keras.layers.Dense(1)])
    regressor.compile("adam", "mse")
    estimator = KerasEstimator(model=task.classifier(), numWorkers=1)
    grid = [{estimator.epochs: 1}, {estimator.model: regressor}, {estimator.epochs: 2}, {estimator.batchSize: 16}]

    models = estimator.fit(rows, grid)
    assert [len(model.history["loss"]) for model in models] == [1, 1, 2, 1]
    assert task.keeps_up_with_keras(models[3].model)
    assert list(map(repr, made)) == ["<PreparedData: 480 rows, unpersisted>"] * 2
    assert 2 * task.ROWS <= reads.value <= 3 * task.ROWS  # With the first rows, which show what they hold.
    assert np.isfinite(models[1].history["loss"]).all()
