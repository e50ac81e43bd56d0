"""A model is saved where it will last, and in a file that opens again. Otherwise the caller gets an error."""

import keras
import numpy as np
import pytest

from sparktrain import SparkModel
from sparktrain.errors import ModelError, SettingError
from sparktrain.ml import KerasModel
from tests.support import task
from tests.support.adversaries import gan


class Gate(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.function = lambda x: keras.ops.sigmoid(x)

    def call(self, x):
        return x * self.function(x)


class WithoutConfig(keras.layers.Dense):
    def __init__(self, width):
        super().__init__(width)


def with_metric():
    (model := task.classifier()).compile("sgd", "mse", metrics=[lambda y, p: keras.ops.abs(y - p)])
    return model


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: task.classifier(keras.layers.Lambda(lambda x: keras.ops.square(x))), "uses keras.*with def"),
        (lambda: task.classifier(keras.layers.Lambda(lambda x: keras.ops.square(x), (8,))), "uses keras.*with def"),
        (lambda: task.classifier(loss=lambda y, p: keras.ops.square(y - p)), "uses keras.*with def"),
        (with_metric, "uses keras.*with def"),
        (lambda: task.classifier(WithoutConfig(3)), "WithoutConfig"),
    ],
    ids=["layer", "layer_with_shape", "loss", "metric", "class"],
)
def test_a_file_that_does_not_open_again_is_an_error_and_holds_the_weights(tmp_path, build, cause):
    (model := build()).set_weights([one + 1 for one in model.get_weights()])
    with pytest.raises(ModelError, match=f"(?s)m.keras holds the weights, but load_model will not open it.*{cause}"):
        SparkModel(model).save(tmp_path / "m.keras")
    (again := build()).load_weights(tmp_path / "m.keras")
    assert task.same_weights(again.get_weights(), model.get_weights())


def test_a_lambda_that_the_file_does_not_hold_or_that_needs_no_globals_is_no_fault(tmp_path):
    SparkModel(task.classifier(Gate(), keras.layers.Lambda(lambda x: x * abs(-2)))).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", {"Gate": Gate}, safe_mode=False)
    assert loaded(np.ones((1, task.FEATURES))).shape == (1, task.CLASSES)


@pytest.mark.slow
def test_a_name_for_weights_takes_the_weights_of_any_model(spark, tmp_path, caplog):
    spark_model = SparkModel(gan, num_workers=1, label_col=None)
    spark_model.fit(np.ones((32, 4), "float32"), output=tmp_path / "gan.weights.h5")
    (loaded := gan()).load_weights(tmp_path / "gan.weights.h5")
    assert task.same_weights(loaded.get_weights(), spark_model.model.get_weights())
    assert "will not open" not in caplog.text


@pytest.fixture
def cluster_mode(spark):
    system = spark.sparkContext._jvm.java.lang.System
    before = system.setProperty("spark.submit.deployMode", "cluster")
    yield
    system.setProperty("spark.submit.deployMode", before or "client")


@pytest.mark.slow
def test_in_cluster_mode_only_a_uri_is_written_to(cluster_mode, tmp_path):
    spark_model, (x, y), stock = SparkModel(task.classifier(), num_workers=1), task.data(), keras.callbacks
    shared = stock.ModelCheckpoint(f"file://{tmp_path}/{{epoch}}.keras")
    spark_model.fit(x, y, callbacks=[shared, stock.CSVLogger((tmp_path / "log.csv").as_uri())])
    writers = [spark_model.save, spark_model.report.to_html, KerasModel(model=spark_model.model).save]
    for write, name in zip(writers, ["m.keras", "m.html", "stage"], strict=True):
        with pytest.raises(SettingError, match=r"refused\.keras, on the driver's disk, which vanishes.*\nGive a URI"):
            write(str(tmp_path / "refused.keras"))
        write((tmp_path / name).as_uri())
    for kind in (stock.ModelCheckpoint, stock.CSVLogger, stock.TensorBoard):
        with pytest.raises(SettingError, match=f"{kind.__name__} would write to .*vanishes"):
            spark_model.fit(x, y, callbacks=[shared, kind(tmp_path / "refused.keras")])
    assert sorted(one.name for one in tmp_path.iterdir()) == ["1.keras", "log.csv", "m.html", "m.keras", "stage"]
