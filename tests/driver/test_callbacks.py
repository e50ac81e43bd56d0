from dataclasses import replace

import keras
import pytest
from keras import callbacks

from sparktrain import SparkModel, optimizers, settings
from sparktrain.errors import SettingError
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.monitoring.progress import Progress
from tests.support import task
from tests.support.server import Run, status_of


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"callbacks": [callbacks.EarlyStopping]}, "must be an instance of keras.callbacks.Callback"),
        ({"callbacks": [callbacks.BackupAndRestore("b")]}, "BackupAndRestore cannot work.*checkpoint_dir"),
        ({"callbacks": [callbacks.ModelCheckpoint("m.keras", save_freq=5)]}, 'needs save_freq="epoch"'),
        ({"class_weight": [1, 2]}, "class_weight must be a dict"),
        ({"class_weight": {0: -1}}, "weight must be a number above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_spark_is_needed(options, words):
    with pytest.raises(SettingError, match=words):
        SparkModel(task.classifier()).fit(*task.data(), **options)


def test_a_rate_callback_needs_a_rate_that_it_can_set():
    model, plateau = task.classifier(), [callbacks.ReduceLROnPlateau()]
    with pytest.raises(SettingError, match="not used under GradientAdam"):
        KerasCallbacks.checked(
            plateau, model, settings.training(optimizer=optimizers.GradientAdam(), frequency="batch")
        )
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse")
    with pytest.raises(SettingError, match="has a schedule"):
        KerasCallbacks.checked(plateau, model, settings.Training())


def test_only_a_users_own_batch_hook_is_warned_about(caplog):
    stock = [callbacks.TensorBoard(), callbacks.TerminateOnNaN(), callbacks.CSVLogger("log")]
    assert not KerasCallbacks.checked(stock, task.classifier(), settings.Training()).may_steer
    assert not caplog.text
    assert KerasCallbacks.checked(
        callbacks.LambdaCallback(on_train_batch_end=print), task.classifier(), settings.Training()
    ).may_steer
    assert "on_train_batch_end will not be called" in caplog.text


@pytest.mark.parametrize(
    ("verbose", "terminal", "live"), [("auto", True, True), ("auto", False, False), (1, False, True), (2, True, False)]
)
def test_the_bar_is_live_only_where_somebody_watches(verbose, terminal, live, capsys, monkeypatch):
    monkeypatch.setattr("sparktrain.monitoring.progress._is_terminal", lambda: terminal)
    progress, run = Progress(verbose=verbose), Run(epochs=4)
    run.join("0")
    progress.update(replace(status_of(run.state), epoch=1, completion=0.4, seconds_left=75, loss=0.5))
    progress.epoch(2, 4, {"loss": 0.4})
    progress.close()
    out = capsys.readouterr().out
    assert "Epoch 2/4 - 0s - loss: 0.4000\n" in out
    assert ("\r" in out, "40%" in out, "01:15 left, loss: 0.5000" in out) == (live,) * 3
