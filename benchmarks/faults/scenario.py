"""One seed: make the same call of fit until it succeeds, and once more. Each call is checked as it ends."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

from benchmarks.faults import parts
from benchmarks.faults.followers import Followers, merged_weights
from benchmarks.faults.workers import MARKS, SHARDS, Job, Marks
from benchmarks.faults.world import Killed, World
from sparktrain import optimizers, settings
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.run import Run
from sparktrain.errors import SparkTrainError
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.frameworks import handle_of
from sparktrain.state.snapshot import Snapshot
from sparktrain.storage import locate

OUTPUT, FOLDER = "/store/model.keras", "/store/checkpoints"
MOST_CALLS = 12  # More than the faults of a seed.
STORE_FAULTS = {"store down", "write unconfirmed"}
SERVER_FAULTS = {"server killed", "server stalled", "follower killed", "follower stalled"}


def simulate(world: World) -> None:
    """Raises AssertionError. `world.log` then says what led to it."""
    scenario = _Scenario(world)
    with tempfile.TemporaryDirectory() as own, mock.patch.object(tempfile, "tempdir", own), parts.installed(world):
        for _ in range(MOST_CALLS):
            if scenario.call():
                return scenario.call_again()
    raise AssertionError("the run never finished")


@contextlib.contextmanager
def surroundings() -> Iterator[None]:
    """For any number of seeds, on the main thread."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*is left to train")
        undo.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.ERROR)
        for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, lambda *_: None)):
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


@functools.cache
def _model() -> keras.Model:
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(MARKS, use_bias=False)])
    model.compile("sgd", "mse")
    return model


class _Launcher(Launcher):
    def __init__(self, world: World, marks: Marks, workers: int, streams: int) -> None:
        self._world, self._marks, self._workers, self._streams = world, marks, workers, streams

    def deadlines(self) -> settings.Deadlines:
        return replace(super().deadlines(), retry=60.0, idle=200.0)

    def prepare(self, *_: Any) -> Setup:
        return Setup(self._workers)

    def launch_servers(self, config: Any) -> Followers:
        return Followers(self._world, config.address, config.training.num_servers)

    def launch(self, *_: Any) -> Job:
        return Job(self._world, self._marks, self._streams)


class _Scenario:
    def __init__(self, world: World) -> None:
        rng, self._world, self._marks = world.rng, world, Marks()
        self._streams, self._epochs = rng.choice([0, 0, 0, 1, 2, 4]), rng.randint(1, 3)
        self._checkpoints, self._has_callback = rng.random() < 0.8, rng.random() < 0.5
        self._finished = False  # Whether `output` and the last checkpoint have both been written.
        self._stop_at = rng.choice([1, 2, 9, 9])
        mode = rng.choice(["asynchronous"] * 3 + ["synchronous"])
        self._training = settings.training(
            optimizer=optimizers.Average(learning_rate=1.0), mode=mode, frequency=1, seed=0
        )
        world.log.append(f"{self._streams} streams, {self._epochs} epochs, {mode}, checkpoints: {self._checkpoints}")

    def call(self) -> bool:
        """Returns whether it succeeded."""
        world, self._fit, self._history, error = self._world, None, None, None
        world.new_driver()
        before = world.files.get(OUTPUT)
        try:
            self._run()
        except (Killed, KeyboardInterrupt, SystemExit, SparkTrainError, ConnectionError) as caught:
            error = caught
        world.log.append(f"{world.now:8.2f}  the call ends with {error!r}")
        assert not world.hung, "the call never ended"
        if (saved := world.files.get(OUTPUT)) != before:
            assert not self._finished, "the same call changed a finished run's model"
            self._check_whole(parts.weights_in(saved))
            self._finished = self._checkpoints and not world.struck & STORE_FAULTS
        checkpoint = self._checkpoint()
        if "driver killed" not in world.struck:
            self._check_ending(error, checkpoint)
        for folder in list(Path(tempfile.gettempdir()).glob("sparktrain-kept-*")):
            shutil.rmtree(folder)
        return error is None and "driver killed" not in world.struck

    def call_again(self) -> None:
        world, history = self._world, self._history
        if self._checkpoints and not world.struck & STORE_FAULTS:
            saved, world.faults_left = world.files[OUTPUT], 0
            assert self.call(), "the same call failed with no fault"
            assert world.files[OUTPUT] == saved, "the same call changed a finished run's model"
            assert self._history == history, "the same call changed a finished run's history"

    def _run(self) -> None:
        model, world = _model(), self._world
        model.set_weights([np.zeros((1, MARKS), np.float32)])
        schedule = settings.Schedule(epochs=self._epochs, batch_size=1)
        folder = locate(FOLDER) if self._checkpoints else None
        hook = keras.callbacks.LambdaCallback(on_epoch_end=self._on_epoch_end, on_train_end=self._may_fail)
        workers, servers = world.rng.randint(1, 3), world.rng.choice([1, 1, 2, 3])  # Any numbers may resume.
        self._fit = Run(
            handle_of(model),
            _Launcher(world, self._marks, workers, self._streams),
            replace(self._training, num_servers=servers),
            schedule,
            settings.Listen(host="server", tls=False),
            callbacks=KerasCallbacks((hook,) if self._has_callback else ()),
            output=locate(OUTPUT),
            verbose=0,
        )
        self._history = self._fit.fit(folder).history

    def _on_epoch_end(self, epoch: int, _logs: Any) -> None:
        self._may_fail()
        _model().stop_training = epoch + 1 >= self._stop_at

    def _may_fail(self, _logs: Any = None) -> None:
        world = self._world
        world.step(1.0)
        if world.faults_left and world.rng.random() < 0.1:
            world.faults_left -= 1
            world.note("callback failed")
            raise ConnectionError("a callback's own")

    def _check_ending(self, error: BaseException | None, checkpoint: Snapshot | None) -> None:
        world, weights = self._world, _model().get_weights()[0][0]
        self._rounds_in(weights)
        assert not any(server.alive() for server in world.servers), "a server was left running"
        assert not world.followers or world.followers.cancelled, "followers were left running"
        assert not world.job or not world.job.running_tasks(), "workers were left running"
        if not world.struck & (STORE_FAULTS | {"Ctrl-C"}):  # Ctrl-C may strike while the claim is being removed.
            assert not [name for name in world.files if "/.claim-" in name], "the claim was left"
        for fault, kind in (("SIGTERM", SystemExit), ("Ctrl-C", KeyboardInterrupt)):
            assert fault not in world.struck or isinstance(error, kind), f"{fault} was swallowed"
        assert error or "callback failed" not in world.struck, "a callback's error was swallowed"
        assert not error or world.struck, f"the call failed with no fault: {error!r}"
        if error and world.struck == {"host sick"}:
            assert world.job and world.job.hosts.error, f"a sick host has failed the fit: {error!r}"  # noqa: PT018
        if "The same call resumes" in str(error):
            assert checkpoint, "it promised a resume, and there is no checkpoint"

        if world.servers and not world.struck & SERVER_FAULTS and (merged := merged_weights(world)) is not None:
            assert np.array_equal(weights, merged), "the model lacks pushes that the server took"
        if self._fit and self._fit.status and self._fit._result.moved:
            assert weights.tobytes() in self._stored_models(), "the model is stored nowhere"
            if self._checkpoints and not world.struck & STORE_FAULTS:
                assert checkpoint, "no checkpoint was written"
                assert np.array_equal(checkpoint.weights["0"][0], weights), "the checkpoint is not the model"
        if error is None:
            self._check_success(weights)

    def _check_success(self, weights: np.ndarray) -> None:
        assert self._world.files[OUTPUT] == weights.tobytes(), "output is not the model that was returned"
        epochs = self._check_whole(weights)
        losses = [1 / epoch for epoch in range(1, epochs + 1)]
        assert np.allclose(self._history["loss"], losses), "the history is not that of the model"
        if not (self._fit.start.changes or self._world.struck & SERVER_FAULTS):
            assert self._fit.report.pushes_applied == np.count_nonzero(weights), "the report miscounts the pushes"
            rows = sum(worker.rows_trained for worker in self._fit.report.workers)
            assert rows == np.count_nonzero(weights), "the report miscounts the rows"

    def _check_whole(self, weights: np.ndarray) -> int:
        """Every round of every epoch is in it, unless the callback has stopped the run. Returns its epochs."""
        rounds = self._rounds_in(weights)
        epochs = max((epoch for _, epoch, _ in rounds), default=0)
        assert epochs >= min(self._epochs, self._stop_at if self._has_callback else self._epochs), "epochs are missing"
        assert set(rounds) == self._rows_of(range(1, epochs + 1)), "a push is missing"
        return epochs

    def _rows_of(self, epochs: Iterable[int]) -> set[tuple[int, int, int]]:
        return {(part, epoch, row) for epoch in epochs for part, size in enumerate(SHARDS) for row in range(size)}

    def _rounds_in(self, weights: np.ndarray) -> Counter[tuple[int, int, int]]:
        marks = np.flatnonzero(weights)
        rounds = Counter(self._marks.rounds[mark] for mark in marks)
        assert max(rounds.values(), default=1) == 1, "a round was trained twice"
        assert all(self._marks.moved.get(mark, weights[mark]) == weights[mark] for mark in marks), (
            "a push counted twice"
        )
        return rounds

    def _checkpoint(self) -> Snapshot | None:
        """The newest. Every file with a checkpoint's name must be whole."""
        snapshot = None
        for name, data in sorted(self._world.files.items()):
            if re.fullmatch(rf"{FOLDER}/checkpoint-.*\.safetensors", name):
                snapshot = Snapshot.decode(io.BytesIO(data), len(data), checksum=True)
                held = self._rounds_in(snapshot.weights["0"][0])
                if snapshot.shards:
                    untrained = snapshot.shards.untrained
                    left = {
                        (shard, epoch, row)
                        for epoch, spans in untrained.items()
                        for shard, *span in spans
                        for row in range(*span)
                    }
                    trained = self._rows_of([*range(1, snapshot.epoch + 1), *untrained]) - left
                    assert set(held) == trained, "a checkpoint's weights and shard account disagree"
        return snapshot

    def _stored_models(self) -> list[bytes]:
        kept = Path(tempfile.gettempdir()).glob("sparktrain-kept-*/model.keras")
        stored = [data for name, data in self._world.files.items() if name.endswith(".keras")]
        return stored + [path.read_bytes() for path in kept]
