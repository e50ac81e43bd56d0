"""Many kinds of models and data, through packing, shipping and the worker loop. No Spark runs."""

import io

import keras
import numpy as np
import pandas
import pytest
from keras import layers

from sparktrain import SparkModel
from sparktrain.data.feeding import Feeder
from sparktrain.errors import DataError
from sparktrain.model.metrics import KerasScorer
from sparktrain.model.signature import inputs
from sparktrain.spark.scoring.evaluate import all_rows
from sparktrain.spark.sources.pairs import ArraySource
from tests.support.worker import Bench, blobs, take_turns

X, Y = blobs(240)
RNG = np.random.default_rng(0)
WORDS = np.array(["red", "grün", "青"], object)


def trained(model, x, y, epochs=4, **options):
    bench = Bench(model, x, y, epochs=epochs, scale_learning_rate=False, **options)
    take_turns(bench.loop())
    assert not bench.state.events
    return SparkModel(bench.merged(), transform=options.get("transform"))


def compiled(*body, loss="sparse_categorical_crossentropy"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([*body, layers.Dense(3, "softmax", kernel_initializer="zeros")])
    model.compile(keras.optimizers.Adam(0.05), loss, metrics=["accuracy"])
    return model


def learned(spark_model, x, y=Y):
    return np.mean(spark_model.predict(x).argmax(-1) == y) > 0.95


def sequences():
    """Each holds its class's token, somewhere among noise."""
    return [RNG.permutation([label + 1, *RNG.integers(4, 9, RNG.integers(0, 5))]) for label in Y]


@pytest.mark.parametrize(
    ("loss", "y"), [("categorical_crossentropy", Y.astype(float)), ("sparse_categorical_crossentropy", np.eye(3)[Y])]
)
def test_labels_are_turned_into_what_the_loss_needs(loss, y):
    spark_model = trained(compiled(keras.Input((4,)), loss=loss), X, y)
    assert learned(spark_model, X)
    assert spark_model.evaluate(X, y)["accuracy"] > 0.95


@pytest.mark.parametrize("options", [{"class_weight": {2: 0.0}}, {"sample_weight": (Y != 2).astype(float)}])
def test_rows_without_weight_are_not_learned(options):
    guesses = trained(compiled(keras.Input((4,))), X, Y, **options).predict(X).argmax(-1)
    assert np.mean(guesses[Y != 2] == Y[Y != 2]) > 0.95
    assert np.mean(guesses[Y == 2] == 2) < 0.2


@pytest.mark.parametrize(("length", "budget"), [(None, 1 << 20), (None, 1000), (6, 1 << 20)])
def test_sequences_of_any_length_train_in_memory_and_from_disk(length, budget):
    pooled = [layers.Embedding(9, 8, mask_zero=True), layers.GlobalAveragePooling1D()]
    x = sequences()
    spark_model = trained(compiled(keras.Input((length,), dtype="int32"), *pooled), x, Y, budget=budget)
    assert learned(spark_model, x)
    padded = keras.utils.pad_sequences(x, 6, padding="post")
    np.testing.assert_allclose(spark_model.predict(x), spark_model.model(padded), atol=1e-5)


def test_each_step_of_a_sequence_can_have_a_label():
    x = sequences()
    y = [row % 3 for row in x]
    spark_model = trained(compiled(keras.Input((None,), dtype="int32"), layers.Embedding(9, 8, mask_zero=True)), x, y)
    assert [row.argmax(-1).tolist() for row in spark_model.predict(x)] == [row.tolist() for row in y]


def test_strings_reach_an_adapted_layer():
    x = np.array([f"{word} so {word}" for word in WORDS[Y]])
    vectorizer = layers.TextVectorization(output_mode="count")
    vectorizer.adapt(x)
    assert learned(trained(compiled(keras.Input((1,), dtype="string"), vectorizer), x, Y), x)


def test_adapted_and_frozen_layers_stay_as_they_are():
    normalization, frozen = layers.Normalization(), layers.Dense(16, "tanh", trainable=False)
    normalization.adapt(x := X * 1000 + 5000)
    model = compiled(keras.Input((4,)), normalization, frozen)
    before = normalization.get_weights() + frozen.get_weights()
    assert learned(trained(model, x, Y), x)
    np.testing.assert_equal(normalization.get_weights() + frozen.get_weights(), before)


def test_64_bit_ids_that_a_float_cannot_tell_apart_are_learned():
    ids = 2**60 + Y
    lookup = layers.IntegerLookup(vocabulary=[2**60, 2**60 + 1, 2**60 + 2], output_mode="one_hot")
    assert learned(trained(compiled(keras.Input((1,), dtype="int64"), lookup), ids, Y), ids)


def test_a_transform_decodes_each_batch_of_each_epoch_and_knows_whether_it_trains():
    def encode(row):
        np.save(buffer := io.BytesIO(), row)
        return buffer.getvalue()

    def decode(batch, training):
        calls.append((len(batch), training))
        return np.stack([np.load(io.BytesIO(item)) for item in batch])

    calls, x = [], [encode(row) for row in X]
    bench = Bench(compiled(keras.Input((2, 2)), layers.Flatten()), x, Y, epochs=3, transform=decode)
    take_turns(bench.loop())
    assert [size for size, training in calls if training] == [16] * 45
    calls.clear()
    assert learned(SparkModel(bench.merged(), transform=decode), x)
    assert not any(training for _, training in calls)


@pytest.mark.parametrize(
    ("transform", "words"),
    [(lambda x: x[:, :3], r"shape \(240, 3\) for 240 rows, where the model takes \(240, 4\)"), (np.log, "holds NaN")],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_a_transform_gives_is_checked(transform, words):
    with pytest.raises(DataError, match=f"The transform's result .*{words}"):
        SparkModel(compiled(keras.Input((4,))), transform=transform).predict(X)


@pytest.mark.parametrize("nest", [list, dict])
def test_several_inputs_and_outputs_go_by_name_or_by_position(nest):
    word, size = keras.Input((1,), dtype="string", name="word"), keras.Input((1,), name="size")
    kind = layers.Dense(3, "softmax", name="kind")(
        layers.StringLookup(vocabulary=list(WORDS), output_mode="one_hot")(word)
    )
    outputs = {"kind": kind, "double": layers.Dense(1, name="double")(size)}
    ends = ({"word": word, "size": size}, outputs)
    model = keras.Model(*(ends if nest is dict else [list(end.values()) for end in ends]))
    model.compile(keras.optimizers.Adam(0.1), {"kind": "sparse_categorical_crossentropy", "double": "mse"})
    x, y = {"size": X[:, 3], "word": WORDS[Y]}, {"double": 2 * X[:, 3], "kind": Y}
    spark_model = trained(model, x, y)

    found = spark_model.predict(x if nest is dict else [x["word"], x["size"]])
    kinds, doubles = (found["kind"], found["double"]) if nest is dict else found
    assert (kinds.argmax(1) == Y).all()
    np.testing.assert_allclose(doubles[:, 0], y["double"], rtol=0.15, atol=0.1)
    assert spark_model.evaluate(x, y).keys() == {"loss", "kind_loss", "double_loss"}


def test_a_subclassed_model_with_its_own_step_and_metric_trains_on_a_dict():
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense, self.seen = layers.Dense(3, "softmax"), keras.metrics.Sum(name="seen")

        def call(self, x):
            return self.dense(keras.ops.concatenate([x["left"], x["right"]], 1))

        def train_step(self, data):
            self.seen.update_state(keras.ops.shape(data[1])[0])
            return super().train_step(data)

    model = Net()
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    bench = Bench(model, x := {"left": X[:, :1], "right": X[:, 1:]}, Y, epochs=4, scale_learning_rate=False)
    take_turns(bench.loop())
    assert learned(SparkModel(bench.merged()), x)
    assert bench.state.history.between(3, 4)[0]["metrics"]["seen"] == 240


def test_invalid_rows_of_arrays_predict_nan_when_skipped():
    x = X[:3].copy()
    x[1, 0] = np.inf
    found = SparkModel(compiled(keras.Input((4,))), handle_invalid="skip").predict(x)
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]


def test_a_sequential_with_no_input_takes_longer_sequences_than_it_has_seen():
    x = sequences()
    spark_model = trained(compiled(layers.Embedding(9, 8, mask_zero=True), layers.GlobalAveragePooling1D()), x, Y)
    assert learned(spark_model, [np.tile(row, 3) for row in x])


def test_sequences_that_are_shorter_than_a_convolution_are_padded_to_fit_it():
    model = compiled(keras.Input((None,)), layers.Embedding(9, 2), layers.Conv1D(2, 5), layers.GlobalMaxPooling1D())
    model.layers[-1].kernel.assign(np.arange(6.0).reshape(2, 3))
    found = SparkModel(model).predict([[1, 2], [3]])
    np.testing.assert_allclose(found, model(np.array([[1, 2, 0, 0, 0], [3, 0, 0, 0, 0]])), atol=1e-6)


def test_a_model_with_a_train_step_and_no_call_trains():
    class Autoencoder(keras.Model):
        def __init__(self, inner, **options):
            super().__init__(**options)
            self.inner = keras.saving.deserialize_keras_object(inner) if isinstance(inner, dict) else inner

        def get_config(self):
            return {"inner": keras.saving.serialize_keras_object(self.inner)}

        def train_step(self, data):
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = keras.ops.mean(keras.ops.square(self.inner(data) - data))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model = Autoencoder(keras.Sequential([keras.Input((4,)), layers.Dense(4)]))
    model.compile(keras.optimizers.Adam(0.1))
    assert np.mean(np.square(trained(model, X, None).model.inner(X) - X)) < 0.1


def test_weights_that_are_exempt_from_decay_stay_so():
    model, optimizer = compiled(keras.Input((4,))), keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, model.loss)
    (trainer := Bench(model, X, Y).trainer()).start(0, 1, {})
    assert list(map(trainer.model.optimizer._use_weight_decay, trainer.model.weights)) == [True, False]


def test_a_pandas_frame_gives_its_named_columns_in_their_order():
    model = keras.Sequential([keras.Input((2,)), layers.Identity()])
    model.compile("sgd", "mse")
    frame = pandas.DataFrame({"b": [2.0], "y": [0.0], "a": [1.0]})
    spark_model = SparkModel(model, features_col=["a", "b"], label_col=["y", "b"])
    assert (spark_model.predict(frame).tolist(), spark_model.evaluate(frame)) == ([[1, 2]], {"loss": 0.5})
    with pytest.raises(DataError, match="lacks some of features_col"):
        spark_model.predict(frame.drop(columns="a"))


def test_what_a_test_step_returns_wins_over_an_idle_metric_of_that_name():
    class Net(keras.Sequential):
        def test_step(self, data):
            return {"loss": keras.ops.mean(self(data[0]))}

    model = Net([keras.Input((4,)), layers.Identity()])
    model.compile("sgd", "mse")
    scorer = KerasScorer(model, Feeder(signature := inputs.for_arrays(model, X, X)), len(X))
    rows = all_rows(ArraySource([X, X], {}), signature, skip=False)
    assert scorer.result(scorer.tally(rows[:40]) + scorer.tally(rows[40:])) == pytest.approx({"loss": X.mean()})


def test_a_transform_never_sees_padding_in_training_or_evaluation():
    def lengths(batch):
        assert batch["ids"].all()
        assert all(word for row in batch["words"] for word in row)
        return np.tile([batch["ids"].shape[1], batch["words"].shape[1]], (len(batch["ids"]), 1))

    ids = [[7] * (number % 3) for number in range(12)]
    words = [["a"] * (1 + number % 2) for number in range(12)]
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, kernel_initializer="identity")])
    model.compile("sgd", "mse")
    y = [[len(some), len(others)] for some, others in zip(ids, words, strict=True)]
    spark_model = trained(model, x := {"ids": ids, "words": words}, y, epochs=1, transform=lengths)
    assert spark_model.evaluate(x, y) == {"loss": 0}
    assert spark_model.predict(x).tolist() == y


def test_a_transform_that_pads_in_front_of_labels_for_each_step_is_refused():
    x = sequences()
    model = compiled(keras.Input((6,), dtype="int32"), layers.Embedding(9, 8, mask_zero=True))
    with pytest.raises(DataError, match="pads rows in front, and the rows of y would be padded at the end"):
        Bench(model, x, [row % 3 for row in x], transform=lambda batch: keras.utils.pad_sequences(batch, 6))


def test_a_feature_that_turns_huge_in_mid_run_is_not_refused():
    x = np.concatenate([X[:120], X[120:] * [1e7, 1, 1, 1]])
    model = compiled(keras.Input((4,)), layers.BatchNormalization())
    model.optimizer.learning_rate = 0.01
    found = trained(model, x, Y, epochs=1, shuffle=False, frequency=2).model
    assert found.layers[0].moving_variance[0] > 1e12
