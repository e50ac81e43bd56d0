"""Embedding tables on real Spark: the whole path from fit to a loaded model, and the faults on the way."""

import keras
import numpy as np
import pytest

import sparktrain
from sparktrain import SparkModel
from sparktrain.embeddings import spark as shipped
from sparktrain.errors import DataError, ServerError, SettingError
from sparktrain.layers import ServerEmbedding
from sparktrain.ml import KerasEstimator, KerasModel
from sparktrain.model import tables
from tests.support.tables import HUGE_IDS, error, ratings, recommender

pytestmark = pytest.mark.slow


def frame_of(spark, x, y):
    rows = list(zip(x[0].tolist(), x[1].tolist(), y.tolist(), strict=True))
    return spark.createDataFrame(rows, "user long, item long, label float")


def test_a_recommender_trains_resumes_and_predicts_from_hdfs_with_no_server(spark, hdfs, monkeypatch):
    folder, frame = f"{hdfs.uri}/tables", frame_of(spark, *ratings(ids=HUGE_IDS))
    for epochs in (1, 4):  # With a new model each time, as after a restart.
        fitted = SparkModel(recommender(), num_workers=2, frequency="epoch")
        fitted.fit(frame, epochs=epochs, batch_size=16, checkpoint_dir=f"{folder}/run", output=f"{folder}/m.keras")
    assert fitted.report.pushes_applied == 6
    assert error(fitted.model, HUGE_IDS) < 0.05

    loaded, (x, y) = sparktrain.load(f"{folder}/m.keras"), ratings(50, seed=1, ids=HUGE_IDS)
    x[0][0] = 12345  # Never seen.
    expected = np.asarray(fitted.model(x))
    for inline in (shipped.INLINE_BYTES, 0):
        monkeypatch.setattr(shipped, "INLINE_BYTES", inline)
        found = [row.prediction for row in loaded.predict(frame_of(spark, x, y)).collect()]
        np.testing.assert_allclose(found, expected, atol=1e-6)
        rows = dict(loaded.table("users").collect())
        assert sorted(rows) == sorted(HUGE_IDS[:20])
        np.testing.assert_array_equal(list(rows.values()), fitted.model.get_layer("users")(np.array(list(rows))))
    assert loaded.evaluate(frame_of(spark, x, y))["loss"] == pytest.approx(np.mean((expected[:, 0] - y) ** 2), 1e-4)


def test_a_fixed_table_as_a_frame_has_every_id_and_executors_never_keep_old_rows(spark):
    layer = ServerEmbedding(5, 2)
    spark_model = SparkModel(keras.Sequential([keras.Input((), dtype="int64"), layer]), features_col="id")
    for matrix in (layer.get_weights()[0], np.ones((5, 2), "float32")):
        assert [list(row) for row in spark_model.table(layer).collect()] == [
            [n, row] for n, row in enumerate(matrix.tolist())
        ]
        assert [row.prediction for row in spark_model.predict(spark.range(5)).collect()] == matrix.tolist()
        layer.set_weights([np.ones((5, 2))])
    spark_model.model.compile(loss="mse")
    with pytest.raises(DataError, match="Column 'id' holds id 5, but the Embedding's ids are 0 to 4"):
        spark_model.fit(spark.range(6).selectExpr("id", "array(1.0, 1.0) AS label"))


def test_early_stopping_brings_back_the_best_rows_with_the_best_weights(spark):
    (x, y), model = ratings(), recommender(optimizer=keras.optimizers.Adam(0.005))
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    # The better it learns, the worse it does on the opposite labels.
    history = SparkModel(model, num_workers=2).fit(x, y, epochs=9, validation_data=(x, -y), callbacks=[stopping])
    losses = history.history["val_loss"]
    assert losses[-1] > 1.01 * min(losses)
    assert SparkModel(model).evaluate(x, -y)["loss"] == pytest.approx(min(losses), 1e-4)


def test_at_the_cap_the_fit_says_so_and_goes_on_from_its_checkpoint_with_more(spark, tmp_path):
    def fit(memory):
        model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(None, 1, "zeros", name="ids")])
        model.compile(keras.optimizers.SGD(0.25 * 128), "mse")  # One step takes a row half way.
        SparkModel(model, num_workers=1, table_memory=memory).fit(x, y, batch_size=128, checkpoint_dir=tmp_path / "run")
        return model

    x, y = np.arange(3 * 128 * 128), np.ones(3 * 128 * 128)
    with pytest.raises(
        ServerError, match=r"(?s)table_memory is 1 MiB.*'ids', has 36,864 vectors.*Raise table_memory.*resumes"
    ):
        fit("1m")
    model = fit("2m")
    values, counts = np.unique(tables.read(model)["0"].vectors, return_counts=True)
    assert (values.tolist(), counts[1]) == ([0.5, 0.75], 32 * 128)  # The lost round had pushed one window.
    assert len(tables.read(model)["0"].ids) == len(x)
    with pytest.raises(SettingError, match=r"already take 1\.31 MiB, and table_memory is 1 MiB"):
        fit("1m")


def test_a_pipeline_stage_trains_a_copy_and_is_saved_with_its_rows(spark, tmp_path):
    ids = keras.Input((2,), dtype="int64")
    table = ServerEmbedding(None, 4)
    model = keras.Model(ids, keras.layers.Dot(1)([table(ids[:, 0]), table(ids[:, 1])]))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    frame = frame_of(spark, *ratings()).selectExpr("array(user, item) AS features", "label")
    KerasEstimator(model=model, epochs=3, batchSize=16, numWorkers=1, tableMemory="8m").fit(frame).save(
        str(tmp_path / "s")
    )
    scored = KerasModel.load(str(tmp_path / "s")).transform(frame)
    assert scored.selectExpr("avg(pow(prediction - label, 2))").first()[0] < 0.05
    assert not len(tables.read(model)["0"].ids)


@pytest.mark.parametrize(("kind", "stops"), [("Adagrad", False), ("Adam", True), ("Ftrl", False)])
def test_daily_fits_through_files_train_the_vectors_as_keras_does(spark, tmp_path, kind, stops):
    ids, start = np.arange(320) % 8, np.zeros((8, 1), "float32")
    ours, theirs = (
        keras.Sequential([keras.Input((), dtype="int64"), layer(8, 1, weights=[start])])
        for layer in (ServerEmbedding, keras.layers.Embedding)
    )
    for model in (ours, theirs):
        model.compile(getattr(keras.optimizers, kind)(0.1), "mse")
    for labels in (ids + 1.0, -ids / 4):
        stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, m=ours: setattr(m, "stop_training", True))
        options = {"batch_size": 16, "shuffle": False, "verbose": 0}
        SparkModel(ours).fit(
            ids, labels, epochs=1 + stops, callbacks=[stop] * stops, output=tmp_path / "m.keras", **options
        )
        ours = sparktrain.load(tmp_path / "m.keras").model
        theirs.fit(ids, labels, **options)
    np.testing.assert_allclose(ours.layers[0].get_weights()[0], theirs.get_weights()[0], atol=1e-3)
