from pathlib import Path

import keras
import numpy as np
import pytest

import sparktrain
from sparktrain import SparkModel
from sparktrain.errors import ModelError, StorageError
from sparktrain.model import files, notes
from sparktrain.storage import locate
from tests.support import task


def test_a_custom_layer_is_asked_for_by_name_and_then_loads(tmp_path):
    class Wide(keras.layers.Dense):
        pass

    model, path = task.classifier(Wide(3)), tmp_path / "m.keras"
    SparkModel(model).save(path)
    with pytest.raises(ModelError, match=r"uses the class Wide\. Pass that in custom_objects"):
        sparktrain.load(path)
    loaded = sparktrain.load(path, custom_objects={"Wide": Wide})
    assert task.same_weights(loaded.model.get_weights(), model.get_weights())


def test_a_file_that_holds_code_opens_only_on_request(tmp_path):
    SparkModel(task.classifier(keras.layers.Lambda(lambda x: x * 2))).save(path := tmp_path / "m.keras")
    with pytest.raises(ModelError, match="safe_mode=False"):
        sparktrain.load(path)
    assert sparktrain.load(path, safe_mode=False).model.layers[0](np.ones((1, 1))) == 2


def test_a_model_that_is_not_finite_never_replaces_a_good_file(tmp_path):
    spark_model, path = SparkModel(task.classifier()), tmp_path / "m.keras"
    spark_model.save(path)
    good = path.read_bytes()
    spark_model.model.weights[1].assign(np.full(task.CLASSES, np.inf))
    with pytest.raises(ModelError, match="NaN or infinity"):
        spark_model.save(path)
    assert path.read_bytes() == good


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(StorageError, match=r"m\.keras: there is no such file"):
        sparktrain.load(path := tmp_path / "m.keras")
    SparkModel(task.classifier()).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="cut short"):
        sparktrain.load(path)


def test_a_file_with_notes_of_format_version_1_still_says_how_it_is_fed():
    model = files.load(
        locate(Path(__file__).parents[1] / "stored" / "notes-format-1" / "model.keras"),
        custom_objects=None,
        safe_mode=True,
    )
    assert notes.of(model) == notes.Notes({"features_col": ["a", "b"], "label_col": "y"}, True, [7])
