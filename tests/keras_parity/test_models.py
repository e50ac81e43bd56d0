"""Kinds of models, of weights and of input, trained by Keras and by one worker. Or refused by name."""

import keras
import numpy as np
import pandas
import pytest
from keras import layers

from sparktrain import SparkModel
from sparktrain.errors import ModelError
from sparktrain.model.packing.serialized import SerializedModel
from tests.support.twins import ROWS, Case, compiled, integers, normal
from tests.support.versions import skip_on_oldest_keras

X, Y, CLASSES = normal(4), normal(1), integers(3)
WEIGHTS = np.linspace(0, 2, ROWS, dtype="float32")
WORDS = np.array(["red", "green", "grün"], object)[CLASSES]
# Every batch has a row of the full length, so Keras's one padded array gives the same batches.
SEQUENCES = [row[: 4 - number % 4] + 1 for number, row in enumerate(integers(5, 4))]
PADDED = keras.utils.pad_sequences(SEQUENCES, padding="post")
INCOMES = np.float32([80_000, 1, 1, 1]) + X * np.float32([40_000, 1, 1, 1])


def stack(*body, shape=(4,), dtype=None, **options):
    return compiled(keras.Sequential([keras.Input(shape, dtype=dtype), *body]), **options)


def classifier(loss="sparse_categorical_crossentropy"):
    return stack(layers.Dense(3, "softmax"), loss=loss, weighted_metrics=["accuracy"])


def pooled(length):
    body = [layers.Embedding(7, 2, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return stack(*body, shape=(length,), dtype="int32")


def tagger():
    body = [layers.Embedding(7, 2, mask_zero=True), layers.Dense(3, "softmax")]
    return stack(*body, shape=(4,), dtype="int32", loss="sparse_categorical_crossentropy", metrics=["accuracy"])


def two_headed(nest):
    size, word = keras.Input((4,), name="size"), keras.Input((), dtype="string", name="word")
    coded = layers.StringLookup(vocabulary=["red", "grün"], output_mode="one_hot")(word)
    both = layers.Concatenate()([size, coded])
    outputs = {"kind": layers.Dense(3, "softmax", name="kind")(both), "price": layers.Dense(1, name="price")(both)}

    def nested(parts):
        return parts if nest is dict else list(parts.values())

    return compiled(
        keras.Model(nested({"size": size, "word": word}), nested(outputs)),
        loss=nested({"kind": "sparse_categorical_crossentropy", "price": "mae"}),
        loss_weights=nested({"kind": 2.0, "price": 0.5}),
        metrics=nested({"kind": ["accuracy"], "price": ["mse"]}),
    )


def shared_and_frozen():
    start, twice = keras.Input((4,)), layers.Dense(4, "tanh")
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()], trainable=False)
    inner.layers[1].trainable = True  # Its statistics move, though its model is frozen.
    last = layers.Dense(1)
    model = keras.Model(start, last(inner(twice(twice(start)))))
    last.bias.trainable = False
    return compiled(model)


class Penalized(layers.Layer):
    """It adds a loss, and keeps a running value in a weight that no gradient trains."""

    def build(self, shape):
        self.level = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        self.add_loss(0.1 * keras.ops.mean(x * x))
        if training:
            self.level.assign(0.5 * self.level + keras.ops.mean(x))
        return x - self.level


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.penalized, self.last = layers.Dense(3), Penalized(), layers.Dense(1)

    def call(self, x, training=False):
        return self.last(self.penalized(self.first(x["left"] - x["right"]), training=training))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        return super().train_step((2 * x, y))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean(keras.ops.abs(y - y_pred) ** 1.5)


class Task(keras.Model):
    """What a keras-hub task does: it compiles itself, and preprocesses in fit and predict_on_batch."""

    def __init__(self, preprocessor=None, **options):
        start = keras.Input((4,))
        super().__init__(start, layers.Dense(1)(start), **options)
        self.preprocessor = preprocessor
        self.compile()

    def get_config(self):
        return {"name": self.name, "preprocessor": keras.saving.serialize_keras_object(self.preprocessor)}

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))

    def compile(self, optimizer="adam", loss="auto", *, metrics="auto", **options):
        loss = keras.losses.Huber() if loss == "auto" else loss
        metrics = [keras.metrics.MeanAbsoluteError()] if metrics == "auto" else metrics
        super().compile(optimizer, loss, metrics=metrics, **options)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return keras.utils.pack_x_y_sample_weight(self.preprocessor(x) if self.preprocessor else x, y, sample_weight)

    def fit(self, x, y, **options):
        return super().fit(self.preprocess_samples(x), y, **options)

    def predict_on_batch(self, x):
        return super().predict_on_batch(self.preprocess_samples(x))


class Restorable(Task):
    def compile_from_config(self, config):
        self.compile(**keras.saving.deserialize_keras_object(config))


class Forgetful(Task):
    def compile_from_config(self, config):
        self.compile()


class Rescaled(keras.Sequential):
    def fit(self, x, y, **options):
        return super().fit(x / 255, y, **options)


class Weighted(keras.Loss):
    """Its get_config, which it inherits, leaves both arguments out."""

    def __init__(self, factors=None, base=keras.losses.mean_squared_error, **options):
        super().__init__(**options)
        self.factors, self.base = factors, base

    def call(self, y, guess):
        return self.base(y, guess) * (1.0 if self.factors is None else self.factors[0])


def adapted():
    model = stack(layers.Dense(3), layers.EinsumDense("ab,bc->ac", 1))
    for layer in model.layers:
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(np.full(layer.lora_kernel_b.shape, 0.3, "float32"))
    return compiled(model)


def zeros(rate):
    return stack(layers.Dense(1, kernel_initializer="zeros"), optimizer=keras.optimizers.SGD(rate))


def normalizing():
    return stack(layers.BatchNormalization(), layers.Dense(1, kernel_initializer="zeros"))


def in_front(batch):
    return keras.utils.pad_sequences(batch, 4, padding="pre")


CASES = {
    "not built yet": Case(lambda: compiled(keras.Sequential([layers.Dense(3, "relu"), layers.Dense(1)])), X, Y),
    "shared, nested and frozen layers": Case(shared_and_frozen, X, Y),
    "subclassed, on a dict": Case(lambda: compiled(Subclassed()), {"left": X, "right": normal(4, seed=1)}, Y),
    "own train_step and compute_loss": Case(lambda: compiled(OwnStep([keras.Input((4,)), layers.Dense(1)])), X, Y),
    "a task with its default loss": Case(lambda: compiled(Task(), loss="auto"), X, Y),
    "a task that restores its compile": Case(lambda: compiled(Restorable(), loss="mae", metrics=["mse"]), X, Y),
    "a task with a loss, its weight and metrics of one's own": Case(
        lambda: task(loss=keras.losses.Huber(0.1), loss_weights=100.0, metrics=["mse"], weighted_metrics=["mae"]), X, Y
    ),
    "a task with a preprocessor": Case(lambda: compiled(Task(layers.Rescaling(0.5, 1))), X, Y),
    "LoRA, with matrices that are trained already": Case(adapted, X, Y),
    "float64": Case(lambda: stack(layers.Dense(1, dtype="float64"), dtype="float64"), X.astype(float), Y),
    "mixed precision": Case(
        lambda: stack(layers.Dense(3, dtype="mixed_bfloat16"), layers.Dense(1)), X, Y, tolerance=3e-3
    ),
    "several steps a call, and a batch size that nothing relies on": Case(
        lambda: compiled(keras.Sequential([keras.Input((4,), batch_size=5), layers.Dense(1)]), steps_per_execution=2),
        X,
        Y,
    ),
    "pandas, with sample weights": Case(
        classifier, pandas.DataFrame(X), pandas.Series(CLASSES), {"sample_weight": WEIGHTS}, keras_x=X
    ),
    "class weights": Case(classifier, X, CLASSES, {"class_weight": {0: 3.0, 2: 0.25}}),
    "class weights, one-hot": Case(
        lambda: classifier("categorical_crossentropy"), X, np.eye(3)[CLASSES], {"class_weight": {0: 3.0, 1: 0.0}}
    ),
    "weights for each step": Case(tagger, PADDED, PADDED % 3, {"sample_weight": np.abs(X)}),
    # Whole batches: in Keras itself, how an output's own loss weighs a short one depends on how the step is traced.
    "lists and strings, with weights": Case(
        lambda: two_headed(list), [X, WORDS], [CLASSES, Y], {"sample_weight": WEIGHTS}, batch_size=6
    ),
    "dicts, with weights for each output": Case(
        lambda: two_headed(dict),
        {"word": WORDS, "size": X},
        {"price": Y, "kind": CLASSES},
        {"sample_weight": {"price": WEIGHTS, "kind": WEIGHTS[::-1]}},
        batch_size=6,
    ),
    "lists, with weights for one output of two": Case(
        lambda: two_headed(list), [X, WORDS], [CLASSES, Y], {"sample_weight": [None, WEIGHTS]}, batch_size=6
    ),
    "ragged rows, open length": Case(lambda: pooled(None), SEQUENCES, Y, keras_x=PADDED),
    "ragged rows and labels, masked": Case(
        tagger, SEQUENCES, [row % 3 for row in SEQUENCES], keras_x=PADDED, keras_y=PADDED % 3
    ),
    "a transform that pads in front": Case(
        lambda: stack(layers.Embedding(7, 2), layers.Flatten(), layers.Dense(1), dtype="int32"),
        SEQUENCES,
        Y,
        transform=in_front,
        keras_x=in_front(SEQUENCES),
    ),
    "a transform that keeps lengths": Case(
        lambda: pooled(None), SEQUENCES, Y, transform=lambda batch: batch + 1, keras_x=PADDED + (PADDED > 0)
    ),
    "huge features, normalized by batch": Case(normalizing, 10 * INCOMES, Y, tolerance=1e-3),
    "huge features": Case(lambda: zeros(1e-11), INCOMES, 1e6 * Y + INCOMES[:, :1], tolerance=1e-3),
    "huge labels, from zero": Case(lambda: zeros(0.05), X, 1e9 * X[:, :1], tolerance=1e-3),
}


FAULTS_OF_OLDEST_KERAS = {
    "a task with a loss, its weight and metrics of one's own": "Huber's config lacks delta, so we refuse the model",
    "lists, with weights for one output of two": "its own fit takes no None among the weights",
}


@pytest.mark.parametrize("name", CASES)
def test_models_train_as_in_keras(name):
    if name in FAULTS_OF_OLDEST_KERAS:
        skip_on_oldest_keras(FAULTS_OF_OLDEST_KERAS[name])
    CASES[name].check()


REFUSED = {
    "its own fit": (lambda: compiled(Rescaled([keras.Input((4,)), layers.Dense(1)])), r"Rescaled overrides fit\(\)"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_workers_would_train_otherwise_is_refused_by_name(name):
    build, words = REFUSED[name]
    with pytest.raises(ModelError, match=words):
        SparkModel(build()).fit(X, Y)


def task(kind=Task, **options):
    model = kind()
    model.compile(**options)
    return model


LOST = {
    "loss": (lambda: task(Forgetful, loss="mse"), r"(?s)loss is mse here and Huber there.*Forgetful.compile_from"),
    "loss's option": (lambda: task(Forgetful, loss=keras.losses.Huber(0.1)), r"\['delta'\] is 0.1 here and 1 there"),
    "loss weight": (lambda: task(Forgetful, loss_weights=100.0), "loss_weights is 100 here and None there"),
    "metric": (lambda: task(Forgetful, metrics=["mse"]), r"metrics\[0\] is mse here and MeanAbsoluteError there"),
    "weighted metric": (lambda: task(Forgetful, weighted_metrics=["mse"]), "weighted_metrics is a list of 1 here"),
    "tensor": (
        lambda: stack(layers.Dense(1), loss=Weighted(keras.ops.array([9.0]))),
        r"(?s)loss.factors is 9 here and None there.*get_config",
    ),
    "function": (
        lambda: stack(layers.Dense(1), loss=Weighted(base=keras.losses.huber)),
        "loss.base is huber here and mean_squared_error there",
    ),
}


@pytest.mark.parametrize("name", LOST)
def test_what_was_compiled_and_would_not_reach_a_worker_is_refused_by_name(name):
    build, words = LOST[name]
    serialized = SerializedModel.pack(build())
    serialized.unpack(compiled=False)  # To predict, it is not needed.
    with pytest.raises(ModelError, match=words):
        serialized.unpack()


def test_metrics_that_have_been_used_count_as_the_same():
    metrics = [keras.metrics.F1Score(), keras.metrics.AUC(multi_label=True), keras.metrics.R2Score(), "accuracy"]
    model = stack(layers.Dense(3, "softmax"), loss="categorical_crossentropy", metrics=metrics, run_eagerly=True)
    y = np.eye(3, dtype="float32")[CLASSES]
    expected = model.test_on_batch(X, y, return_dict=True)
    np.testing.assert_equal(SerializedModel.pack(model).unpack().test_on_batch(X, y, return_dict=True), expected)
