"""Stateful layers, and models that take one batch size only."""

import keras
import numpy as np
import pytest
from keras import layers

from sparktrain import SparkModel, settings
from sparktrain.data import batching
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model import weights
from sparktrain.model.metrics import Results
from sparktrain.model.signature import inputs
from sparktrain.spark.fitting import validation
from sparktrain.state.scheduling.account import ShardProgress
from sparktrain.state.scheduling.spans import Span
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import locate
from tests.support.twins import BATCH, Case, compiled, normal
from tests.support.worker import Bench

X, Y = normal(1, 2, rows=3 * BATCH), normal(1, rows=3 * BATCH)


def stateful():
    start = keras.Input(batch_shape=(BATCH, 1, 2))
    body = [
        layers.LSTM(2, stateful=True, unroll=True, return_sequences=True),
        layers.SimpleRNN(2, stateful=True, unroll=True),
    ]
    return compiled(keras.Sequential([start, *body, layers.Dense(1)]))


class Remembering(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.both = layers.Bidirectional(layers.SimpleRNN(1, stateful=True, unroll=True), merge_mode="sum")

    def build(self, shape):
        self.both.build(shape)

    def call(self, x):
        return self.both(x)


def subclassed():
    (model := Remembering())(X[:BATCH])  # Which also leaves a state to start from.
    return compiled(model)


def reshaping():
    start = keras.Input(batch_shape=(BATCH, 1, 2))
    return compiled(keras.Model(start, layers.Dense(1)(keras.ops.reshape(start, (BATCH, 2)))))


@pytest.mark.parametrize("build", [stateful, subclassed, reshaping])
def test_models_with_one_batch_size_train_as_in_keras(build):
    Case(build, X, Y).check()


@pytest.mark.parametrize("build", [stateful, reshaping])
def test_predict_takes_any_number_of_rows_and_goes_on_from_the_last_call(build):
    ours, theirs = (Case(build, X).model() for _ in range(2))
    ours.run_eagerly = True
    expected = np.concatenate([theirs(batch) for batch in np.split(X, 3)])
    found = [SparkModel(ours).predict(rows, batch_size=5) for rows in np.split(X, [3, 14])]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-6)


@pytest.mark.parametrize("build", [subclassed, reshaping])
def test_the_driver_works_out_an_epochs_metrics_for_a_model_with_one_batch_size(build):
    model = compiled(build(), metrics=[keras.metrics.RootMeanSquaredError(name="rmse")], run_eagerly=True)
    bench = Bench(model, X, Y, batch_size=BATCH, shuffle=False)
    (trainer := bench.trainer()).start(0, 3, {})
    logs = trainer.steps.train(bench.rows().sample(None), len(X))
    assert Results(model)(trainer.read_metrics(logs)) == pytest.approx(logs)


def test_evaluate_takes_whole_batches():
    ours, theirs = (Case(stateful, X).model() for _ in range(2))
    ours.run_eagerly = theirs.run_eagerly = True
    expected = theirs.evaluate(X, Y, batch_size=BATCH, verbose=0, return_dict=True)
    assert SparkModel(ours).evaluate(X, Y) == pytest.approx(expected)
    with pytest.raises(DataError, match="only batches of 8 rows, and the data has 21 rows"):
        SparkModel(ours).evaluate(X[:21], Y[:21])


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (stateful, {"shuffled": True, "shuffle": True}, "(?s)'lstm.*in order.*repartition=False and shuffle=False"),
        (stateful, {"shuffle": True}, "Pass shuffle=False"),
        (stateful, {"random_split": True}, "pass validation_data"),
        (stateful, {"batch_size": 32}, "Pass batch_size=8"),
        (reshaping, {"shuffled": True}, "(?s)whole batches.*repartition=False, so"),
        (reshaping, {"batch_size": 32, "shuffle": True}, "Pass batch_size=8"),
    ],
)
def test_a_fit_that_would_break_up_the_batches_is_refused(build, options, words):
    options = {"shuffled": False, "random_split": False, "shuffle": False, "batch_size": BATCH} | options
    schedule = settings.schedule(epochs=1, batch_size=options.pop("batch_size"), shuffle=options.pop("shuffle"))
    with pytest.raises(SettingError, match=words):
        batching.check_partitioning(inputs.for_arrays(build(), X, Y), schedule, **options)


@pytest.mark.slow
def test_a_partition_that_ends_in_a_short_batch_is_refused_before_training(spark):
    spark_model = SparkModel(reshaping(), repartition=False)
    with pytest.raises(DataError, match="a worker's share of the data has 12 rows"):
        spark_model.fit(spark.sparkContext.parallelize(zip(X, Y, strict=True), 2), batch_size=BATCH)
    assert spark_model.report.pushes_applied == 0


@pytest.mark.slow
def test_many_validation_rows_of_a_model_with_one_batch_size_are_scored_in_whole_batches(spark, monkeypatch):
    monkeypatch.setattr(validation, "DRIVER_ROWS", 1)
    spark_model, rows = SparkModel(reshaping()), spark.sparkContext.parallelize(zip(X, Y, strict=True), 2)
    history = spark_model.fit(X, Y, batch_size=BATCH, validation_data=rows).history
    assert history["val_loss"] == [pytest.approx(spark_model.evaluate(X, Y)["loss"], rel=1e-5)]


@pytest.mark.slow
def test_a_stateful_model_that_resumes_with_one_worker_gets_its_rows_in_order(spark, tmp_path):
    half_done = ShardProgress("", len(X), {1: [Span(0, 0, BATCH)]}, streams=2)
    start = Snapshot(*weights.starting_point(stateful()), optimizer="Adam", version=1, workers=2, shards=half_done)
    Checkpoints(locate(tmp_path), start.layout).write(start)
    ours, theirs = stateful(), stateful()
    theirs.set_weights(list(start.weights.values()))
    SparkModel(ours, num_workers=1).fit(X, Y, batch_size=BATCH, shuffle=False, checkpoint_dir=tmp_path)
    theirs.fit(X, Y, batch_size=BATCH, shuffle=False, verbose=0)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-4)


def test_a_callback_that_might_reset_the_state_is_refused():
    model = stateful()
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.layers[0].reset_state())
    with pytest.raises(SettingError, match="LambdaCallback runs on the driver, so it cannot read or reset"):
        SparkModel(model, repartition=False).fit(X, Y, batch_size=BATCH, shuffle=False, callbacks=[reset])


def test_a_stateful_layer_does_not_take_its_batch_size_from_a_probe():
    with pytest.raises(ModelError, match="does not know its batch size"):
        SparkModel(Remembering()).predict(X)
