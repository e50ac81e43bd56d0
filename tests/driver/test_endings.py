"""However a fit ends, its work is on disk, its error reaches the caller, and nothing is left running."""

import io
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest

import sparktrain
from sparktrain.data.fingerprint import checksum
from sparktrain.driver.checkpointing.checkpointer import Checkpointer
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.driver.finishing import export
from sparktrain.errors import ClusterError, ServerError, SparkTrainError, StorageError
from sparktrain.model import files, own_optimizers
from sparktrain.model.frameworks import handle_of
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import LocalState
from sparktrain.storage import Location, locate, vanishing
from tests.support import scripted, task
from tests.support.relay import PATIENCE, kill, servers, wait_until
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
    stored = checkpoint_in(run.folder / "run", run.model)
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
    saved = own_optimizers.read_state(keras.saving.load_model(run.folder / "epoch.keras"))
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


def checkpoint_in(folder, model):
    return Checkpoints(locate(folder), handle_of(model).layout()).resume()


def test_sigterm_waits_for_the_checkpoints_of_all_runs_on_other_threads(run, tmp_path, own_handler):
    def script(config):
        worker = Worker(config)
        worker.push(1)
        pushed.append(worker)
        yield from forever()

    runs, pushed = [run, scripted.Run(tmp_path / "other")], []
    with ThreadPoolExecutor() as pool, mock.patch.object(Checkpointer, "consider"):
        fits = [pool.submit(one, script, checkpoints=True) for one in runs]
        wait_until(lambda: len(pushed) == 2 or any(fit.done() for fit in fits))
        signal.raise_signal(signal.SIGTERM)
        for fit in fits:
            with pytest.raises(SparkTrainError, match="SIGTERM has ended the fit"):
                fit.result(PATIENCE)
    assert own_handler == [[]]  # Once, and with both servers gone.
    assert [checkpoint_in(one.folder / "run", one.model).version for one in runs] == [1, 1]
    signal.raise_signal(signal.SIGTERM)
    assert len(own_handler) == 2


def test_a_deferred_sigterm_still_ends_the_process_and_a_forked_childs_does_not():
    code = """
import multiprocessing, os, signal, threading, time
from sparktrain.driver.finishing.signals import runs

def fit():
    with runs.deferred():
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start(), child.join()
        print(child.exitcode, runs.has_come())
        os.kill(os.getpid(), signal.SIGTERM)
        while not runs.has_come():
            time.sleep(0.01)
        print("saved", flush=True)

(thread := threading.Thread(target=fit)).start()
thread.join()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.stdout.split(), ended.returncode) == (["-15", "False", "saved"], -signal.SIGTERM)


@pytest.mark.parametrize("pushes", [0, 1])
def test_with_no_checkpoint_dir_a_dead_server_comes_back_from_the_drivers_copy(run, private_tmp, pushes):
    def script(config):
        if len(run.jobs) == 1:
            for _ in range(pushes):
                worker = Worker(config)
                worker.client.send_state(LocalState(worker="0", generation=1, steps=1), {"0/0/0": moments})
                worker.push()
                while not run.fit._checkpointer.newest.version:
                    yield
            kill(servers())
            yield from forever()
        client = Client(config.address, 60)
        found.append((client.status().epoch, [one.sum() for one in client.local_state().values()]))
        yield from in_lockstep(config)

    found, moments = [], np.ones(run.model.weights[0].shape, "float32")
    run(script)
    assert (pushes_at(run.output), run.fit.report.restores) == (3, 1)
    assert (found, list(private_tmp.iterdir())) == ([(pushes, [moments.size] * pushes)], [])


@pytest.mark.parametrize("comes_back", [False, True])
def test_checkpoints_that_the_store_refuses_go_to_the_drivers_disk_meanwhile(run, private_tmp, caplog, comes_back):
    def script(config):
        worker = Worker(config)
        (run.folder / "run").rename(run.folder / "away")
        (run.folder / "run").touch()
        worker.push()
        while not (named := re.search(r"can resume from: (\S+)", caplog.text)):
            yield
        assert checkpoint_in(named[1], run.model).version == 1
        if comes_back:
            (run.folder / "run").unlink()
            (run.folder / "away").rename(run.folder / "run")
        worker.push()

    run(script, epochs=2, checkpoints=True)
    (folder,) = [*private_tmp.glob("sparktrain-kept-*"), *[run.folder / "run"] * comes_back]
    assert (checkpoint_in(folder, run.model).epoch, len(list(folder.glob("checkpoint-*")))) == (2, 1)


@pytest.mark.parametrize("where", ["", "run"], ids=["beside_output", "else_in_checkpoint_dir"])
def test_where_the_drivers_disk_vanishes_a_failed_fit_keeps_its_model_in_a_store(run, monkeypatch, private_tmp, where):
    def script(config):
        Worker(config).push()
        monkeypatch.setattr(vanishing, "disk_vanishes", lambda: False)  # As a JVM that has died would answer.
        yield
        raise ClusterError("The job failed.")

    def refusing(target, source):
        if where and target.parent == locate(run.folder):
            raise StorageError("The quota is used up.")
        publish(target, source)

    publish = Location.publish
    monkeypatch.setattr(Location, "publish", refusing)
    monkeypatch.setattr(vanishing, "disk_vanishes", lambda: True)
    with pytest.raises(ClusterError) as caught:
        run(script, checkpoints=bool(where))
    (file,) = (run.folder / where).glob("*.keras")
    assert (pushes_at(file), kept(private_tmp), run.output.exists()) == (1, [], False)
    assert str(caught.value).endswith(str(file))


@pytest.mark.parametrize("moment", ["flush", "callback"])
def test_the_servers_death_is_noticed_without_waiting_for_a_deadline(run, monkeypatch, moment):
    """A client that waited out its patience would outlast the test's time limit."""
    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "10000")
    monkeypatch.setattr("sparktrain.driver.checkpointing.checkpointer.PATIENCE_SECONDS", 10_000)
    monkeypatch.setattr("sparktrain.driver.recovery.MAX_RESTORES", 0)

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


@pytest.mark.parametrize(("large", "share"), [(False, 0.99), (True, 0.3)])
def test_a_full_disk_leaves_no_partial_model(tmp_path, private_tmp, monkeypatch, large, share):
    monkeypatch.setattr(files, "LARGE_BYTES", 0 if large else files.LARGE_BYTES)
    model = task.classifier()
    model.save(tmp_path / "whole.keras")
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int((tmp_path / "whole.keras").stat().st_size * share), limits[1]))
    try:
        sentence = "".join(export.keep(handle_of(model)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not take the model" in sentence
    left = [*working.iterdir(), *private_tmp.rglob("*")]
    assert [one for one in left if one.is_file() or "sparktrain" in one.name] == []  # Keras leaves empty folders.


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
