"""Keras's callbacks, and what users' own do to a model, in a fit by Keras and in one by us."""

import csv
import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

from sparktrain import SparkModel, settings
from sparktrain.embeddings.contents import Contents
from sparktrain.errors import SettingError
from sparktrain.layers import ServerEmbedding
from sparktrain.model import tables, weights
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.optimizers import GradientAdam
from tests.support.rehearsal import Rehearsal
from tests.support.server import through_bytes

EPOCHS = 6
X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = np.stack([X.sum(1), X[:, 0]], axis=1) + 1
HELD_OUT = X[:16], Y[:16] * 0.45  # The model passes these labels on its way, so their loss falls and then rises.


class Penalty(layers.Layer):
    """Its weights are a layer's own; those of a frozen one are fixed on the server."""

    def build(self, _):
        self.beta = self.add_weight((), "zeros", trainable=False, name="beta")
        self.power = 2.0

    def call(self, x):
        self.add_loss(self.beta * ops.mean(ops.abs(x) ** self.power))
        return x


def build(loss="mse", *, eager=True):
    """For so few steps, eager is faster than a trace."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), Penalty(), Penalty(trainable=False)])
    r2 = keras.metrics.R2Score(None, name="r2")
    model.compile(keras.optimizers.SGD(0.1, momentum=0.1), loss, metrics=[r2], run_eagerly=eager)
    return model


class Own(callbacks.Callback):
    """Each argument is a hook, as a function of the model and of the hook's own arguments."""

    def __init__(self, **hooks):
        super().__init__()
        for name, hook in hooks.items():
            setattr(self, name, lambda *given, hook=hook, logs=None: hook(self.model, *given))


def prune(model, *_):
    kernel = model.layers[0].kernel
    kernel.assign(ops.where(ops.abs(kernel) < 0.5, 0, ops.clip(kernel, -0.8, 0.8)))


def anneal():
    return [
        Own(on_train_begin=lambda model, *_: model.layers[1].beta.assign(0.1)),
        Own(on_epoch_begin=lambda model, *_: model.layers[1].beta.assign_add(0.2)),
        Own(on_epoch_end=lambda model, *_: model.layers[2].beta.assign_add(0.1)),
    ]


def read_history(model, epoch, logs):
    logs["epochs_before"] = len(model.history.history.get("loss", ())) if epoch else 0
    logs["spread"] = np.ptp(logs["val_r2"])
    model.stop_training = epoch == 3


# Each is given a folder for its files.
CASES = {
    "early stopping": lambda folder: [
        callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        callbacks.ModelCheckpoint(folder / "{epoch}.weights.h5", save_best_only=True, save_weights_only=True),
        callbacks.CSVLogger(folder / "log.csv"),
        callbacks.History(),
        callbacks.ProgbarLogger(),
        callbacks.TerminateOnNaN(),
    ],
    "rates": lambda _: [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=1),
    ],
    "weights that are not trained": lambda _: anneal(),
    "trainable weights": lambda _: [Own(on_train_begin=prune, on_epoch_end=prune)],
    "logs, the rate and a stop": lambda _: [
        callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(twice=2 * logs["loss"])),
        Own(on_epoch_begin=lambda model, epoch, *_: model.optimizer.learning_rate.assign(0.1 / (epoch + 1))),
        Own(on_epoch_end=read_history),
    ],
}
REFUSED = {"BackupAndRestore": lambda: callbacks.BackupAndRestore("backup")}
NOT_IN_THE_TABLES = {
    "Callback": "the base class, of Own among others",
    "CallbackList": "only holds others",
    "OrbaxCheckpoint": "needs the orbax package, and like ModelCheckpoint only reads the model",
    "RemoteMonitor": "only sends the logs to a server",
    "SwapEMAWeights": "needs the end of a real fit, so spark/test_fine_tuning.py compares it",
    "TensorBoard": "fails in Keras on a metric with several values, and has a test of its own",
}


def test_every_callback_of_keras_is_in_a_table_or_explained(tmp_path):
    every = {
        name for name, one in vars(callbacks).items() if inspect.isclass(one) and issubclass(one, callbacks.Callback)
    }
    listed = {type(item).__name__ for case in CASES.values() for item in case(tmp_path)}
    assert every - listed - REFUSED.keys() - NOT_IN_THE_TABLES.keys() == set()


def by_us(items, model=None, **options):
    options = {"epochs": EPOCHS, "validation": HELD_OUT, "optimizer": "average"} | options
    return Rehearsal(model or build(), X, Y, callbacks=items, **options)


def by_keras(items, **options):
    model = build()
    options = {"batch_size": 16, "validation_data": HELD_OUT} | options
    return model, model.fit(X, Y, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=items, **options).history


def assert_same_weights(ours, theirs, atol=1e-5):
    for mine, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(mine, other, atol=atol)


def files_in(folder):
    """Of a log, its header and length."""
    logs = [list(csv.reader(path.read_text().splitlines())) for path in folder.glob("*.csv")]
    return sorted(path.name for path in folder.iterdir()), [(rows[0], len(rows)) for rows in logs]


@pytest.mark.parametrize("case", CASES)
def test_history_weights_and_files_are_those_of_keras(case, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("ours", "theirs")]
    run = by_us(CASES[case](folders[0]))
    ours, (model, theirs) = run.fit(), by_keras(CASES[case](folders[1]))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], np.array(values), rtol=1e-3, atol=1e-5, err_msg=name)
    assert_same_weights(run.model, model)
    assert files_in(folders[0]) == files_in(folders[1])
    assert (len(ours["loss"]) < EPOCHS) == ("stop" in case)


@pytest.mark.parametrize("name", REFUSED)
def test_those_that_cannot_work_are_refused_by_name(name):
    with pytest.raises(SettingError, match=name):
        SparkModel(build()).fit(X, Y, callbacks=[REFUSED[name]()])


def test_those_that_need_one_number_get_the_mean_of_a_vector(tmp_path):
    stopping = callbacks.EarlyStopping("val_r2", mode="max", patience=9)
    history = by_us([callbacks.TensorBoard(tmp_path, write_graph=False), stopping], epochs=2).fit()
    assert stopping.best == pytest.approx(np.mean(history["val_r2"], axis=1).max())
    assert b"epoch_r2" in next(Path(tmp_path, "train").iterdir()).read_bytes()


@pytest.mark.parametrize("how", ["resume", "restore"])
def test_assigned_weights_outlive_the_server(how):
    """The checkpoint is from the middle of an epoch, whose callbacks must not add to the weights twice."""
    run = by_us(anneal(), validation=None, frequency=1)
    run.train(until=lambda: run.state.counters["applied"] == 5)
    checkpoint, saved = through_bytes(run.state.snapshot()), run.hooks.saved_state()
    if how == "resume":
        weights.write(run.model, checkpoint.weights)
        run.begin(checkpoint, anneal(), saved)
    else:
        run.restore(checkpoint)
    run.fit()
    model, _ = by_keras(anneal(), validation_data=None)
    assert_same_weights(run.model, model, atol=5e-3)  # A new attempt starts without its optimizer's momentum.


def test_a_rollback_keeps_what_a_callback_has_assigned():
    run = by_us(anneal(), validation=None)
    run.train(until=lambda: run.hooks.done == 2)
    run.state.weights.roll_back()
    assert [run.merged().layers[index].beta.numpy() for index in (1, 2)] == pytest.approx([0.7, 0.2])


def scaled_by(variable):
    def scaled(y_true, y_pred):
        return variable * ops.mean((y_true - y_pred) ** 2, axis=-1)

    return scaled


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, _: setattr(model.layers[0], "trainable", False), "changed which weights are trainable"),
        (lambda model, _: model.compile("adam", "mse"), "compiled the model again"),
        (lambda model, _: setattr(model.optimizer, "momentum", 0.9), r"changed SGD\.momentum"),
        (lambda model, _: setattr(model.layers[1], "power", 1.0), r"changed Penalty\.power"),
        (lambda _, variable: variable.assign(2.0), "assigned the variable 'scale'.*\n.*add_weight"),
        (lambda model, _: model.layers[1].beta.assign(np.nan), "set .*beta to NaN"),
    ],
)
def test_a_change_that_cannot_reach_the_workers_is_an_error_that_names_the_callback(change, words):
    variable = keras.Variable(1.0, name="scale", trainable=False)
    with pytest.raises(SettingError, match=f"^Own {words}"):
        by_us([Own(on_epoch_begin=lambda model, *_: change(model, variable))], build(scaled_by(variable), eager=False))


def test_an_attribute_that_keras_would_not_heed_is_a_warning_and_a_note_on_the_model_is_nothing(caplog):
    def hook(model, epoch, _):
        model.latest_note, model.layers[1].power = epoch, 1.0
        model.evaluate(X, Y, verbose=0)

    model = build(eager=False)
    model.latest_note = None
    by_us([Own(on_epoch_end=hook)], model, epochs=3, validation=None).fit()
    ours = [record for record in caplog.records if record.name.startswith("sparktrain")]
    assert [record.message.partition(". ")[0] for record in ours] == ["Own changed Penalty.power"]


def test_a_model_with_a_table_gets_assigned_weights_and_counts_but_no_assigned_rows():
    def fit(hook):
        model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(8, 2), Penalty()])
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=[keras.metrics.TruePositives(0.0, name="hits")])
        x, y = np.arange(32) % 8, np.ones((32, 2), "float32")
        return model, Rehearsal(model, x, y, epochs=3, workers=1, frequency=1, callbacks=[Own(**hook)]).fit()

    model, history = fit({"on_epoch_end": lambda model, *_: model.layers[1].beta.assign_add(1.0)})
    assert (history["hits"][-1], model.layers[1].beta.numpy()) == (64, 3)
    with pytest.raises(SettingError, match="Own set the vectors of a ServerEmbedding"):
        fit({"on_train_begin": lambda model, *_: tables.write(model, {"0": Contents.empty(1, 2)})})


def test_a_rate_that_the_servers_optimizer_would_not_use_is_an_error():
    own = Own(on_train_begin=lambda model, *_: model.optimizer.learning_rate.assign(0.5))
    with pytest.raises(SettingError, match=r"Own set the rate.*not used under GradientAdam"):
        by_us([own], optimizer=GradientAdam(), frequency="batch", validation=None)


class OneCycle(callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.set_rate(0.1 / (batch + 1))

    def set_rate(self, rate):
        self.model.optimizer.learning_rate = rate


class Clip(callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        [one.assign(ops.clip(one, -1, 1)) for one in self.model.weights]


def lower_rate(optimizer):
    optimizer.learning_rate = 0.01


class ThroughHelper(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        lower_rate(self.model.optimizer)


class RateLog(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.learning_rate = float(self.model.optimizer.learning_rate)


class Measuring(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.rows = None

    def call(self, x):
        self.rows = x.shape[0]
        return x


def test_callbacks_that_only_read_the_rate_or_run_the_model_are_not_refused():
    model = keras.Sequential([keras.Input(X.shape[1:]), Measuring(), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    running = callbacks.LambdaCallback(on_train_begin=lambda _: model(X[:3]))
    assert len(Rehearsal(model, X, X[:, 0], callbacks=[RateLog(), running]).fit()["loss"]) == 1


@pytest.mark.parametrize("kind", [OneCycle, Clip, ThroughHelper])
def test_a_batch_hook_that_changes_the_training_is_refused_by_name(kind):
    with pytest.raises(
        SettingError, match=rf"{kind.__name__}\.on_\w+ stops training, or sets a weight or the learning rate"
    ):
        SparkModel(build()).fit(X, Y, callbacks=[kind()])


class Silent(keras.Sequential):
    def train_step(self, data):
        super().train_step(data)
        return {}


@pytest.mark.slow
def test_on_spark_workers_use_assigned_weights_and_a_step_may_log_nothing(spark):
    """The penalty grows to 19 times the error's weight, which shrinks the outputs to a twentieth of the labels."""
    keras.utils.set_random_seed(0)
    model = Silent([keras.Input((3,)), layers.Dense(2), Penalty(), Penalty(trainable=False)])
    model.compile(keras.optimizers.SGD(0.02), "mse")
    grow = Own(
        on_train_begin=lambda model, *_: model.layers[1].beta.assign(9.0),
        on_epoch_begin=lambda model, epoch, *_: model.layers[2].beta.assign(min(5.0 * epoch, 10.0)),
    )
    trainer = SparkModel(model, num_workers=2, optimizer="average", scale_learning_rate=False)
    history = trainer.fit(np.tile(X, (8, 1)), np.tile(Y, (8, 1)), epochs=5, batch_size=16, callbacks=[grow], verbose=0)
    assert (history.epoch, history.history) == ([0, 1, 2, 3, 4], {})
    assert np.std(model(X)) / np.std(Y) == pytest.approx(0.05, abs=0.02)


def test_a_batch_hook_that_stops_training_is_refused():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch > 3

    with pytest.raises(SettingError, match=r"Stop\.on_train_batch_end stops training"):
        KerasCallbacks.checked([Stop()], keras.Sequential(), settings.training())
