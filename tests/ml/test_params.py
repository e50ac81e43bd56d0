import inspect

import keras
import numpy as np
import pytest
from pyspark.ml.tuning import ParamGridBuilder

from sparktrain import SparkModel
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.ml import KerasEstimator, KerasModel
from sparktrain.model.packing import copies
from tests.support import task
from tests.support.stages import UNUSUAL, capitalized


def test_every_param_has_an_argument_a_setter_and_a_getter():
    estimator = KerasEstimator()
    arguments = inspect.signature(KerasEstimator).parameters
    assert {param.name for param in estimator.params} == set(arguments) == {"model", *UNUSUAL}
    for name, value in UNUSUAL.items():
        if estimator.isDefined(name):
            assert estimator.getOrDefault(name) == arguments[name].default != value
        assert getattr(estimator, f"set{capitalized(name)}")(value) is estimator
        assert getattr(estimator, f"get{capitalized(name)}")() == value
    assert "epochs: passes over all rows (>= 1) (default: 1, current: 7)" in estimator.explainParams()


def test_values_are_converted_and_none_restores_the_default():
    estimator = KerasEstimator(epochs=3.0, batchSize=np.int32(8), numWorkers=2, weightCol="w")
    assert [(type(value), value) for value in (estimator.getEpochs(), estimator.getBatchSize())] == [(int, 3), (int, 8)]
    estimator.setParams(numWorkers=None, weightCol=None, epochs=None)
    assert (estimator.getNumWorkers(), estimator.isSet("weightCol"), estimator.getEpochs()) == (None, False, 1)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"epochs": 0}, "epochs must be a whole number of 1 or more"),
        ({"batchSize": 2.5}, "batchSize must be a whole number"),
        ({"handleInvalid": "skipp"}, "Did you mean 'skip'"),
        ({"frequency": "step"}, "frequency must be 'auto' or 'epoch' or 'batch'"),
        ({"scheduleSteps": "workers"}, "scheduleSteps must be .* Did you mean 'worker'"),
        ({"port": range(8000, 8010)}, 'a range such as "8000-8009"'),
        ({"port": 70000}, "port must be"),
        ({"host": "http://driver"}, "with no scheme"),
        ({"batch_size": 8}, "no Param 'batch_size'. Did you mean 'batchSize'"),
    ],
)
def test_a_bad_value_is_refused_as_it_is_set(params, message):
    with pytest.raises(SettingError, match=message):
        KerasEstimator().setParams(**params)


def test_a_bad_value_in_a_grid_is_refused_before_any_fit():
    with pytest.raises(SettingError, match="epochs"):
        ParamGridBuilder().addGrid(KerasEstimator().epochs, [1, -1]).build()


@pytest.mark.parametrize(
    ("params", "expected"), [({}, ("auto", "auto")), ({"frequency": "epoch", "scheduleSteps": "run"}, ("epoch", "run"))]
)
def test_rounds_and_schedule_steps_reach_the_fit(monkeypatch, params, expected):
    trainings = []

    def fit(self, *_, **__):
        trainings.append(self._training)
        return keras.callbacks.History()

    monkeypatch.setattr(SparkModel, "fit", fit)
    monkeypatch.setattr(KerasModel, "_check_free", lambda *_: None)
    KerasEstimator(model=task.classifier(), **params).fit(None)
    assert [(training.frequency, training.schedule_steps) for training in trainings] == [expected]
    assert SparkModel(task.classifier())._training.frequency == "auto"


def test_keep_and_no_compression_reach_the_fit(monkeypatch):
    trainers = []
    monkeypatch.setattr(SparkModel, "fit", lambda self, *_, **__: trainers.append(self) or keras.callbacks.History())
    monkeypatch.setattr(KerasModel, "_check_free", lambda *_: None)
    KerasEstimator(model=task.classifier(), handleInvalid="keep", compression="none").fit(None)
    bundle = trainers[0]._bundle()
    assert (bundle.keeps_nan, bundle.skip, trainers[0]._training.compression) == (True, False, None)


def test_what_cannot_be_a_stage_is_refused_by_name():
    first = keras.Input((2,))
    with pytest.raises(ModelError, match=r"has 2 outputs.*SparkModel"):
        KerasEstimator(model=keras.Model(first, [first + 1, first * 2]))
    with pytest.raises(ModelError, match=r"not a builtins\.str"):
        KerasEstimator(model="shop.keras")
    with pytest.raises(SettingError, match="has no model"):
        KerasEstimator().fit(None)
    with pytest.raises(ModelError, match="not compiled"):
        KerasEstimator(model=keras.Model(first, first + 1)).fit(None)
    with pytest.raises(DataError, match="takes a DataFrame, not ndarray"):
        KerasModel(model=task.classifier()).transform(np.zeros((2, task.FEATURES)))


def test_a_copy_has_its_own_params_and_the_same_uid():
    model, other = task.classifier(), task.classifier()
    estimator = KerasEstimator(model=model, epochs=2)
    copy = estimator.copy({estimator.model: other, estimator.batchSize: 8}).setEpochs(5)
    assert (copy.uid, copy.getModel(), copy.getBatchSize(), copy.getEpochs()) == (estimator.uid, other, 8, 5)
    assert (estimator.getModel(), estimator.getBatchSize(), estimator.getEpochs()) == (model, 32, 2)
    assert estimator.copy().getModel() is model

    stage = KerasModel(model=model, predictionCol="a")
    copy = stage.copy({stage.predictionCol: "b"})
    assert (copy.model, copy.getPredictionCol(), stage.getPredictionCol()) == (model, "b", "a")


def test_the_model_that_is_trained_keeps_what_a_keras_file_forgets():
    model = task.classifier(keras.layers.Dense(3))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.optimizer.learning_rate = 0.25
    model.optimizer.iterations.assign(40)
    model.weights[1].trainable = False

    clone = copies.clone(model, {})
    assert task.same_weights(clone.get_weights(), model.get_weights())
    assert (float(clone.optimizer.learning_rate), int(clone.optimizer.iterations)) == (0.25, 40)
    assert [weight.trainable for weight in clone.weights] == [True, False, True, True]
