import secrets

import keras
import pytest

import sparktrain
from sparktrain import SparkModel
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import CheckpointError
from sparktrain.model import weights
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import locate
from tests.support import task
from tests.support.relay import kill, servers

pytestmark = pytest.mark.slow


def test_a_run_goes_on_from_its_checkpoints_on_hdfs(spark, hdfs):
    folder, frame = f"{hdfs.uri}/{secrets.token_hex(4)}", task.frame(spark)

    def fit(epochs, **options):
        """With a new model each time, as after a restart."""
        spark_model = SparkModel(task.classifier(), frequency="epoch", **options)
        history = spark_model.fit(frame, epochs=epochs, checkpoint_dir=f"{folder}/run", output=f"{folder}/m.keras")
        assert task.keeps_up_with_keras(spark_model.model)
        return spark_model, history.history["loss"]

    first, losses = fit(2, num_workers=2)
    assert (first.report.pushes_applied, len(losses)) == (4, 2)

    # More epochs: only the new ones are trained, by the run's own two workers and not one for each slot.
    longer, more_losses = fit(3)
    assert (longer.report.pushes_applied, len(longer.report.workers)) == (2, 2)
    assert more_losses[:2] == losses
    assert more_losses[2] < 0.7 * losses[0]

    with pytest.warns(UserWarning, match="none of the 3 is left") as warned:
        done, same_losses = fit(3)
    assert [warning.filename for warning in warned if "is left" in str(warning.message)] == [__file__]
    assert (done.report.pushes_applied, same_losses) == (0, more_losses)
    assert task.same_weights(done.model.get_weights(), longer.model.get_weights())

    other, last_losses = fit(4, num_workers=1)
    assert (other.report.pushes_applied, [one.rows for one in other.report.workers]) == (1, [task.ROWS])
    assert (last_losses[:3], len(last_losses)) == (more_losses, 4)

    assert locate(folder).names() == ["m.keras", "run"]
    assert task.same_weights(sparktrain.load(f"{folder}/m.keras").model.get_weights(), other.model.get_weights())


def test_resume_false_starts_again(spark, tmp_path):
    for _ in range(2):
        spark_model = SparkModel(task.classifier(), num_workers=1)
        spark_model.fit(*task.data(), checkpoint_dir=tmp_path / "run", resume=False)
        assert spark_model.report.pushes_applied == 1
        assert task.keeps_up_with_keras(spark_model.model)


def test_a_resume_trains_against_the_checkpoints_frozen_weights_not_the_new_models(spark, tmp_path):
    def build(seed):
        frozen = keras.layers.Dense(8, kernel_initializer=keras.initializers.Orthogonal(seed=seed), trainable=False)
        scaling = keras.layers.Normalization()
        scaling.adapt(task.data()[0] + 9 * seed)
        return task.classifier(scaling, frozen)

    SparkModel(build(0), num_workers=1).fit(*task.data(), checkpoint_dir=tmp_path / "run")
    history = SparkModel(model := build(1)).fit(*task.data(), epochs=4, checkpoint_dir=tmp_path / "run")
    assert task.keeps_up_with_keras(model)
    assert history.history["loss"][1] < history.history["loss"][0]


@pytest.mark.parametrize(("first", "split"), [("frame", 0.0), ("frame", 0.25), ("rdd", 0.0), ("arrays", 0.25)])
def test_a_checkpoint_takes_its_own_rows_in_any_form_and_refuses_others(spark, tmp_path, first, split):
    def fit(*data, output):
        options = {"checkpoint_dir": tmp_path / "run", "output": tmp_path / output, "validation_split": split}
        SparkModel(model, num_workers=2).fit(*data, **options)

    (x, y), model = task.data(64), task.classifier()
    frame = task.frame(spark, x, y, partitions=3)
    fit(*{"frame": [frame], "rdd": [frame.rdd], "arrays": [x, y]}[first], output="yesterday.keras")
    trained, files = model.get_weights(), sorted((tmp_path / "run").iterdir())

    model, other = task.classifier(), x.copy()
    other[-1, -1] += 1
    with pytest.raises(CheckpointError, match=r"of a run on other rows: those were as many.*\n.*resume=False"):
        fit(other, y, output="today.keras")
    assert task.same_weights(model.get_weights(), task.classifier().get_weights())
    assert (sorted((tmp_path / "run").iterdir()), (tmp_path / "today.keras").exists()) == (files, False)

    with pytest.warns(UserWarning, match="none of the 1 is left"):
        fit(task.frame(spark, x[::-1], y[::-1], partitions=2), output="again.keras")
    assert task.same_weights(model.get_weights(), trained)


def test_a_fit_on_the_folder_of_a_live_one_is_refused_and_that_one_keeps_its_own_model(spark, tmp_path):
    def start_another_then_lose_the_server(epoch, _logs):
        if epoch == 1:
            for resume in (True, False):
                with pytest.raises(CheckpointError, match="is in use by another run"):
                    SparkModel(task.classifier()).fit(-x, y, checkpoint_dir=tmp_path / "run", resume=resume)
            kill(servers())

    x, y = task.data()
    spark_model = SparkModel(task.classifier(), num_workers=1)
    hook = keras.callbacks.LambdaCallback(on_epoch_end=start_another_then_lose_the_server)
    assert spark_model.fit(x, y, epochs=3, checkpoint_dir=tmp_path / "run", callbacks=[hook]).epoch == [0, 1, 2]
    assert (task.keeps_up_with_keras(spark_model.model), spark_model.report.restores) == (True, 1)


def test_a_fit_that_stopped_early_returns_its_best_model_again(spark, tmp_path):
    def fit():
        stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        options = {"checkpoint_dir": tmp_path / "run", "output": tmp_path / "m.keras", "callbacks": [stopping]}
        # With the wrong labels, validation gets worse as the model learns.
        history = SparkModel(task.classifier(), num_workers=2).fit(
            x, y, epochs=9, validation_data=(x, (y + 1) % task.CLASSES), **options
        )
        saved = sparktrain.load(tmp_path / "m.keras").evaluate(x, (y + 1) % task.CLASSES)
        return history.history["val_loss"], saved["loss"]

    x, y = task.data()
    losses, saved = fit()
    assert (len(losses), saved) == (2, pytest.approx(losses[0], rel=1e-4))
    with pytest.warns(UserWarning, match="A callback stopped the checkpoint's run after epoch 2"):
        assert fit() == (losses, saved)


def test_a_checkpoint_with_no_fingerprint_resumes_and_gets_one(spark, tmp_path):
    """As those of formats 1 to 3 are read."""
    (x, y), model, folder = task.data(64), task.classifier(), tmp_path / "run"
    layout, tensors = weights.starting_point(model)
    Checkpoints(locate(folder), layout).write(
        Snapshot(layout, tensors, optimizer="Adam", version=1, workers=1, epoch=1)
    )
    assert SparkModel(model).fit(x, y, epochs=2, checkpoint_dir=folder).epoch == [1]
    with pytest.raises(CheckpointError, match="those were 64, and these are 60"):
        SparkModel(model).fit(x[:60], y[:60], epochs=3, checkpoint_dir=folder)
