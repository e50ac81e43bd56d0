import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from sparktrain.errors import ModelError, StorageError
from sparktrain.ml import KerasEstimator, KerasModel
from sparktrain.model.packing import copies
from sparktrain.storage import Location, locate
from tests.support import task
from tests.support.stages import UNUSUAL, settings_of

METADATA = "metadata/part-00000"


class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def constant(value):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.weights[1].assign([value])
    return KerasModel(model=model, predictionCol=f"always {value}")


def constant_at(path):
    stage = KerasModel.load(path)
    assert stage.getPredictionCol() == f"always {int(stage.model.weights[1][0])}"
    return int(stage.model.weights[1][0])


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def edit(folder, **changes):
    (folder / METADATA).write_text(json.dumps(json.loads((folder / METADATA).read_text()) | changes))


def test_an_estimator_comes_back_with_every_param_and_its_model_as_it_was(tmp_path):
    model = task.classifier(keras.layers.Dense(3))
    model.compile("rmsprop", "sparse_categorical_crossentropy")
    model.optimizer.learning_rate = 0.25
    model.weights[0].trainable = False
    estimator = KerasEstimator(model=model, **UNUSUAL)
    estimator.save(tmp_path / "stage")

    loaded = KerasEstimator.load(tmp_path / "stage")
    assert settings_of(loaded) == settings_of(estimator)
    copy = loaded.getModel()
    assert task.same_weights(copy.get_weights(), model.get_weights())
    assert (type(copy.optimizer), float(copy.optimizer.learning_rate)) == (keras.optimizers.RMSprop, 0.25)
    assert (copy.loss, [weight.trainable for weight in copy.weights]) == (model.loss, [False, True, True, True])


def test_an_estimator_that_awaits_its_model_from_a_grid_can_be_saved(tmp_path):
    KerasEstimator(epochs=3).save(tmp_path)
    loaded = KerasEstimator.load(tmp_path)
    assert (loaded.getModel(), loaded.getEpochs(), loaded.isSet("batchSize")) == (None, 3, False)


def test_what_is_stored_is_json_and_a_plain_keras_file(tmp_path):
    constant(3).save(tmp_path)
    metadata = json.loads((tmp_path / METADATA).read_text())
    assert (metadata["class"], metadata["sparktrainFormat"]) == ("sparktrain.ml.KerasModel", 1)
    assert files_in(tmp_path) == [METADATA, metadata["modelFile"]]
    with zipfile.ZipFile(tmp_path / metadata["modelFile"]) as archive:
        assert sorted(archive.namelist()) == ["config.json", "metadata.json", "model.weights.h5"]
    assert keras.saving.load_model(tmp_path / metadata["modelFile"])(np.zeros((1, 1)))[0, 0] == 3


def test_a_stage_is_replaced_only_when_asked_and_leaves_nothing_behind(tmp_path):
    constant(1).save(tmp_path)
    with pytest.raises(StorageError, match=r"already exists.*overwrite"):
        constant(2).save(tmp_path)
    assert constant_at(tmp_path) == 1
    constant(2).write().overwrite().save(tmp_path)
    assert (constant_at(tmp_path), len(files_in(tmp_path))) == (2, 2)


@pytest.mark.parametrize("failing", ["model-", "part-"])
@pytest.mark.parametrize("store", ["local", pytest.param("hdfs", marks=pytest.mark.slow)])
def test_a_failed_overwrite_keeps_the_old_stage(request, tmp_path, monkeypatch, store, failing):
    path = str(tmp_path)
    if store == "hdfs":
        request.getfixturevalue("spark")
        path = request.getfixturevalue("hdfs").uri + path
    constant(1).save(path)
    publish = Location.publish

    def run_out_of_space(target, source):
        if target.name.startswith(failing):
            raise StorageError("No space left.")
        publish(target, source)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "publish", run_out_of_space)
        with pytest.raises(StorageError, match="No space"):
            constant(2).write().overwrite().save(path)
    assert constant_at(path) == 1

    constant(3).write().overwrite().save(path)
    assert (constant_at(path), len(locate(path).names())) == (3, 2)


def test_a_model_that_has_turned_nan_does_not_replace_a_sound_one(tmp_path):
    constant(1).save(tmp_path)
    with pytest.raises(ModelError, match="NaN"):
        constant(np.nan).write().overwrite().save(tmp_path)
    assert constant_at(tmp_path) == 1


def test_a_folder_of_other_things_is_neither_overwritten_nor_loaded(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(StorageError, match=r"something other.*thesis\.txt"):
        constant(1).write().overwrite().save(tmp_path)
    assert files_in(tmp_path) == ["thesis.txt"]
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(StorageError, match="There is no saved KerasEstimator or KerasModel"):
            KerasModel.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sparktrainFormat": 2, "modelFile": 7}, "format 2, from a newer sparktrain.*Upgrade"),
        ({"class": "sparktrain.ml.KerasEstimator"}, "holds a sparktrain.ml.KerasEstimator, not a KerasModel"),
        ({"modelFile": "../other.keras"}, "damaged: it names the model"),
        ({"modelFile": "model-00000000.keras"}, "no such file"),
        ({"paramMap": {"epochs": -1}}, "damaged.*epochs must be"),
        ({"trainingState": {"frozen": [9]}}, "damaged"),
    ],
)
def test_metadata_that_cannot_be_trusted_is_refused(tmp_path, changes, message):
    constant(1).save(tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(StorageError, match=message):
        KerasModel.load(tmp_path)


def test_custom_code_is_not_stored_and_is_supplied_at_load(tmp_path):
    KerasModel(model=keras.Sequential([keras.Input((1,)), Doubled()])).save(tmp_path)
    config = next(tmp_path.glob("*.keras"))
    # As if the class had been defined in a notebook that is gone.
    with zipfile.ZipFile(config) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(config, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(__name__.encode(), b"__main__") if "json" in name else content)

    with pytest.raises(ModelError, match=r"(?s)Doubled.*custom_objects.*pipeline.*custom_object_scope"):
        KerasModel.load(tmp_path)
    assert KerasModel.load(tmp_path, custom_objects={"Doubled": Doubled}).model(np.ones((1, 1)))[0, 0] == 2
    with keras.saving.custom_object_scope({"Doubled": Doubled}):
        assert KerasModel.read().load(tmp_path).model(np.ones((1, 1)))[0, 0] == 2


def test_stored_code_runs_only_if_safe_mode_is_turned_off(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x + 4)])
    model.compile("sgd", "mse")
    KerasModel(model=copies.clone(model, {})).save(tmp_path)  # As a fit returns it.
    with pytest.raises(ModelError, match=r"(?s)safe_mode=False.*pipeline.*enable_unsafe_deserialization"):
        KerasModel.load(tmp_path)
    assert KerasModel.load(tmp_path, safe_mode=False).model(np.ones((1, 1)))[0, 0] == 5

    def as_a_pipeline_does():
        keras.config.enable_unsafe_deserialization()
        return KerasModel.load(tmp_path)

    with ThreadPoolExecutor(1) as thread:  # Keras's switch has no way back, but it is the thread's own.
        assert thread.submit(as_a_pipeline_does).result().model(np.ones((1, 1)))[0, 0] == 5
