import secrets

import keras
import pytest

import sparktrain
from sparktrain import SparkModel
from sparktrain.storage import locate
from tests.support import task

pytestmark = pytest.mark.slow


def test_a_run_goes_on_from_its_checkpoints_on_hdfs(spark, hdfs):
    folder, frame = f"{hdfs.uri}/{secrets.token_hex(4)}", task.frame(spark)

    def fit(epochs, **options):
        """With a new model each time, as after a restart."""
        spark_model = SparkModel(task.classifier(), frequency="epoch", **options)
        history = spark_model.fit(frame, epochs=epochs, checkpoint_dir=f"{folder}/run", output=f"{folder}/m.keras")
        assert task.has_learned(spark_model.model)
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
        assert task.has_learned(spark_model.model)


def test_a_resume_trains_against_the_checkpoints_frozen_weights_not_the_new_models(spark, tmp_path):
    def build(seed):
        frozen = keras.layers.Dense(8, kernel_initializer=keras.initializers.Orthogonal(seed=seed), trainable=False)
        scaling = keras.layers.Normalization()
        scaling.adapt(task.data()[0] + 9 * seed)
        return task.classifier(scaling, frozen)

    SparkModel(build(0), num_workers=1).fit(*task.data(), checkpoint_dir=tmp_path / "run")
    history = SparkModel(model := build(1)).fit(*task.data(), epochs=4, checkpoint_dir=tmp_path / "run")
    assert task.has_learned(model)
    assert history.history["loss"][1] < history.history["loss"][0]
