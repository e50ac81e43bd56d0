"""One attempt at being a worker: reach the server, join, send heartbeats, and run the loop."""

from __future__ import annotations

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.errors import ClusterError, ServerError
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Beat, Join, Refusal
from sparktrain.protocol.status import ResumePosition
from sparktrain.worker import device
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.rows import Rows

if TYPE_CHECKING:
    from sparktrain.framework.training import PackedModel, Trainer

BEAT_SECONDS = 2.0
STANDBY_SECONDS = 1.0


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
        rows_skipped: int,
        abandoned: Callable[[int], bool] = lambda _successor: False,
        fingerprint: str | None = None,
    ) -> None:
        """`number` must be higher for a later attempt at the same worker.

        `abandoned` tells from a later attempt's number whether this one may fail without harm to the job.
        `fingerprint` is that of all workers' rows.
        """
        self._index, self._number, self._config, self._rows = index, number, config, rows
        self._skipped, self._abandoned, self._fingerprint = rows_skipped, abandoned, fingerprint
        self._client = Client(config.address, config.deadlines.retry)
        self._trainer: Trainer | None = None
        self._loop: Loop | None = None
        self._device: str | None = None
        self._startup_seconds = 0.0

    def run(
        self,
        assignment: device.Assignment,
        serialized: Callable[[], PackedModel],
        signature: Signature,
        started: float,
    ) -> None:
        """Returns when this worker's epochs are done, by this attempt or another, or the run has ended.

        It joins before the back end is imported, so that all workers are counted before the first one pushes.
        """
        try:
            while (position := self._join()) and self._has_work(position):
                with self._beating(position.generation), _unless("superseded"):
                    if self._device is None:
                        with ThreadPoolExecutor(1) as pool:  # Rows arrive while the back end is imported.
                            received = pool.submit(self._receive)
                            self._device = device.start(assignment, self._index)
                            self._trainer = self._trainer or self._build(serialized, signature)
                            received.result()
                        self._startup_seconds = time.monotonic() - started
                    self._loop = self._make_loop(position)
                    for _ in self._loop.run():
                        pass
                    if self._loop.checks.shortfall:  # Unlike any other beat, this one must arrive.
                        self._client.beat(self._heartbeat(position.generation))
                    return
        except Refusal as refusal:
            if refusal.code != "run_closed":  # The driver knows why, and will say so.
                raise ServerError(
                    f"The server at {self._config.address.url} refused worker {self._index}: {refusal}."
                ) from None

    def _join(self) -> ResumePosition | None:
        """A superseded attempt stands by until the later one finishes, or takes over if that goes silent.

        It must not return early, since Spark would take the partition for done and kill the attempt that is training
        it. It must not fail while Spark counts that against the job. Once Spark does not, it must, to free its slot.
        """
        name, host = str(self._index), socket.gethostname()
        join = Join(worker=name, run=self._config.run, attempt=self._number, takeover=True, host=host)
        join = self._describe_rows(join)
        while True:
            with _unless("superseded"):
                return self._client.join(join)
            holder = self._client.worker(name)
            assert holder
            if holder.state == "finished":
                return None
            if self._abandoned(holder.attempt or 0):
                raise ClusterError(
                    f"Spark has started worker {name} again, so this attempt makes room. No harm is done."
                )
            time.sleep(STANDBY_SECONDS)

    def _describe_rows(self, join: Join) -> Join:
        config = self._config
        rows_digest, order_digest = self._rows.digests(config.seed if config.schedule.shuffle else None)
        return replace(
            join,
            rows=config.epoch_rows(self._index, self._rows.count),
            rows_skipped=self._skipped,
            rows_digest=rows_digest,
            order_digest=order_digest,
            fingerprint=self._fingerprint,
        )

    def _has_work(self, position: ResumePosition) -> bool:
        return self._rows.count > 0 and position.epoch < self._config.schedule.epochs

    def _receive(self) -> None:
        """Take in any rows that come after the join."""

    def _make_loop(self, position: ResumePosition) -> Loop:
        assert self._trainer
        return Loop(self._index, self._config, self._client, self._trainer, self._rows, position)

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
        loss, merged_loss = steps.latest_loss if steps else None, None
        if loop and loop.checks.shortfall:
            loss, merged_loss = loop.checks.shortfall
        return Beat(
            worker=str(self._index),
            generation=generation,
            run=self._config.run,
            steps=steps.done if steps else 0,
            epochs_done=loop.rounds.epochs_done if loop else 0.0,
            loss=loss if loss is not None and math.isfinite(loss) else None,
            merged_loss=merged_loss,
            device=self._device,
            xla=bool(steps and steps.xla),
            compressed=bool(loop and loop.compression.on),
            startup_seconds=self._startup_seconds,
            train_seconds=loop.rounds.total_seconds if loop else 0.0,
            exchange_seconds=self._client.seconds,
        )


@contextlib.contextmanager
def _unless(code: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.code != code:
            raise
