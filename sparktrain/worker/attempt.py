"""One attempt at being a worker: reach the server, join, send heartbeats, and run the loop."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal

import numpy as np

import sparktrain
from sparktrain.data.signature import Signature
from sparktrain.errors import ServerError
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Beat, Join, Refusal
from sparktrain.protocol.sliced_client import SlicedClient
from sparktrain.protocol.slicing import Slicing
from sparktrain.protocol.status import ResumePosition
from sparktrain.worker import device, handover
from sparktrain.worker.claims import Speed
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.rounds import WorkerState
from sparktrain.worker.rows import Rows

if TYPE_CHECKING:
    from sparktrain.framework.training import PackedModel, Trainer

BEAT_SECONDS = 2.0
STANDBY_SECONDS = 1.0
RELAUNCH_SECONDS = 0.5  # Roughly what it takes Spark to end one task and start the next.

# "fetch": it needs a task with other shards. "last": it ended the run, and has checked the final weights.
Outcome = Literal["over", "last", "fetch"]


def check_reachable(config: WorkerConfig, *, may_be_starting: bool = False) -> None:
    """For a Spark task. A node waits for its ps instead. A server that is starting takes connections, unanswered."""
    if may_be_starting:
        with contextlib.suppress(OSError), socket.create_connection((config.address.host, config.address.port), 1.0):
            return
    try:
        Client(config.address, config.deadlines.connect).health()
    except UnreachableError as error:
        raise ServerError(
            f"A worker on {socket.gethostname()} cannot reach the driver. {error}\n"
            "Give SparkModel a host and port that executors can reach (host is spark.driver.host by default), "
            "and open that port in the firewall."
        ) from None


class Attempt:
    def __init__(
        self,
        index: int,
        number: int,
        config: WorkerConfig,
        rows: Rows,
        cells: Iterable[bytes] | None = None,
        state: WorkerState | None = None,
        *,
        keeps_process: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`number` must be higher for a later attempt at the same worker. `rows` are yet to receive any `cells`.

        `state` is from the worker's last task, and `keeps_process` says that its next will find the model built.
        `check` is called every few steps, and may raise to end the attempt.
        """
        self._index, self._number, self._config, self._rows, self._cells = index, number, config, rows, cells
        self._keeps_process, self._check = keeps_process, check
        self.state = state or WorkerState(Speed(config.schedule.batch_size))
        self._client = (SlicedClient if config.address.followers else Client)(config.address, config.deadlines.retry)
        self._client.seconds = self.state.exchange_seconds
        self._trainer = handover.take(config.run)
        self._loop: Loop | None = None
        self._device: str | None = None
        self._startup_seconds = self._read_seconds = 0.0

    def run(
        self,
        assignment: device.Assignment,
        serialized: Callable[[], PackedModel],
        signature: Signature,
        started: float,
    ) -> Outcome:
        """Returns when the run is over, or when this worker needs other shards.

        It joins before the back end is imported, so that all workers are counted before the first one pushes.
        """
        try:
            while position := self._join():
                with self._beating(position.generation), _unless("superseded"):
                    if self._device is None:
                        with ThreadPoolExecutor(1) as pool:  # Rows arrive while the back end is imported.
                            received = pool.submit(self._receive)
                            self._device = device.start(assignment, self._index)
                            self._trainer = self._trainer or self._build(serialized, signature)
                            received.result()
                        self._startup_seconds = time.monotonic() - started
                    return self._train(position)
        except Refusal as refusal:
            if refusal.code != "run_closed":  # The driver knows why, and will say so.
                raise ServerError(
                    f"The server at {self._config.address.url} refused worker {self._index}: {refusal}."
                ) from None
        return "over"

    def _train(self, position: ResumePosition) -> Outcome:
        assert self._trainer
        if isinstance(self._client, SlicedClient):
            self._client.slicing = Slicing(self._trainer.layout, self._config.training.num_servers)
        fetch_seconds = RELAUNCH_SECONDS + (self._read_seconds if self._keeps_process else self._startup_seconds)
        self._loop = loop = Loop(
            self._index,
            self._config,
            self._client,
            self._trainer,
            self._rows,
            position,
            state=self.state,
            fetch_seconds=fetch_seconds,
            check=self._check,
        )
        for _ in loop.run():
            self._check()
        if loop.begun and loop.checks.shortfall:  # Unlike any other beat, this one must arrive.
            self._client.beat(self._heartbeat(position.generation))
        if loop.ending.state != "fetch":
            return "last" if loop.ending.last else "over"
        handover.leave(self._config.run, self._trainer)
        self.state.exchange_seconds = self._client.seconds
        return "fetch"

    def _join(self) -> ResumePosition | None:
        """None if the run has finished. A superseded attempt stands by, and takes over if the later one goes silent.

        It must not return early, since Spark would take the task for done and kill the attempt that is training.
        """
        name, run, host = str(self._index), self._config.run, socket.gethostname()
        join = Join(
            worker=name, run=run, attempt=self._number, takeover=True, host=host, version=sparktrain.__version__
        )
        while True:
            position = None
            with _unless("superseded"):
                position = self._client.join(join)
            if position and position.epoch < self._config.schedule.epochs:
                return position
            if (holder := self._client.worker(name)) and holder.state == "finished":
                return None
            if position:
                return position
            self._check()
            time.sleep(STANDBY_SECONDS)

    def _receive(self) -> None:
        def timed(cells: Iterable[bytes]) -> Iterator[bytes]:
            started = time.monotonic()
            for cell in cells:
                self._read_seconds = self._startup_seconds = time.monotonic() - started
                yield cell

        if self._cells is not None:
            self._rows.receive(timed(self._cells))

    def _build(self, serialized: Callable[[], PackedModel], signature: Signature) -> Trainer:
        config = self._config
        seed = int(np.random.SeedSequence([config.seed, self._index]).generate_state(1)[0] >> 1)
        return serialized().trainer(signature, config.training, config.schedule.batch_size, seed)

    @contextlib.contextmanager
    def _beating(self, generation: int) -> Iterator[None]:
        client, stop = Client(self._config.address, BEAT_SECONDS), threading.Event()

        def beat() -> None:
            with contextlib.suppress(Refusal, UnreachableError):  # The loop will meet the same, and act on it.
                client.beat(self._heartbeat(generation))

        def keep_beating() -> None:
            told = None  # The steps of its last beat while it was held.
            while not stop.wait(BEAT_SECONDS):
                steps = (self._trainer.steps.done if self._trainer else 0) if self._client.held else None
                if steps is None or steps != told:
                    beat()
                told = steps

        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(2 * BEAT_SECONDS)
            beat()

    def _heartbeat(self, generation: int) -> Beat:
        steps, loop = self._trainer.steps if self._trainer else None, self._loop
        loop = loop if loop and loop.begun else None
        loss, merged_loss = steps.latest_loss if steps else None, None
        if loop and loop.checks.shortfall:
            loss, merged_loss = loop.checks.shortfall
        return Beat(
            worker=str(self._index),
            generation=generation,
            run=self._config.run,
            steps=steps.done if steps else 0,
            epochs_done=loop.rounds.epochs_done if loop else 0.0,
            rows_trained=loop.rounds.rows_trained if loop else None,
            loss=loss if loss is not None and math.isfinite(loss) else None,
            merged_loss=merged_loss,
            device=self._device,
            xla=bool(steps and steps.xla),
            compressed=bool(loop and loop.compression.on),
            startup_seconds=self._startup_seconds,
            train_seconds=self.state.train_seconds,
            exchange_seconds=max(0.0, self._client.seconds - self.state.overlapped_seconds),
        )


@contextlib.contextmanager
def _unless(code: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.code != code:
            raise
