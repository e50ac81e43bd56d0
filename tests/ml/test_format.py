import json
import shutil
from pathlib import Path

import numpy as np

from sparktrain.ml import KerasEstimator, KerasModel
from sparktrain.model.signature import outputs

# Written once, with Keras 3.6. Never write it again: users have folders like it.
FORMAT_1 = Path(__file__).parents[1] / "stored" / "ml-format-1"


def test_a_stage_in_format_1_still_loads():
    stage = KerasModel.load(FORMAT_1)
    assert (stage.uid, stage.history) == ("KerasEstimator_0123456789ab", {"loss": [0.5, 0.25]})
    chosen = {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}
    assert chosen == {"featuresCol": "basket", "handleInvalid": "skip", "epochs": 2, "seed": 7}

    model = stage.model
    assert (model(np.array([[10.0, 100.0]]))[0, 0], outputs.meaning_of(model)) == (207, "logits")
    assert (float(model.optimizer.learning_rate), [weight.trainable for weight in model.weights]) == (
        0.25,
        [True, False],
    )


def test_a_stored_stage_keeps_its_frequency_and_counts_a_workers_steps_through_another_save(tmp_path):
    KerasModel.load(FORMAT_1).save(tmp_path / "again")
    shutil.copytree(FORMAT_1, tmp_path / "estimator")  # An estimator's folder differs only in the class that it names.
    metadata = tmp_path / "estimator" / "metadata" / "part-00000"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"class": "sparktrain.ml.KerasEstimator"}))
    for stage in (KerasModel.load(tmp_path / "again"), KerasEstimator.load(tmp_path / "estimator")):
        assert (stage.getFrequency(), stage.getScheduleSteps()) == ("epoch", "worker")


def test_a_new_stage_comes_back_with_the_defaults_of_today(tmp_path):
    KerasEstimator().save(tmp_path / "stage")
    stage = KerasEstimator.load(tmp_path / "stage")
    assert (stage.getFrequency(), stage.getScheduleSteps()) == ("auto", "auto")
