"""However a fit ends, its work is on disk, its error reaches the caller, and nothing is left running."""

import io
import os
import re
import resource
import signal
import socket
import sys
import time

import keras
import numpy as np
import pytest

import sparktrain
from sparktrain.data.fingerprint import checksum
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.finishing import export
from sparktrain.errors import ServerError, StorageError
from sparktrain.model.handle import handle_of
from sparktrain.model.optimizers import optimizer_state
from sparktrain.model.saving import files
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import LocalState
from sparktrain.storage import Location, locate
from tests.support import task
from tests.support.relay import kill, servers, wait_until
from tests.support.scripted import Worker, forever, in_lockstep, pushes_in

Hooks = keras.callbacks.LambdaCallback


def pushes_at(path):
    return pushes_in(sparktrain.load(path).model)


def kept(private_tmp):
    return [pushes_at(path) for path in private_tmp.glob("sparktrain-kept-*/model.keras")]


def ending_of(run):
    ending = vars(run.fit.report)["_page_data"]["ending"]
    return ending["outcome"], ending["reason"]


def fail(*_):
    raise ConnectionError("the tracker is down")


def best_at_two(run, patience):
    """Arguments under which the validation loss is lowest after the second push."""
    stopping = keras.callbacks.EarlyStopping(patience=patience, restore_best_weights=True)
    return {"callbacks": [stopping], "validate": lambda: {"loss": abs(pushes_in(run.model) - 2)}, "checkpoints": True}


@pytest.fixture
def own_handler():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(servers()))
    yield heard
    signal.signal(signal.SIGTERM, before)


def test_a_callbacks_error_reaches_the_caller_unchanged_and_the_model_is_kept(run, private_tmp, caplog):
    with pytest.raises(ConnectionError) as caught:
        run(in_lockstep, epochs=6, callbacks=[Hooks(on_epoch_end=lambda epoch, _: epoch == 4 and fail())])
    assert caught.value.args == ("the tracker is down",)
    assert (kept(private_tmp), pushes_in(run.model), run.output.exists()) == ([5], 5, False)
    assert f"on {socket.gethostname()}, at" in caplog.text
    assert ending_of(run) == ("failed", "ConnectionError: the tracker is down")


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_once_every_epoch_is_trained_the_best_model_is_at_output_whatever_a_callback_raises(run, private_tmp, hook):
    failing = Hooks(**{hook: lambda *given: (hook == "on_train_end" or given[0] == 3) and fail()})
    options = best_at_two(run, patience=9)
    with pytest.raises(ConnectionError):
        run(in_lockstep, epochs=4, **options | {"callbacks": [failing, *options["callbacks"]]})
    assert (pushes_at(run.output), kept(private_tmp)) == (2, [])

    run.model = task.classifier()
    with pytest.warns(UserWarning, match="none of the 4 is left"):
        history = run(in_lockstep, epochs=4, **best_at_two(run, patience=9))
    assert (pushes_at(run.output), history.history["val_loss"]) == (2, [1, 0, 1, 2])


@pytest.mark.parametrize(
    ("epochs", "hook", "at"),
    [(2, "on_epoch_end", 2), (9, "on_epoch_end", 3), (9, "on_train_end", 3)],
    ids=["best", "stop", "end"],
)
def test_what_early_stopping_has_decided_stands_if_a_later_callback_raises(run, epochs, hook, at):
    failing = Hooks(**{hook: lambda *given: (hook == "on_train_end" or given[0] + 1 == at) and fail()})
    options = best_at_two(run, patience=1)
    with pytest.raises(ConnectionError):
        run(in_lockstep, epochs=epochs, **options | {"callbacks": [*options["callbacks"], failing]})
    assert pushes_at(run.output) == 2

    run.model = task.classifier()
    with pytest.warns(UserWarning, match="is left to train"):
        assert len(run(in_lockstep, epochs=epochs, **best_at_two(run, patience=1)).epoch) == at
    assert pushes_at(run.output) == 2


def test_the_checkpoint_of_a_stopped_run_knows_the_weights_that_the_fit_returned(run):
    run(in_lockstep, epochs=9, **best_at_two(run, patience=1))
    stored = Checkpoints(locate(run.folder / "run"), handle_of(run.model).layout()).resume()
    assert (stored.epoch, stored.origin.returned) == (3, checksum(run.model.get_weights()))


def test_the_file_of_a_model_checkpoint_has_the_state_that_the_workers_have_sent(run):
    def sending(config):
        worker = Worker(config)
        state = {"0/0/0": np.full(run.model.weights[0].shape, 0.25, "float32")}
        worker.client.send_state(LocalState(worker="0", generation=worker.place["generation"], steps=1), state)
        worker.push(1)
        yield

    run.model.compile(keras.optimizers.Adam(), run.model.loss)
    run(sending, epochs=1, callbacks=[keras.callbacks.ModelCheckpoint(run.folder / "epoch.keras")])
    saved = optimizer_state.read(keras.saving.load_model(run.folder / "epoch.keras"))
    assert (saved["0/step"], set(saved["0/0/0"].flat)) == (1, {0.25})


def test_an_error_that_sigterm_takes_the_place_of_is_logged(run, monkeypatch, own_handler, caplog):
    def publish(*_):
        signal.raise_signal(signal.SIGTERM)
        raise StorageError("The store is down.")

    monkeypatch.setattr(export, "RETRY_PAUSES", ())
    monkeypatch.setattr(files, "publish", publish)
    with pytest.raises(SystemExit):
        run(in_lockstep, epochs=1)
    assert pushes_at(re.search(r"The store is down.\nTraining did finish.* at (\S+)", caplog.text)[1]) == 1


@pytest.mark.parametrize("closed", [False, True], ids=["broken_pipe", "closed"])
def test_a_dead_stdout_ends_nothing(run, monkeypatch, closed):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(pipe, write_through=True))
        if closed:
            pipe.close()
        run(in_lockstep, verbose=1)
    assert pushes_at(run.output) == 3


@pytest.mark.parametrize(("patience", "trained"), [(2, 4), (9, 6)], ids=["stopped_early", "ran_out"])
def test_the_same_call_again_leaves_the_best_weights_at_output(run, patience, trained):
    first = run(in_lockstep, epochs=6, **best_at_two(run, patience))
    assert (pushes_at(run.output), len(first.epoch)) == (2, trained)
    assert ending_of(run) == (
        ("stopped", "EarlyStopping stopped the run after epoch 4.") if trained < 6 else ("finished", None)
    )

    files, run.model = sorted(run.folder.glob("run/*")), task.classifier()
    with pytest.warns(UserWarning, match="none of the 6 is left to train"):
        again = run(in_lockstep, epochs=6, **best_at_two(run, patience))
    assert (pushes_at(run.output), again.history, len(run.jobs)) == (2, first.history, 1)
    assert sorted(run.folder.glob("run/*")) == files

    # As a second fit in Keras, more epochs go on from the weights that the first returned.
    assert len(run(in_lockstep, epochs=7, checkpoints=True).epoch) == 7
    assert pushes_at(run.output) == 2 + 7 - trained


def test_patience_and_the_best_weights_survive_an_interrupt(run):
    def script(config):
        for _ in zip(range(3), in_lockstep(config), strict=False):
            yield
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(script, epochs=9, **best_at_two(run, patience=3))
    assert (pushes_in(run.model), ending_of(run)) == (3, ("interrupted", None))
    run.model = task.classifier()
    history = run(in_lockstep, epochs=9, **best_at_two(run, patience=3))
    assert (pushes_at(run.output), history.history["val_loss"]) == (2, [1, 0, 1, 2, 3])


def test_sigterm_flushes_checkpoints_and_exits_after_the_users_own_handler(run, private_tmp, own_handler):
    def script(config):
        worker = Worker(config)
        worker.push()
        worker.push()
        signal.raise_signal(signal.SIGTERM)
        yield from forever()

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run(script, checkpoints=True)
    assert (own_handler, signal.getsignal(signal.SIGTERM)) == ([[]], handler)
    assert (kept(private_tmp), ending_of(run)) == ([2], ("interrupted", None))

    run.model = task.classifier()
    run(in_lockstep, checkpoints=True)
    assert (pushes_at(run.output), run.fit.report.pushes_applied) == (3, 1)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_during_the_ending_waits_for_the_model_to_be_saved(run, monkeypatch, own_handler, number, error):
    publish = files.publish
    monkeypatch.setattr(files, "publish", lambda *given: (signal.raise_signal(number), publish(*given)))
    with pytest.raises(error):
        run(in_lockstep)
    assert (pushes_at(run.output), ending_of(run)) == (3, ("finished", None))


def test_a_second_interrupt_skips_only_the_step_that_hangs(run, monkeypatch, private_tmp):
    def script(config):
        Worker(config).push()
        signal.raise_signal(signal.SIGINT)
        yield from forever()

    monkeypatch.setattr(Checkpoints, "write", lambda *_: (signal.raise_signal(signal.SIGINT), time.sleep(600)))
    with pytest.raises(KeyboardInterrupt):
        run(script, checkpoints=True)
    assert (kept(private_tmp), list(run.folder.glob("run/*"))) == ([1], [])


@pytest.mark.parametrize("pushes", [0, 1])
def test_a_server_that_dies_before_any_checkpoint_comes_back_from_the_drivers_copy(run, monkeypatch, caplog, pushes):
    def script(config):
        if len(run.jobs) == 1:
            for _ in range(pushes):
                Worker(config).push()
                while "A checkpoint was not written" not in caplog.text:
                    yield
            kill(servers())
            yield from forever()
        trained_from.append(Client(config.address, 60).status().epoch)
        yield from in_lockstep(config)

    def refuse(*_):
        raise StorageError("The store is down.")

    trained_from = []
    monkeypatch.setattr(Checkpoints, "write", refuse)
    run(script, checkpoints=True)
    assert (pushes_at(run.output), run.fit.report.restores, trained_from) == (3, 1, [pushes])
    assert re.search("The weight server died.*the latest copy in memory", caplog.text)


@pytest.mark.parametrize("moment", ["flush", "callback"])
def test_the_servers_death_is_noticed_without_waiting_for_a_deadline(run, monkeypatch, moment):
    """A client that waited out its patience would outlast the test's time limit."""
    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "10000")
    monkeypatch.setattr("sparktrain.driver.checkpointing.checkpointer.PATIENCE_SECONDS", 10_000)

    def kill_server(*_):
        kill(servers())
        wait_until(lambda: not servers(), "the server to die")

    flush, callbacks = Client.flush, []
    if moment == "flush":
        monkeypatch.setattr(Client, "flush", lambda *given, **named: (kill_server(), flush(*given, **named)))
    else:
        callbacks = [Hooks(on_epoch_end=kill_server)]
    with pytest.raises(ServerError, match="The weight server died"):
        run(in_lockstep, callbacks=callbacks)


@pytest.mark.parametrize("failures", [2, 3])
def test_a_final_write_is_retried_and_then_goes_to_checkpoint_dir(run, monkeypatch, failures):
    def flaky(target, source):
        if target.name == run.output.name and len(tries) < failures:
            tries.append(target)
            raise StorageError(f"Cannot write {target}: the name node is in safe mode.")
        publish(target, source)

    tries, publish = [], Location.publish
    monkeypatch.setattr(export, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(Location, "publish", flaky)
    if failures == 2:
        run(in_lockstep, checkpoints=True)
        assert pushes_at(run.output) == 3
        return
    with pytest.raises(StorageError, match=f"safe mode.\nTraining did finish.*on {socket.gethostname()}") as caught:
        run(in_lockstep, checkpoints=True)
    (spare,) = run.folder.glob("run/*.keras")
    assert (pushes_at(spare), str(caught.value).endswith(str(spare))) == (3, True)
    assert ending_of(run) == ("failed", str(caught.value))


def test_a_full_disk_leaves_no_partial_model(tmp_path, private_tmp, monkeypatch):
    model = task.classifier()
    model.save(tmp_path / "whole.keras")
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "whole.keras").stat().st_size - 100, limits[1]))
    try:
        sentence = "".join(export.keep(handle_of(model)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not take the model" in sentence
    assert [*working.iterdir(), *private_tmp.iterdir()] == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_that_strikes_in_a_finalizer_still_ends_the_run(run, own_handler, number, kind):
    class Garbage:
        def __del__(self):
            signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(kind):
            run(in_lockstep, epochs=50, callbacks=[Hooks(on_epoch_end=lambda epoch, _: epoch == 1 and Garbage())])
    finally:
        signal.signal(signal.SIGINT, before)
    assert pushes_in(run.model) in (2, 3)
