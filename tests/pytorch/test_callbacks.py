"""Callbacks as the driver calls them, on epochs whose losses are given."""

import numpy as np
import pytest
import torch

from sparktrain import EarlyStopping, SparkTrainError, TorchModel, settings
from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.model.frameworks import handle_of
from sparktrain.state.snapshot import Snapshot

LOSSES = [0.9, 0.5, 0.6, 0.7, 0.8, 0.1]


def begun(callback, done=0, saved=None):
    model = TorchModel(torch.nn.Linear(1, 1, bias=False), optimizer=lambda m: torch.optim.SGD(m.parameters()))
    callbacks = (handle := handle_of(model)).check_callbacks([callback], settings.training())
    hooks = EpochHooks(handle, callbacks, None, settings.Schedule(epochs=len(LOSSES)), lockstep=True)
    hooks.begin({}, done, saved)
    return model, hooks


def go_on(hooks, last):
    """The weight holds the number of its epoch."""
    while (epoch := hooks.done + 1) <= last and not hooks.stopped:
        hooks.epoch(epoch, {"loss": LOSSES[epoch - 1]}, Snapshot(None, {"0": np.full((1, 1), epoch, "float32")}))


@pytest.mark.parametrize("cut", range(5))
def test_patience_and_the_best_weights_survive_a_resume(cut):
    _, first = begun(EarlyStopping("loss", patience=3, restore_best_weights=True))
    go_on(first, cut)
    model, second = begun(EarlyStopping("loss", patience=3, restore_best_weights=True), cut, first.saved_state())
    go_on(second, len(LOSSES))
    second.runner.end()
    assert (second.done, model.module.weight.item()) == (5, 2)


def test_a_users_own_class_may_be_named_early_stopping_and_may_log_tensors():
    class EarlyStopping:
        def set_model(self, model):
            self.model = model

        def on_epoch_end(self, epoch, logs):
            logs["weight"] = self.model.module.weight.detach().sum()
            self.model.stop_training = epoch == 1

    _, hooks = begun(EarlyStopping())
    go_on(hooks, len(LOSSES))
    assert [logs["weight"] for logs in hooks.history.values()] == [1, 2]


def test_a_callback_that_freezes_a_layer_is_refused_since_the_workers_would_train_on():
    class Freezing:
        def set_model(self, model):
            self.module = model.module

        def on_epoch_end(self, epoch, logs):
            self.module.requires_grad_(False)

    with pytest.raises(SparkTrainError, match="Freezing changed requires_grad"):
        go_on(begun(Freezing())[1], 1)
