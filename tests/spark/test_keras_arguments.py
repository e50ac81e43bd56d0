"""Keras's own arguments to fit, evaluate and predict, against Keras."""

import keras
import numpy as np
import pytest

from sparktrain import SparkModel
from sparktrain.errors import CheckpointError, SettingError
from sparktrain.layers import ServerEmbedding
from tests.support import task
from tests.support.counting import ROWS, counting, numbered, seen

pytestmark = pytest.mark.slow


def scheduled():
    model = task.classifier()
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 10, 0.5)
    model.compile(
        keras.optimizers.SGD(rate), "sparse_categorical_crossentropy", metrics=["sparse_categorical_accuracy"]
    )
    return model


def test_one_worker_gives_the_history_and_weights_of_keras():
    def fits(trainer):
        numbers, options = [], {"steps_per_epoch": 5, "shuffle": False, "verbose": 0, "validation_batch_size": 7}
        options |= {"validation_data": task.data(50, seed=1), "batch_size": 32}
        watch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: numbers.append(epoch))
        first = trainer.fit(*task.data(), epochs=3, validation_freq=[1, 3], **options)
        second = trainer.fit(*task.data(), initial_epoch=3, epochs=7, validation_freq=2, callbacks=[watch], **options)
        return first.history, second.history, (second.epoch, numbers, second.params["epochs"], second.params["steps"])

    ours, theirs = scheduled(), scheduled()
    *found, numbers = fits(SparkModel(ours, num_workers=1))
    *expected, their_numbers = fits(theirs)

    assert numbers == their_numbers == ([3, 4, 5, 6], [3, 4, 5, 6], 7, 5)
    for mine, other in zip(found, expected, strict=True):
        assert mine == {name: pytest.approx(values, rel=1e-4) for name, values in other.items()}
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-5)


@pytest.mark.parametrize("mode", ["asynchronous", "synchronous"])
@pytest.mark.usefixtures("scattered")
def test_steps_are_of_all_workers_and_go_on_through_the_rows_also_after_a_resume(spark, tmp_path, mode):
    logs, counts = tmp_path / "rows", []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(seen(logs))))
    for epochs, workers in ((3, 2), (8, 3 if mode == "asynchronous" else 2)):
        options = {"num_workers": workers, "mode": mode, "scale_learning_rate": False}
        model = SparkModel(task.classifier(), transform=counting(logs), **options)
        model.fit(*numbered(), epochs=epochs, steps_per_epoch=32, callbacks=[count], checkpoint_dir=tmp_path / "run")

    assert counts == [32 * 32 * epoch for epoch in range(1, 9)]
    times = np.bincount(seen(logs), minlength=ROWS)
    # Workers with rows of their own have a few more or fewer than half each.
    assert np.mean(times == 2) >= (1 if mode == "asynchronous" else 0.95)


def test_a_checkpoint_keeps_the_numbers_of_its_runs_epochs(spark, tmp_path, capsys):
    def fit(**options):
        model = SparkModel(task.classifier(), num_workers=1)
        return model.fit(*task.data(), checkpoint_dir=tmp_path / "run", verbose=2, **options).epoch

    assert fit(initial_epoch=10, epochs=12) == [10, 11]
    assert fit(initial_epoch=12, epochs=13) == [10, 11, 12]
    assert "going on after epoch 12\n" in (printed := capsys.readouterr().out)
    assert printed.count("Epoch 11/12 ") == printed.count("Epoch 13/13 ") == 1
    with pytest.raises(CheckpointError, match="began with epoch 11 and has finished epoch 13, and this fit is from 21"):
        fit(initial_epoch=20, epochs=21)
    assert fit(epochs=20, callbacks=[keras.callbacks.EarlyStopping("loss", 100, 1)])[-1] == 14
    with pytest.raises(CheckpointError, match="has finished epoch 15"):
        fit(initial_epoch=20, epochs=21)


def test_evaluate_lists_and_prints_as_keras_does(spark, capsys):
    inputs = keras.Input((task.FEATURES,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in ("z", "a")])
    model.compile("sgd", ["mse", "mae"], metrics=[["mse", "mae"], ["mape"]])
    x, y = task.data(64)
    expected = model.evaluate(x, [y + 1, y + 2], verbose=0)

    found = SparkModel(model).evaluate(x, [y + 1, y + 2], return_dict=False)
    assert (found, capsys.readouterr().out) == (pytest.approx(expected, rel=1e-4), "")
    model = task.classifier()
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert SparkModel(model).evaluate(task.frame(spark), return_dict=False, verbose=2) == pytest.approx(np.log(4))
    SparkModel(model).predict(x, verbose=1)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Evaluated", "Predicted"]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("fit", {"validation_steps": 3}, r"fit does not take Keras's validation_steps.\n.*validation_data"),
        ("fit", {"x": 1}, "first argument"),
        ("evaluate", {"steps": 3}, r"df\.limit"),
        ("predict", {"callbacks": []}, "Only fit calls callbacks"),
        ("fit", {"initial_epoch": 2, "epochs": 2}, "number of the last epoch"),
        ("fit", {"steps_per_epoch": 0}, "steps_per_epoch must be a whole number of 1 or more"),
        ("fit", {"steps_per_epoch": 2, "validation_steps": None}, "2 are too few for 3"),
        ("fit", {"validation_freq": [0]}, "Each of validation_freq"),
    ],
)
def test_an_argument_that_cannot_work_is_named(spark, method, options, message):
    with pytest.raises(SettingError, match=message):
        getattr(SparkModel(task.classifier(), num_workers=3), method)(task.frame(spark), **options)


def test_short_epochs_train_an_embedding_table_on_every_row(spark):
    ids = np.arange(256)
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(256, 1, embeddings_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    trained = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: trained.append(np.count_nonzero(model(ids))))
    SparkModel(model, num_workers=1).fit(ids, np.ones(256), epochs=3, steps_per_epoch=3, callbacks=[watch])

    assert trained == [96, 192, 256]
