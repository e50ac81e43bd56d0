import keras
import numpy as np
import pytest
from keras import layers, losses

from sparktrain.errors import ModelError, SettingError
from sparktrain.ml import columns
from sparktrain.model.signature import outputs


def own_loss(y, output):
    return keras.ops.square(y - output)


class Weighted(losses.BinaryCrossentropy):
    pass


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.last, self.first = layers.Dense(3), layers.Dense(5, "softmax")

    def call(self, x):
        return self.last(self.first(x))


@pytest.mark.parametrize(
    ("ending", "loss", "meaning"),
    [
        (lambda x: layers.Dense(3, "softmax")(x), "sparse_categorical_crossentropy", "probabilities"),
        (lambda x: layers.Dense(3, "sigmoid")(x), "categorical_crossentropy", "probabilities"),
        (lambda x: layers.Dense(1, "sigmoid")(x), "binary_crossentropy", "probabilities"),
        (lambda x: layers.Dense(1, "sigmoid")(x), "bce", "probabilities"),
        (lambda x: layers.Dense(2, "softmax")(x), "binary_crossentropy", "probabilities"),
        (lambda x: layers.Dense(3, "softmax")(x), losses.CategoricalCrossentropy(from_logits=True), "probabilities"),
        (lambda x: layers.Dense(1, "sigmoid")(x), losses.BinaryCrossentropy(from_logits=True), "probabilities"),
        (lambda x: layers.Softmax()(x), own_loss, "probabilities"),
        (lambda x: keras.ops.softmax(x), "mse", "probabilities"),
        (lambda x: keras.Sequential([layers.Dense(1), layers.Activation("sigmoid")])(x), None, "probabilities"),
        (lambda x: layers.Dense(3)(x), losses.SparseCategoricalCrossentropy(from_logits=True), "logits"),
        (lambda x: layers.Dense(1)(x), losses.BinaryFocalCrossentropy(from_logits=True), "logits"),
        (lambda x: layers.Dense(1)(x), Weighted(from_logits=True), "logits"),
        (lambda x: layers.Dense(3, "log_softmax")(x), own_loss, "logits"),
        (lambda x: layers.Dense(1)(x), "hinge", "logits"),
        (lambda x: layers.Dense(1)(x), "mse", "values"),
        (lambda x: layers.Dense(1, "sigmoid")(x), losses.Huber(), "values"),
        (lambda x: layers.Dense(3)(x), own_loss, "values"),
        (lambda x: layers.Dense(3, "sigmoid")(x), "binary_crossentropy", "values"),
        (lambda x: layers.Softmax()(layers.Reshape((2, 2))(x)), "categorical_crossentropy", "values"),
    ],
)
def test_the_loss_and_the_last_activation_tell_what_a_model_puts_out(ending, loss, meaning):
    x = keras.Input((4,))
    model = keras.Model(x, ending(x))
    if loss:
        model.compile("sgd", loss)
    assert outputs.meaning_of(model) == meaning


def test_a_subclassed_model_is_judged_by_its_loss_once_it_has_been_called():
    model = Subclassed()
    model.compile("sgd", losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(ModelError, match="Call it once on a batch"):
        outputs.shape_of(model)
    model(np.zeros((2, 4)))
    assert (outputs.shape_of(model), outputs.meaning_of(model)) == ((3,), "logits")


def test_class_scores_must_be_one_flat_list():
    with pytest.raises(SettingError, match=r"puts out shape \(2, 2\)"):
        columns.derive("output", "logits", (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("meaning", "cases"),
    [
        # The output, then rawPrediction, probability and prediction.
        ("probabilities", [([0.75], [0.25, 0.75], [0.25, 0.75], 1), ([0.5], [0.5, 0.5], [0.5, 0.5], 0)]),
        ("logits", [([40.0], [-40, 40], [np.exp(-40), 1], 1), ([-2000.0], [2000, -2000], [1, 0], 0)]),
        ("probabilities", [([0.5, 0.75, 0.75], [0.5, 0.75, 0.75], [0.25, 0.375, 0.375], 1), ([0.0] * 3,) * 3 + (0,)]),
        ("logits", [([0.0, 0.0, 1.0], [0, 0, 1], np.array([1, 1, np.e]) / (2 + np.e), 2)]),
        ("logits", [([-3000.0, 3000.0], [-3000, 3000], [0, 1], 1)]),
    ],
)
def test_the_jvm_derives_a_classifiers_columns(spark, meaning, cases):
    arrays = ", ".join(f"array({', '.join(f'{value}F' for value in case[0])})" for case in cases)
    # Through range(), or the optimizer would work the answers out before any row is run.
    frame = spark.range(len(cases) + 1, numPartitions=1).selectExpr(f"array({arrays}, NULL)[int(id)] AS output")
    added = columns.derive("output", meaning, (len(cases[0][0]),))
    frame = frame.select([added[role].named(role) for role in columns.CLASSIFIER])
    assert "Python" not in frame._jdf.queryExecution().executedPlan().toString()

    *rows, invalid = frame.collect()
    assert tuple(invalid) == (None, None, None)
    for row, (_, raw, probability, prediction) in zip(rows, cases, strict=True):
        np.testing.assert_allclose(row[0].toArray(), raw)
        np.testing.assert_allclose(row[1].toArray(), probability)
        assert row[2] == prediction
