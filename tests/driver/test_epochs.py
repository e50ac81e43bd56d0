import keras

from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.driver.following.epochs import Epochs
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.frameworks import handle_of
from sparktrain.model.weights import starting_point
from sparktrain.monitoring.progress import Progress
from sparktrain.settings import Schedule
from sparktrain.state.snapshot import Snapshot
from tests.support import task
from tests.support.rehearsal import DriverClient
from tests.support.server import Run, ones


def test_an_epoch_without_metrics_goes_through_the_hooks_so_that_workers_go_on():
    model, seen = task.classifier(), []
    listen = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append((epoch, dict(logs))))
    hooks, start = (
        EpochHooks(handle_of(model), KerasCallbacks((listen,)), None, Schedule(epochs=2), lockstep=True),
        Snapshot(*starting_point(model)),
    )
    hooks.begin({}, 0)
    epochs = Epochs(start, 2, Progress(verbose=0), hooks)
    run = Run(start, epochs=2, barrier_plan=epochs.barrier_plan())
    run.push("0", 0, 0, epoch=1)
    assert run.pull("0") is None
    assert [epochs.catch_up(DriverClient(run.state), 1) for _ in range(2)] == [True, False]
    assert (seen, run.pull("0").number) == ([(0, {})], 1)


def test_nothing_new_is_no_progress():
    run = Run(epochs=2)
    run.push("0", 0, epoch=1)
    assert not Epochs(ones(), 2, Progress(verbose=0), None).catch_up(DriverClient(run.state), 1)
