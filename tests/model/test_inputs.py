import keras
import numpy as np
import pytest
from keras import layers

from sparktrain import SparkModel
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Field
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model.signature import inputs


def sample(kind, *rows, key=None):
    """With no rows, it must not be looked at: that would cost a Spark job."""
    return Sample(kind, key, f"Column {key or kind!r}", lambda: rows or pytest.fail("looked"), scalar=not rows)


X, Y = sample("features"), sample("label")


def signature(model, *samples, loss="mse", **options):
    model.compile("sgd", loss)
    return inputs.signature_of(model, samples, **options)


def dense(shape=(3,), dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), layers.Dense(4)])


def two_ways():
    a, b = keras.Input((1,), name="a"), keras.Input((2,), name="b")
    return keras.Model([a, b], [layers.Dense(1, name="low")(a), layers.Dense(3, name="high")(b)])


@pytest.mark.parametrize(
    ("loss", "label"),
    [
        ("mse", Field("label", (4,), "float32")),
        ("categorical_crossentropy", Field("label", (), "int32", 4)),
        (["sparse_categorical_crossentropy"], Field("label", (), "int32", 4)),
        (keras.losses.SparseCategoricalCrossentropy(ignore_class=-1), Field("label", (), "int32", 4, -1)),
    ],
)
def test_a_stock_loss_says_what_the_labels_are_with_no_look_at_the_rows(loss, label):
    assert signature(dense(), X, Y, loss=loss).fields == (Field("features", (3,), "float32"), label)


def test_a_custom_loss_takes_the_labels_as_they_come():
    found = signature(dense(dtype="int64"), X, sample("label", [1, 2]), sample("weight"), loss=lambda y, p: p).fields
    assert found == (Field("features", (3,), "int64"), Field("label", (2,), "int64"), Field("weight", (), "float32"))


def test_a_custom_loss_gets_a_label_that_does_not_broadcast_against_one_output():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    assert signature(model, X, sample("label", 1.5), loss=lambda y, p: y - p).fed[1].shape == (1,)


def test_only_the_first_dimension_may_vary_and_others_come_from_the_data():
    rows = sample("features", np.zeros((5, 3)), np.zeros((2, 3)))
    found = signature(dense((None, 3)), rows, sample("label", [0, 1]), loss="sparse_categorical_crossentropy")
    assert [field.shape for field in found.fields] == [(None, 3), (None,)]
    assert found.padding == "adds steps"
    assert signature(dense((5, None, 3)), sample("features", np.zeros(30)), Y).fields[0].shape == (5, 2, 3)
    with pytest.raises(DataError, match=r"Column 'features' has shape \(14,\), where the model takes \(5, None, 3\)"):
        signature(dense((5, None, 3)), sample("features", np.zeros(14)), Y)


def test_ids_are_known_by_the_layers_that_take_them():
    direct, sliced, plain = (keras.Input((2,), name=name) for name in ("direct", "sliced", "plain"))
    parts = [layers.Embedding(9, 1, mask_zero=True)(direct)[:, 0], layers.Embedding(5, 1)(sliced[:, 0]), plain]
    model = keras.Model([direct, sliced, plain], layers.Dense(1)(keras.ops.concatenate(parts, 1)))
    found = signature(model, *(sample("features", key=key) for key in ("plain", "sliced", "direct")), Y).fields[:3]
    facts = [(field.key, field.classes, field.exact, field.padded) for field in found]
    assert facts == [("direct", 9, True, True), ("sliced", None, True, False), ("plain", None, False, False)]


def test_a_subclassed_model_is_built_from_a_sample():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Net()
    found = signature(model, sample("features", None, np.zeros(6)), Y)
    assert [field.shape for field in found.fields] == [(6,), (2,)]
    assert [tuple(weight.shape) for weight in model.weights] == [(6, 2), (2,)]


@pytest.mark.parametrize(
    ("features", "labels", "words"),
    [
        ([None], ["low", "high"], r"2 inputs \(a, b\), and the data gives 1.\nMake features_col.* a dict"),
        (["a"], ["low", "high"], "features_col.* has no entry for 'b'"),
        (["a", "b"], ["low", "hihg"], r"2 outputs \(low, high\), and none named 'hihg'. Did you mean 'high'"),
    ],
)
def test_a_mismatch_with_several_tensors_lists_the_models(features, labels, words):
    samples = [sample("features", key=key) for key in features] + [sample("label", key=key) for key in labels]
    with pytest.raises(DataError, match=words):
        signature(two_ways(), *samples)


def test_class_weights_must_name_classes_of_one_label():
    with pytest.raises(SettingError, match="names class 4, but the classes are 0 to 3"):
        signature(dense(), X, Y, loss="categorical_crossentropy", class_weight={4: 2.0})
    samples = [sample(kind, key=key) for kind in ("features", "label") for key in (0, 1)]
    with pytest.raises(SettingError, match="needs one label, and there are 2"):
        signature(two_ways(), *samples, class_weight={0: 2.0})


def test_a_transform_is_tried_on_the_driver():
    with pytest.raises(DataError, match="transform failed on a batch, with ZeroDivisionError"):
        signature(dense(), sample("features", b"png"), Y, transform=lambda x: 1 / 0)


def test_what_is_no_usable_model_is_refused():
    with pytest.raises(ModelError, match="cannot be called on features of shape"):
        signature(keras.Sequential([layers.Conv2D(1, 3)]), sample("features", np.zeros(2)), Y)
    with pytest.raises(ModelError, match=r"not a builtins\.str.*sparktrain\.load"):
        SparkModel("model.keras")
