import keras
import numpy as np
import pytest
from keras import layers

from sparktrain import settings
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model.frameworks import handle_of
from sparktrain.nodes import Node
from sparktrain.nodes.handshake import difference, handshake_of
from tests.support import task


def network(units=4, rate=0.1, activation="relu", step=0.01, loss="mse", frozen=False):
    inner = keras.Sequential([layers.Dense(units, activation, trainable=not frozen), layers.Dropout(rate)])
    x = keras.Input((3, 2))
    model = keras.Model(x, layers.Bidirectional(layers.SimpleRNN(1))(layers.TimeDistributed(inner)(x)))
    model.compile(keras.optimizers.Adam(step), loss)
    return model


def handshake(model=None, must_match=None, workers=2, epochs=1, **training):
    schedule = settings.schedule(epochs=epochs, batch_size=8, shuffle=True)
    return handshake_of(handle_of(model or network()), workers, settings.training(**training), schedule, must_match)


def test_two_builds_of_a_model_agree_and_so_does_its_saved_copy(tmp_path):
    network().save(tmp_path / "model.keras")
    assert difference(handshake(), handshake(jit_compile=False)) is None
    assert difference(handshake(), handshake(keras.saving.load_model(tmp_path / "model.keras"))) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"units": 5}, "is float32[2, 4] there and float32[2, 5] here"),
        ({"activation": "tanh"}, "Dense(relu) there and Dense(tanh) here"),
        ({"rate": 0.5}, "rate is 0.1 there and 0.5 here"),
        ({"step": 0.02}, "optimizer learning_rate is 0.01 there and 0.02 here"),
        ({"loss": "mae"}, "loss is 'mse' there and 'mae' here"),
        ({"frozen": True}, "trainable is True there and False here"),
    ],
)
def test_another_model_is_named(change, named):
    assert named in difference(handshake(network(**change)), handshake())


def test_other_settings_and_another_vocabulary_are_named():
    assert difference(handshake(epochs=3, frequency=4), handshake()) == (
        "epochs is 1 there and 3 here; frequency is 'auto' there and 4 here"
    )
    assert difference(handshake(frequency="epoch", schedule_steps="run"), handshake()) == (
        "frequency is 'auto' there and 'epoch' here; schedule_steps is 'auto' there and 'run' here"
    )
    assert "Adagrad" in difference(handshake(optimizer="adagrad"), handshake())
    here, there = (handshake(network(units=len(text)), {"vocabulary": list(text)}) for text in ("abcdé", "abcd"))
    assert difference(here, there) == "vocabulary[4] is missing there and 'é' here (4 entries there, 5 here)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ps": "a:1, a:1"}, "names an address twice"),
        ({"ps": ["a:1", "b"]}, "HOST:PORT"),
        ({"ps": "127.0.0.1"}, "HOST:PORT"),
        ({"ps": "http://127.0.0.1:8000"}, "HOST:PORT"),
        ({"schedule_steps": "all"}, "schedule_steps must be 'auto' or 'run' or 'worker'"),
        ({"num_workers": 0}, "num_workers must be"),
        ({"must_match": {"vocabulary": {"a"}}}, r"must_match\['vocabulary'\] must be"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        Node(task.classifier(), **{"ps": "127.0.0.1:1", "num_workers": 1, "save_dir": tmp_path} | options)


def test_a_bad_model_index_or_row_is_refused_before_the_ps_is_looked_for(tmp_path):
    options, (x, y) = {"ps": "127.0.0.1:1", "num_workers": 2, "save_dir": tmp_path}, task.data()
    unbuilt = keras.Sequential([layers.Dense(1)])
    unbuilt.compile("sgd", "mse")
    with pytest.raises(ModelError, match="not built"):
        Node(unbuilt, **options)
    node = Node(task.classifier(), **options)
    with pytest.raises(SettingError, match="index must be a whole number from 0 to 1"):
        node.work(2, x, y)
    x[7, 3] = np.nan
    with pytest.raises(DataError, match="x holds NaN, in 1 of"):
        node.work(0, x, y)
