"""`adapt` on Spark, against Keras's own on the same rows."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql

import sparktrain
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model import adapting
from sparktrain.spark import summaries

pytestmark = pytest.mark.slow

ROWS = 600
RNG = np.random.default_rng(0)
WORDS = np.array(
    ["zebra", "Ärger", "apple", "Apple", "日本", "[UNK]", "a.b", "ñ", "x y", *map(str, range(150))], object
)
TABLE = {
    "word": RNG.choice(WORDS, ROWS),
    "text": np.array([" ".join(RNG.choice(WORDS, size)) + "!" for size in RNG.integers(0, 6, ROWS)], object),
    "id": RNG.integers(-60, 60, ROWS),
    "price": RNG.lognormal(size=ROWS),
    "epoch": 1e9 + RNG.normal(size=ROWS),
    "picture": RNG.normal(size=(ROWS, 2, 4, 3)) * [1, 2, 3],
    "label": RNG.integers(0, 2, ROWS),
}


@pytest.fixture(scope="module")
def table(spark):
    rows = zip(*(values.tolist() for values in TABLE.values()), strict=True)
    frame = spark.createDataFrame(spark.sparkContext.parallelize(list(rows), 3), list(TABLE)).cache()
    yield frame
    frame.unpersist()


def shouted(texts):
    return tf.strings.upper(texts)


@pytest.mark.parametrize(
    ("kind", "options", "column"),
    [
        (layers.StringLookup, {}, "word"),
        (layers.StringLookup, {"max_tokens": 70, "mask_token": "apple", "num_oov_indices": 2}, "word"),
        (layers.IntegerLookup, {"max_tokens": 50}, "id"),
        (layers.TextVectorization, {"max_tokens": 200, "ngrams": 2, "output_mode": "tf_idf"}, "text"),
        (layers.TextVectorization, {"standardize": shouted, "split": "character"}, "text"),
        (layers.TextVectorization, {"split": None}, "word"),
    ],
)
def test_a_vocabulary_is_that_of_keras_in_order_and_in_ties(table, kind, options, column):
    ours, theirs = kind(**options), kind(**options)
    sparktrain.adapt(ours, table, column)
    theirs.adapt(TABLE[column])

    assert ours.get_vocabulary() == theirs.get_vocabulary()
    np.testing.assert_allclose(ours(TABLE[column]), theirs(TABLE[column]), rtol=1e-6)


def test_arrays_and_several_columns_share_a_vocabulary(table):
    ours, theirs = layers.IntegerLookup(), layers.IntegerLookup()
    theirs.adapt(np.c_[TABLE["id"], TABLE["label"]])
    for frame, column in ((table, ["id", "label"]), (table.selectExpr("array(id, label * 1.0D) as both"), "both")):
        sparktrain.adapt(ours, frame, column)
        assert ours.get_vocabulary() == theirs.get_vocabulary()


@pytest.mark.parametrize(
    ("axis", "column"), [(-1, ["price", "epoch"]), (None, "price"), (-1, "picture"), ((1, 3), "picture")]
)
def test_means_and_variances_are_those_of_keras(table, axis, column):
    ours, theirs = layers.Normalization(axis), layers.Normalization(axis)
    sparktrain.adapt(ours, table, column)
    theirs.adapt(TABLE[column] if isinstance(column, str) else np.stack([TABLE[name] for name in column], 1))

    for name in ("mean", "variance"):
        found, expected = getattr(ours, name), getattr(theirs, name)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def test_a_built_layer_takes_flat_vectors_and_sequences_of_any_length(spark):
    values = np.arange(24.0).reshape(2, 4, 3) ** 2
    vectors = spark.createDataFrame([(Vectors.dense(row.ravel()),) for row in values], ["x"])
    sequences = spark.createDataFrame([(part.tolist(),) for part in np.split(values.reshape(8, 3), [3])], ["x"])
    for frame, shape in ((vectors, (4, 3)), (sequences, (None, 3))):
        keras.Sequential([keras.Input(shape), layer := layers.Normalization()])
        sparktrain.adapt(layer, frame, "x")
        np.testing.assert_allclose(layer.adapt_variance, values.var((0, 1)), rtol=1e-6)


@pytest.mark.parametrize("column", ["price", "picture"])
def test_bins_are_within_the_layers_tolerance(table, column):
    sparktrain.adapt(layer := layers.Discretization(num_bins=8), table, column)

    shares = [np.mean(TABLE[column] <= edge) for edge in layer.bin_boundaries]
    np.testing.assert_allclose(shares, np.arange(1, 8) / 8, atol=layer.epsilon)


def test_a_feature_space_adapts_in_two_passes_and_its_model_trains_predicts_and_loads(spark, table, tmp_path):
    def space():
        features = {"word": "string_categorical", "id": "integer_categorical", "cost": "float_normalized"}
        features |= {"price": keras.utils.FeatureSpace.float_discretized(4), "label": "integer_hashed"}
        return keras.utils.FeatureSpace(features, crosses=[("word", "id")])

    reads = spark.sparkContext.accumulator(0)
    counted = sql.udf(lambda value: reads.add(1) or value, "double").asNondeterministic()
    ours, theirs = space(), space()
    sparktrain.adapt(ours, table.withColumn("price", counted("price")), {"cost": "price"})
    arrays = {
        name: TABLE.get(name, TABLE["price"]).astype(one.dtype.replace("string", "O"))
        for name, one in ours.features.items()
    }
    theirs.adapt(tf.data.Dataset.from_tensor_slices(arrays).batch(ROWS))

    assert reads.value == 2 * ROWS
    agree = np.isclose(ours(arrays), theirs(arrays), atol=1e-5).all(axis=1)
    assert agree.mean() >= 1 - 3 * 2 * 0.01  # Each of three edges may be off by epsilon, in either.

    model = keras.Model(ours.get_inputs(), layers.Dense(1, "sigmoid")(ours.get_encoded_features()))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    frame = table.selectExpr("word", "int(id)", "price", "decimal(price) as cost", "label > 0 as label", "id > 0 as y")
    spark_model = sparktrain.SparkModel(model, label_col="y", num_workers=2)
    spark_model.fit(frame, epochs=4, output=tmp_path / "m.keras")
    assert spark_model.evaluate(frame)["accuracy"] > 0.9
    rows = spark_model.predict(frame).collect()
    arrays["cost"] = np.array([row.cost for row in rows], "float32")
    expected = keras.saving.load_model(tmp_path / "m.keras").predict(arrays, verbose=0)
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)


@pytest.mark.parametrize("limit", [30, 110])  # Past it in one partition, and only in all together.
def test_a_vocabulary_past_the_limit_names_max_tokens(table, monkeypatch, limit):
    monkeypatch.setattr(summaries, "VOCABULARY_LIMIT", limit)
    with pytest.raises(DataError, match=f"(?s)'ids' would have .*limit of {limit} .*Set max_tokens"):
        sparktrain.adapt(layers.IntegerLookup(name="ids"), table, "id")
    sparktrain.adapt(layer := layers.IntegerLookup(max_tokens=115), table, "id")
    assert layer.vocabulary_size() == 115


@pytest.mark.parametrize(
    ("make", "column", "error", "message"),
    [
        (layers.StringLookup, "wrod", DataError, r"Set column\. Did you mean 'word'"),
        (layers.StringLookup, "id", DataError, "Column 'id' holds bigint, where the model takes strings"),
        (layers.IntegerLookup, "price", DataError, "holds fractions"),
        (layers.Normalization, "gaps", DataError, r"(?s)holds a null, in 12 of the 600 rows.*fillna\({'gaps': 0}\)"),
        (layers.Normalization, None, SettingError, "column must be a column's name"),
        (lambda: layers.Normalization(3), "price", DataError, "has axis"),
        (lambda: layers.StringLookup(vocabulary=["a"]), "word", SettingError, "was given its vocabulary"),
        (lambda: layers.Dense(1), "price", ModelError, "not a Dense"),
    ],
)
def test_what_cannot_be_adapted_is_named(table, make, column, error, message):
    with pytest.raises(error, match=message):
        sparktrain.adapt(
            make(), table.withColumn("gaps", sql.when(sql.monotonically_increasing_id() >= 12, 1.5)), column
        )


def test_no_rows_are_an_error(table):
    with pytest.raises(DataError, match="no rows"):
        sparktrain.adapt(layers.Normalization(), table.where("id > 99"), "price")


@pytest.mark.parametrize("dtype", [None, "int64", "float32"])
def test_bins_that_keras_gets_wrong_when_traced_are_refused(dtype):
    model = keras.Sequential([keras.Input((3,)), layers.Discretization([-0.5, 0.5], dtype=dtype, name="bins")])
    is_right = model.predict(np.float32([[-0.9, 0.1, 0.9]]), verbose=0).tolist() == [[0, 1, 2]]
    with nullcontext() if is_right else pytest.raises(ModelError, match="Discretization 'bins' has the dtype int64"):
        adapting.require_adapted(model)


def test_a_layer_that_was_not_adapted_is_named_before_the_fit(table, caplog):
    def fit(column, dtype, *first):
        model = keras.Sequential([keras.Input((1,), dtype=dtype), *first, layers.Dense(1)])
        model.compile("sgd", "mse")
        sparktrain.SparkModel(model, features_col=column, num_workers=1).fit(table)

    with pytest.raises(ModelError, match=r"StringLookup 'words' has not been adapted.\nCall sparktrain.adapt"):
        fit("word", "string", layers.StringLookup(name="words"))
    with pytest.raises(ModelError, match="Discretization 'bins' has not been adapted"):
        fit("price", "float32", layers.Discretization(num_bins=3, name="bins"))
    fit("price", "float32", layers.Normalization(name="scale"))
    assert "The Normalization 'scale' has not been adapted" in caplog.text

    sparktrain.adapt(lines := layers.StringLookup(), table.selectExpr("replace(word, ' ', '\n') as word"), "word")
    with pytest.raises(ModelError, match=r"has 'x\\ny', with a line break"):
        fit("word", "string", lines)
