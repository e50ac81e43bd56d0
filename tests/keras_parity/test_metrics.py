"""Keras's metrics and losses, in the history of a fit by Keras and of one by us."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

from sparktrain import SparkModel
from sparktrain.errors import ModelError
from sparktrain.model.metrics import Results
from sparktrain.model.signature import inputs
from sparktrain.model.trial import observe
from tests.support.rehearsal import Rehearsal
from tests.support.server import through_bytes

ROWS = 90
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 4)).astype("float32")
WEIGHTS = _rng.uniform(0.2, 3, ROWS).astype("float32")
CLASSES = (X[:, :3] + _rng.normal(size=(ROWS, 3))).argmax(1)
# For each kind of output: its width, its activation and its labels.
KINDS = {
    "binary": (1, "sigmoid", (CLASSES == 0).astype("float32")[:, None]),
    "one_hot": (3, "softmax", np.eye(3, dtype="float32")[CLASSES]),
    "sparse": (3, "softmax", CLASSES),
    "real": (3, "softplus", np.abs(X[:, :3] + X[:, 1:]) + 0.1),
    "whole": (1, lambda x: ops.cast(x > 0, "float32"), (CLASSES == 1).astype("float32")[:, None]),
}


class Odds(keras.Metric):
    """A ratio of sums that do not start at zero."""

    def __init__(self, name="odds", **options):
        super().__init__(name=name, **options)
        self.counts = self.add_variable((2,), "ones", name="counts")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.counts.assign_add(ops.stack([ops.sum(y_pred), ops.sum(1 - y_true)]))

    def reset_state(self):
        self.counts.assign(ops.ones(2))

    def result(self):
        return {"odds": self.counts[0] / self.counts[1], "odds_counts": self.counts + 0}


def largest_error(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred), axis=-1)


# For each kind of output, the names of the classes with their arguments.
METRICS = {
    "binary": {
        **{name: {} for name in ("AUC", "BinaryAccuracy", "BinaryCrossentropy", "BinaryIoU", "Precision", "Recall")},
        **{name: {} for name in ("FalseNegatives", "FalsePositives", "TrueNegatives", "Hinge", "SquaredHinge")},
        "TruePositives": {"thresholds": [0.3, 0.6]},
        "PrecisionAtRecall": {"recall": 0.5},
        "RecallAtPrecision": {"precision": 0.3},
        "SensitivityAtSpecificity": {"specificity": 0.5},
        "SpecificityAtSensitivity": {"sensitivity": 0.5},
    },
    "one_hot": {
        **{name: {} for name in ("CategoricalAccuracy", "CategoricalCrossentropy", "CategoricalHinge", "KLDivergence")},
        "F1Score": {"average": None},
        "FBetaScore": {"average": "weighted", "beta": 2.0},
        "OneHotIoU": {"num_classes": 3, "target_class_ids": [0, 2]},
        "OneHotMeanIoU": {"num_classes": 3},
        "TopKCategoricalAccuracy": {"k": 2},
    },
    "sparse": {
        "SparseCategoricalAccuracy": {},
        "SparseCategoricalCrossentropy": {},
        "SparseTopKCategoricalAccuracy": {"k": 2},
        "IoU": {"num_classes": 3, "target_class_ids": [1], "sparse_y_pred": False},
        "MeanIoU": {"num_classes": 3, "sparse_y_pred": False},
    },
    "real": {
        **{name: {} for name in ("ConcordanceCorrelation", "CosineSimilarity", "LogCoshError", "PearsonCorrelation")},
        **{name: {} for name in ("MeanAbsoluteError", "MeanAbsolutePercentageError", "MeanSquaredError", "Poisson")},
        **{name: {} for name in ("MeanSquaredLogarithmicError", "RootMeanSquaredError")},
        "R2Score": {"class_aggregation": None},
        "MeanMetricWrapper": {"fn": largest_error},
    },
    "whole": {"Accuracy": {}},
}
LOSSES = {
    "binary": ["BinaryCrossentropy", "BinaryFocalCrossentropy", "Dice", "Hinge", "SquaredHinge", "Tversky"],
    "one_hot": ["CategoricalCrossentropy", "CategoricalFocalCrossentropy", "CategoricalHinge", "KLDivergence"],
    "sparse": [
        *("CategoricalGeneralizedCrossEntropy", "Circle"),
        *("SparseCategoricalCrossentropy", "SparseCategoricalFocalCrossentropy"),
    ],
    "real": [
        *("CosineSimilarity", "Huber", "LogCosh", "MeanAbsoluteError", "MeanAbsolutePercentageError"),
        *("MeanSquaredError", "MeanSquaredLogarithmicError", "Poisson"),
    ],
}
NOT_IN_THE_TABLES = {
    "Metric": "the base class, of Odds among others",
    "Mean": "takes no labels, so Trackers has it",
    "Sum": "takes no labels, so Trackers has it",
    "Loss": "the base class",
    "CTC": "needs sequences, and has a test of its own",
}


def classes_in(module, base):
    return {name for name, one in vars(module).items() if inspect.isclass(one) and issubclass(one, base)}


def test_every_metric_and_loss_of_keras_is_in_a_table_or_explained():
    for module, base, table in [(metrics, keras.Metric, METRICS), (losses, keras.Loss, LOSSES)]:
        listed = {name for names in table.values() for name in names}
        assert classes_in(module, base) - listed - NOT_IN_THE_TABLES.keys() == set()


def headed(kinds):
    """An output for each name, of the kind given."""
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    outputs = [layers.Dense(*KINDS[kind][:2], name=name)(x) for name, kind in kinds.items()]
    return keras.Model(x, outputs if len(outputs) > 1 else outputs[0])


def assert_same(ours, theirs, rtol=2e-4):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], np.array(values), rtol=rtol, atol=1e-6, err_msg=name)
        assert np.shape(ours[name]) == np.shape(values), name


def assert_trains_alike(build, x, y, **weights):
    """With one worker, and the batches in the same order."""
    ours, theirs = build(), build()
    history = Rehearsal(ours, x, y, epochs=2, batch_size=45, optimizer="average", **weights).fit()
    theirs.run_eagerly = True  # For four steps, that is faster than a trace.
    assert_same(history, theirs.fit(x, y, epochs=2, batch_size=45, shuffle=False, verbose=0, **weights).history)
    for mine, other, start in zip(ours.get_weights(), theirs.get_weights(), build().get_weights(), strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-5)
        assert mine.ndim == 1 or not np.allclose(mine, start, atol=1e-4)


def in_one_batch(model, x, y, **options):
    model.run_eagerly = True
    return model.fit(x, y, batch_size=len(x), verbose=0, **options).history


def test_every_metric_over_three_workers_and_many_pushes():
    def build():
        model = headed({kind: kind for kind in METRICS})
        made = [
            [getattr(metrics, name)(name=name, **options) for name, options in some.items()]
            for some in METRICS.values()
        ]
        loss = ["binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy", "mse", "mae"]
        model.compile(keras.optimizers.SGD(1e-12), loss, weighted_metrics=made)
        return model

    y = [KINDS[kind][2] for kind in METRICS]
    ours = Rehearsal(build(), X, y, sample_weight=WEIGHTS, workers=3, batch_size=10, frequency=2).fit()
    assert_same(ours, in_one_batch(build(), X, y, sample_weight=WEIGHTS))
    assert np.shape(ours["one_hot_F1Score"]) == (1, 3)


def counting(*others):
    model = headed({"out": "binary"})
    usual = [metrics.TruePositives(name="hits"), metrics.Recall([0.3, 0.6], name="recall"), Odds()]
    model.compile(keras.optimizers.SGD(1e-12), "binary_crossentropy", metrics=list(others) or usual)
    return model


@pytest.fixture(scope="module")
def counted():
    history = in_one_batch(counting(), X, KINDS["binary"][2])
    return {name: values * 2 for name, values in history.items()}


def count(**options):
    return Rehearsal(counting(), X, KINDS["binary"][2], workers=2, epochs=2, batch_size=8, **options)


@pytest.mark.parametrize(
    "options", [{"frequency": "epoch"}, {"frequency": "batch", "mode": "synchronous", "optimizer": "average"}]
)
def test_counts_do_not_depend_on_how_workers_push(options, counted):
    assert_same(count(**options).fit(), counted)


def test_each_row_counts_once_through_a_retry_a_restore_and_a_resume(counted):
    run = count(frequency=1)

    def after(pushes):
        return lambda: run.state.counters["applied"] >= pushes

    run.train(until=after(3))
    run.train(until=after(5))  # By new attempts.
    checkpoint = through_bytes(run.state.snapshot())
    run.train(until=after(8))
    run.restore(checkpoint)
    run.train(until=lambda: run.state.ledger.closed_epoch())
    assert 1 in run.state.history.states  # The driver has not seen this epoch.
    run.begin(through_bytes(run.state.snapshot()))
    run.train(until=after(17))
    assert_same(run.fit(), counted)

    run.begin(through_bytes(run.state.snapshot()))
    assert_same(run.fit(), counted)
    assert run.state.history.between(0, 1)[0]["metrics"]["hits"] == counted["hits"][0]


class Trackers(keras.Model):
    """Logs its metrics under other names than theirs, as Keras's own example of a VAE does."""

    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.total, self.mean = layers.Dense(4), metrics.Sum(), metrics.Mean()

    def call(self, x):
        return self.dense(x)

    def train_step(self, x):
        errors = ops.mean((self(x) - x) ** 2, axis=-1)
        self.total.update_state(errors)
        self.mean.update_state(errors)
        return {"loss": self.mean.result(), "sum_of_errors": self.total.result()}


def test_a_step_of_ones_own_may_log_a_metric_under_any_name():
    model = Trackers()
    model(X)
    model.compile("sgd")
    ours = Rehearsal(model, X, None, workers=2, batch_size=8, frequency=2).fit()
    assert_same(ours, in_one_batch(model, X, None))


class Autoencoder(keras.Sequential):
    """Only its own steps know what to give the compiled metrics."""

    def train_step(self, x):
        return super().train_step((x, x))

    def test_step(self, x):
        return super().test_step((x, x))


def test_a_step_of_ones_own_may_make_its_own_labels():
    model = Autoencoder([keras.Input((4,)), layers.Dense(4)])
    model.compile(keras.optimizers.SGD(1e-12), "mse", metrics=[metrics.R2Score()])
    ours = Rehearsal(model, X, None, workers=2, batch_size=8, frequency=2).fit()
    assert_same(ours, in_one_batch(model, X, None))


class Largest(keras.Metric):
    def __init__(self, name="largest", **options):
        super().__init__(name=name, **options)
        self.value = self.add_variable((), "zeros", name="value")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(y_pred)))

    def result(self):
        return self.value + 0


class Lifelong(Odds):
    def reset_state(self):
        pass


class Median(keras.Metric):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.seen = np.append(self.seen, y_pred)

    def reset_state(self):
        self.seen = np.zeros(1)

    def result(self):
        return np.median(self.seen)

    seen = np.zeros(1)


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (Largest, "'odd'.*'value' is not a sum"),
        (Lifelong, "'odd'.*does not reset"),
        (Median, "'odd'.*outside its variables"),
    ],
)
def test_a_metric_that_does_not_add_up_is_refused_by_name(metric, words):
    model = counting(metric(name="odd"))
    model.run_eagerly = True
    with pytest.raises(ModelError, match=words):
        Rehearsal(model, X, KINDS["binary"][2])


class Above(Largest):
    """The largest label, of those above a limit."""

    limit = 5.0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.where(y_true > self.limit, y_true, 0.0))))


class FarAbove(Above):
    limit = 1e9


class Positives(Largest):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign_add(ops.sum(ops.cast(y_pred > 0, "float32")))


class Balance(keras.Metric):
    """As hand-written F1 scores do, it holds metrics that Keras names."""

    def __init__(self, name="balance", **options):
        super().__init__(name=name, **options)
        self.labels, self.outputs = keras.metrics.Mean(), keras.metrics.Mean()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.labels.update_state(y_true)
        self.outputs.update_state(y_pred)

    def reset_state(self):
        self.labels.reset_state()
        self.outputs.reset_state()

    def result(self):
        return self.labels.result() - self.outputs.result()


class Sampling(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


def regressor(metric, *hidden, batch_size=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,), batch_size), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-9), "mse", metrics=[metric], run_eagerly=True)
    return model


def test_a_metric_may_hold_unnamed_metrics():
    model = regressor(Balance())
    wanted = float(X[:, 0].mean() - np.mean(model(X)))
    assert Rehearsal(model, X, X[:, 0], workers=2).fit()["balance"] == [pytest.approx(wanted, abs=1e-4)]


def test_a_maximum_is_found_also_of_large_labels_and_in_a_stateful_model_whose_state_stays():
    with pytest.raises(ModelError, match="'value' is not a sum"):
        Rehearsal(regressor(Above()), X, X[:, 0])
    recurrent = layers.SimpleRNN(2, stateful=True)
    model = regressor(Above(), layers.Reshape((4, 1)), recurrent, batch_size=8)
    with pytest.raises(ModelError, match="'value' is not a sum"):
        Rehearsal(model, X[:16], X[:16, 0], batch_size=8)
    assert not np.any(recurrent.states[0].numpy())


@pytest.mark.parametrize(("metric", "hidden"), [(FarAbove, []), (Positives, [Sampling])], ids=["blank", "random"])
def test_a_metric_that_made_up_rows_cannot_judge_is_named_in_a_warning(metric, hidden, caplog):
    Rehearsal(regressor(metric(name="odd"), *(kind() for kind in hidden)), X, X[:, 0])
    assert "The metric 'odd' could not be tried" in caplog.text


class Counter(layers.Layer):
    def __init__(self, step=1, **options):
        super().__init__(**options)
        self.step, self.count = step, self.add_weight((), "zeros", "int32", trainable=False, name="count")

    def call(self, x, training=False):
        if training:
            self.count.assign_add(self.step)
        return x


def test_an_integer_weight_is_a_counter_only_if_training_adds_to_it():
    for step, roles in [(0, []), (1, ["counter"])]:
        model = regressor("mae", counter := Counter(step=step))
        assert list(observe(model, inputs.for_arrays(model, X, X[:, 0])).values()) == roles
        assert counter.count.numpy() == 0


def test_an_integer_weight_that_training_changes_in_another_way_is_refused():
    class Cyclic(Counter):
        def call(self, x, training=False):
            self.count.assign((self.count + 1) % 7)
            return x

    with pytest.raises(ModelError, match=r"Training changes the int32 weight .*count, and not by adding"):
        Rehearsal(regressor("mae", Cyclic()), X, X[:, 0])


def test_results_that_the_driver_cannot_work_out_are_a_warning_and_not_the_end(caplog):
    run = count()
    run.train(until=lambda: run.state.ledger.closed_epoch())
    run.state.history.set_results(1, Results(counting(Odds()))(run.state.history.states[1].tensors))
    assert list(run.state.history.metrics(1)) == ["loss"]
    assert "left out of the history, but for the loss" in caplog.text


def test_every_loss_with_sample_weights_and_loss_weights():
    kinds = {name: kind for kind, names in LOSSES.items() for name in names if hasattr(losses, name)}

    def build():
        model, shares = headed(kinds), list(np.linspace(0.5, 1.5, len(kinds)))
        model.compile(keras.optimizers.SGD(0.01), [getattr(losses, name)() for name in kinds], loss_weights=shares)
        return model

    assert_trains_alike(build, X, [KINDS[kind][2] for kind in kinds.values()], sample_weight=WEIGHTS)


def test_ctc():
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4, 1)), layers.Dense(4)])
        model.compile("sgd", losses.CTC())
        return model

    assert_trains_alike(build, X[..., None], np.stack([CLASSES + 1, (CLASSES + 1) % 3 + 1], axis=1))


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        return x


@pytest.mark.parametrize(("kind", "reduction"), [("sparse", "sum_over_batch_size"), ("one_hot", "sum")])
def test_class_weights_regularizers_and_added_losses(kind, reduction):
    def build():
        keras.utils.set_random_seed(0)
        hidden = layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1")
        model = keras.Sequential([keras.Input((4,)), hidden, Penalty(), layers.Dense(3, "softmax")])
        loss = losses.SparseCategoricalCrossentropy if kind == "sparse" else losses.CategoricalCrossentropy
        model.compile("sgd", loss(reduction=reduction), weighted_metrics=["accuracy"])
        return model

    assert_trains_alike(build, X, KINDS[kind][2], class_weight={0: 3.0, 1: 1.0, 2: 0.5})


@pytest.mark.slow
def test_on_spark_the_history_and_callbacks_get_counts_and_vectors(spark, counted, tmp_path):
    seen, y = [], KINDS["binary"][2]
    listen = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    trainer = SparkModel(counting(), num_workers=2, frequency=2)
    fitted = trainer.fit(X, y, epochs=2, batch_size=8, validation_data=(X, y), callbacks=[listen], verbose=2)
    both = counted | {f"val_{name}": values for name, values in counted.items()}
    assert_same(fitted.history, both)
    assert_same({name: [logs[name] for logs in seen] for name in both}, both)
    trainer.report.to_html(tmp_path / "report.html")
    assert '"val_recall"' in (tmp_path / "report.html").read_text()
    with pytest.raises(ModelError, match="'largest' cannot be added up over workers"):
        SparkModel(counting(Largest())).fit(X, y)
