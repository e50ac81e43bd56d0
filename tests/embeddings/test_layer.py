"""ServerEmbedding away from any server: as a Keras layer, in files, and exported."""

import pickle
import tracemalloc
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import sparktrain
from sparktrain import SparkModel
from sparktrain.embeddings.contents import Contents
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.layers import ServerEmbedding
from sparktrain.model import embedding, tables
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.spark.shipping import PickledModel
from tests.support.versions import IS_OLDEST_KERAS

MATRIX = np.arange(12, dtype="float32").reshape(6, 2)
STORED = Path(__file__).parents[1] / "stored" / "table-format-1" / "model.keras"

pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")


def around(layer, *after, shape=(None,)):
    return keras.Sequential([keras.Input(shape, dtype="int64"), layer, *after])


def test_it_gives_what_an_embedding_gives_with_its_mask_also_in_a_traced_function():
    ids, pool = np.array([[1, 5, 0], [2, 0, 0]]), keras.layers.GlobalAveragePooling1D
    ours = around(ServerEmbedding(6, 2, mask_zero=True, weights=[MATRIX]), pool())
    theirs = around(keras.layers.Embedding(6, 2, mask_zero=True, weights=[MATRIX]), pool())
    np.testing.assert_array_equal(ours.predict(ids, verbose=0), theirs(ids))
    ours.layers[0].set_weights([2 * MATRIX])
    np.testing.assert_array_equal(ours.predict(ids, verbose=0), 2 * theirs(ids))
    assert ours.layers[0].compute_output_shape((None, 3)) == (None, 3, 2)


@pytest.mark.parametrize(
    "initializer",
    [
        *("uniform", "random_normal", "truncated_normal", "zeros", "ones"),
        *("he_normal", "glorot_uniform", "lecun_uniform"),
        keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
        keras.initializers.Constant(0.25),
    ],
)
def test_rows_start_as_keras_would_start_them_and_take_no_memory(initializer):
    keras.utils.set_random_seed(0)
    layer, quantiles = ServerEmbedding(4000, 16, initializer), [0.01, 0.25, 0.5, 0.75, 0.99]
    expected = np.quantile(keras.initializers.get(initializer)((4000, 16)), quantiles)
    assert np.quantile(layer.get_weights()[0], quantiles) == pytest.approx(expected, abs=0.03 * expected[-1])
    assert not len(embedding.holder_of(layer).contents.ids)


def test_keras_seed_decides_the_rows_and_two_layers_differ():
    def two():
        keras.utils.set_random_seed(1)
        return [np.asarray(ServerEmbedding(None, 2)(np.array([2**60]))).tolist() for _ in range(2)]

    first, second = two()
    assert [first, second] == two()
    assert first != second


@pytest.mark.parametrize("given", ["initializer", "weights"])
def test_a_whole_matrix_stays_out_of_what_workers_are_sent(given):
    matrix = np.random.default_rng(0).normal(size=(20_000, 4)).astype("float32")
    options = (
        {"weights": [matrix]} if given == "weights" else {"embeddings_initializer": keras.initializers.Constant(matrix)}
    )
    serialized = SerializedModel.pack(around(ServerEmbedding(20_000, 4, **options)))
    assert len(PickledModel.of(serialized).serialized) < matrix.nbytes / 10
    np.testing.assert_array_equal(serialized.unpack(compiled=False).layers[0].get_weights()[0], matrix)


def test_rows_and_the_default_for_unseen_ids_survive_every_way_of_saving(tmp_path):
    model, ids = around(ServerEmbedding(None, 2)), np.array([[2**62, -3, 77]])
    tables.write(model, {"0": Contents(5, ids[0, :2], MATRIX[:2])})
    SparkModel(model).save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    (blank := around(ServerEmbedding(None, 2))).load_weights(tmp_path / "m.weights.h5")
    copies = [keras.saving.load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model)), blank]
    expected = sparktrain.load(tmp_path / "m.keras").predict(ids)
    assert expected[0, :2].tolist() == MATRIX[:2].tolist()
    for copy in [model, *copies]:
        np.testing.assert_array_equal(copy(ids), expected)
    with pytest.raises(Exception, match="has width 3, and the saved one 2"):
        around(ServerEmbedding(None, 3)).load_weights(tmp_path / "m.weights.h5")


def test_a_file_with_tables_of_format_version_1_still_predicts_the_same():
    """Never write that file again. Ids 1 and 2**62 are stored in each table; the others show how rows start."""
    found = sparktrain.load(STORED).predict(np.array([1, 2**62, -7]))
    assert found[:2].tolist() == [[0, 1] * 3, [2, 3] * 3]
    assert found[2] == pytest.approx([-0.0390824, -0.0221615, 0.0319191, -0.0353679, -0.0507092, -0.0537388], abs=1e-6)


def test_a_file_of_format_2_has_the_optimizers_state_until_the_model_is_compiled_anew(tmp_path):
    loaded = sparktrain.load(STORED.parents[1] / "table-format-2" / "model.keras")
    (table,) = tables.read_with_state(loaded.model).values()
    assert (table.ids.tolist(), table.vectors.tolist()) == ([7, -1], [[1, 2], [3, 4]])
    assert table.slots["accumulator"].tolist() == [[5, 6], [7, 8]]
    loaded.model.compile("adagrad", "mse")
    assert not tables.read_with_state(loaded.model)["0"].slots


def test_the_state_follows_the_ids_of_vectors_that_are_put_back():
    latest = Contents(0, np.array([5, 9, 1]), MATRIX[:3], {"m": MATRIX[3:]})
    assert Contents(0, np.array([1, 5]), MATRIX[:2]).with_slots_of(latest).slots["m"].tolist() == [[10, 11], [6, 7]]
    assert not Contents(0, np.array([1, 4]), MATRIX[:2]).with_slots_of(latest).slots


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(embedding, "FORMAT_VERSION", 3)
        around(ServerEmbedding(None, 2, name="items")).save(tmp_path / "m.keras")
    with pytest.raises(ModelError, match=r"'items' has format version 3\. Upgrade"):
        sparktrain.load(tmp_path / "m.keras")


def test_a_fixed_table_is_exported_as_a_plain_embedding_that_needs_no_sparktrain(tmp_path):
    model, ids = (
        around(around(ServerEmbedding(6, 2, mask_zero=True, name="items")), keras.layers.GlobalAveragePooling1D()),
        np.array([[4, 1, 0]]),
    )
    tables.write(model, {"0": Contents(5, np.array([4]), MATRIX[:1])})
    plain = keras.models.clone_model(
        model,
        clone_function=lambda layer: layer.to_embedding() if isinstance(layer, ServerEmbedding) else layer,
        recursive=True,
    )
    plain.save(tmp_path / "plain.keras")
    assert b"sparktrain" not in zipfile.ZipFile(tmp_path / "plain.keras").read("config.json")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "plain.keras")(ids), model(ids))


@pytest.mark.parametrize("hidden", [False, True])
def test_an_id_outside_a_fixed_size_is_named_also_where_the_model_computes_it(hidden):
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, ServerEmbedding(6, 2, name="items")(ids + 0 if hidden else ids))
    model.compile(loss="mse")
    for call in (SparkModel(model).predict, lambda x: SparkModel(model).evaluate(x, MATRIX[:3])):
        with pytest.raises(DataError, match=r"id 41, but .* ids are 0 to 5") as caught:
            call(np.array([1, 2, 41]))
        assert len(str(caught.value).splitlines()) <= 2


@pytest.mark.parametrize(
    ("policy", "largest"), [("float32", 2**24 - 1), ("mixed_float16", 2047), ("mixed_bfloat16", 255)]
)
def test_an_id_that_a_float_may_have_rounded_is_an_error_and_not_its_neighbours_row(policy, largest):
    ids, layer = keras.Input((1,), dtype="int64"), ServerEmbedding(None, 2, name="items", dtype=policy)
    bundle = SparkModel(keras.Model(ids, keras.Sequential([layer])(ids)))  # Keras gives the inner one a float input.
    expected = np.asarray(layer(np.array([[largest]])), "float32")
    np.testing.assert_array_equal(bundle.predict(np.array([[largest]])).astype("float32"), expected)
    with pytest.raises(DataError, match=rf'^The table .items. .* rounds ids from {largest + 1} on.*"int64"\)\.$'):
        bundle.predict(np.array([[largest + 2]]))


def test_ways_of_saving_and_loading_that_would_lose_the_rows_are_refused(tmp_path):
    plain = around(keras.layers.Embedding(6, 2))
    model = around(ServerEmbedding.from_config(plain.layers[0].get_config()))
    model(np.array([[1]]))
    with pytest.raises(ModelError, match=r"A legacy \.h5 file cannot hold the table"):
        model.save(tmp_path / "m.h5")
    with pytest.raises(Exception, match="An exported model cannot hold the table"):
        model.export(tmp_path / "exported")
    plain.save_weights(tmp_path / "plain.weights.h5")
    with pytest.raises(ValueError, match="The file has no table"):
        model.load_weights(tmp_path / "plain.weights.h5")


def test_keras_own_fit_refuses_to_leave_a_table_untrained_unless_it_is_frozen():
    model = around(ServerEmbedding(6, 2), keras.layers.Dense(1), shape=())
    model.compile("sgd", "mse")
    with pytest.raises(Exception, match="trains only on a weight server"):
        model.fit(np.arange(4), np.ones(4), verbose=0)
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    losses = model.fit(np.arange(4), np.ones(4), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ServerEmbedding(0, 2), "input_dim must be"),
        (lambda: ServerEmbedding(None, 2.5), "output_dim must be"),
        (lambda: ServerEmbedding(None, 2, "he_normal"), "HeNormal needs the number of vectors"),
        (lambda: ServerEmbedding(6, 2, embeddings_constraint="unit_norm"), "no embeddings_constraint"),
        (lambda: ServerEmbedding(5, 2, weights=[MATRIX]), r"shape \(5, 2\), not \(6, 2\)"),
        (lambda: ServerEmbedding(6, 2, weights=[MATRIX * np.nan]), "NaN"),
        (lambda: ServerEmbedding(None, 2).to_embedding(), "takes any id"),
        (lambda: tables.slots_of(keras.optimizers.Adafactor()), "Adafactor shares its state among vectors"),
        (lambda: tables.slots_of(keras.optimizers.Adam(use_ema=True)), "without use_ema"),
        (lambda: tables.slots_of(keras.optimizers.Adam(gradient_accumulation_steps=2)), "without gradient_acc"),
        (lambda: SparkModel(around(ServerEmbedding(6, 2, name="items"))).table("item"), "Did you mean 'items'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, words):
    with pytest.raises((SettingError, ModelError), match=words):
        make()


@pytest.mark.skipif(IS_OLDEST_KERAS, reason="its store has no group to write to")
def test_saving_makes_no_copy_of_a_table(tmp_path):
    layer = ServerEmbedding(100_000, 100, weights=[np.ones((100_000, 100), "float32")])
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    tracemalloc.start()
    try:
        model.save_weights(tmp_path / "m.weights.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4e7 / 4 < 4e7 < (tmp_path / "m.weights.h5").stat().st_size
