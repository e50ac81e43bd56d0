"""A fit that is cut off after any epoch, and resumed, ends as one that was not."""

import io

import keras
import numpy as np
import pytest
from keras import callbacks

from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.embeddings.contents import Contents
from sparktrain.layers import ServerEmbedding
from sparktrain.model import tables, weights
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.frameworks import handle_of
from sparktrain.protocol import tensors as wire
from sparktrain.settings import Schedule
from sparktrain.state.snapshot import Snapshot

LOSSES = [0.9, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 0.1, 0.1]


def fresh(*items):
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(10, 1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    items = items or (
        callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, cooldown=2),
        callbacks.EarlyStopping("loss", patience=5, restore_best_weights=True),
    )
    return model, EpochHooks(handle_of(model), KerasCallbacks(items), None, Schedule(epochs=len(LOSSES)), lockstep=True)


def go_on(model, hooks, last):
    """Every weight and row holds the number of its epoch."""
    while hooks.done < last and not hooks.stopped:
        epoch = hooks.done + 1
        merged = {one.key: np.full(one.shape, epoch, one.dtype) for one in weights.layout_of(model).merged}
        rows = {"0": Contents(7, np.array([3]), np.full((1, 1), epoch, "float32"))}
        hooks.epoch(epoch, {"loss": LOSSES[epoch - 1]}, Snapshot(None, merged, tables=rows))


def through_a_file(tensors):
    data = b"".join(wire.encode(tensors).slices(1 << 20))
    return wire.decode(io.BytesIO(data), len(data))[0]


@pytest.mark.parametrize("cut", range(7))
def test_patience_the_rate_and_the_best_weights_survive(cut):
    model, first = fresh()
    first.begin({}, 0)
    go_on(model, first, cut)
    model, second = fresh()
    second.begin({}, cut, through_a_file(first.saved_state()))
    go_on(model, second, len(LOSSES))
    second.runner.end()
    assert [logs["learning_rate"] for logs in second.history.values()] == [1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    assert model.layers[-1].get_weights()[0] == 2
    assert tables.read(model)["0"].vectors == 2


def test_an_epoch_that_closed_after_the_state_was_saved_is_still_due():
    model, first = fresh()
    first.begin({}, 0)
    go_on(model, first, 1)
    _, second = fresh()
    second.begin({1: {"loss": 0.9}, 2: {"loss": 0.5}}, 2, first.saved_state())
    assert second.done == 1


def test_a_best_value_is_not_recalled_without_its_weights():
    model, first = fresh(callbacks.EarlyStopping("loss", patience=9))
    first.begin({}, 0)
    go_on(model, first, 3)
    model, second = fresh(callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True))
    second.begin({}, 3, first.saved_state())
    go_on(model, second, 5)
    second.runner.end()
    assert model.layers[-1].get_weights()[0] == 4
