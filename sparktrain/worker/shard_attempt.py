"""One task of a worker that claims its rows. It joins first, so the server knows of it while its shards arrive."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from sparktrain.protocol.messages import Beat, Join
from sparktrain.protocol.status import ResumePosition
from sparktrain.worker import handover
from sparktrain.worker.attempt import Attempt
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.shard_loop import ShardLoop
from sparktrain.worker.shard_rounds import WorkerState
from sparktrain.worker.shard_rows import ShardRows

RELAUNCH_SECONDS = 0.5  # Roughly what it takes Spark to end one task and start the next.

# "fetch": it needs a task with other shards. "last": it ended the run, and has checked the final weights.
Outcome = Literal["over", "last", "fetch"]


class ShardAttempt(Attempt):
    _rows: ShardRows  # type: ignore[assignment]
    _loop: ShardLoop | None

    def __init__(
        self,
        index: int,
        number: int,
        config: WorkerConfig,
        rows: ShardRows,
        cells: Iterable[bytes],
        share: int,
        carried: WorkerState | None,
        *,
        keeps_process: bool,
    ) -> None:
        """`rows` are yet to receive `cells`. `keeps_process` is whether Spark reuses Python workers."""
        super().__init__(index, number, config, rows, 0)  # type: ignore[arg-type]
        self._cells = cells
        self._share, self._keeps_process = share, keeps_process
        self._trainer, self._carried = handover.take(config.run), carried
        self._read_seconds, self._client.seconds = 0.0, self._carried.exchange_seconds if self._carried else 0.0

    def end(self) -> tuple[Outcome, WorkerState | None]:
        """Call after `run`. Also gives what the worker's next task needs."""
        if not (self._loop and self._trainer):
            return "over", None
        if self._loop.ending.state == "fetch":
            handover.leave(self._config.run, self._trainer)
            state = self._loop.rounds.state
            return "fetch", state and replace(state, exchange_seconds=self._client.seconds)
        return "last" if self._loop.ending.last else "over", None

    def _describe_rows(self, join: Join) -> Join:
        return join

    def _has_work(self, position: ResumePosition) -> bool:
        holder = self._client.worker(str(self._index)) if position.epoch >= self._config.schedule.epochs else None
        return not (holder and holder.state == "finished")

    def _receive(self) -> None:
        def timed() -> Iterator[bytes]:
            started = time.monotonic()
            for cell in self._cells:
                self._read_seconds = self._startup_seconds = time.monotonic() - started
                yield cell

        self._rows.receive(timed())

    def _make_loop(self, position: ResumePosition) -> ShardLoop:
        assert self._trainer
        carried, self._carried = self._loop.rounds.state if self._loop else self._carried, None
        fetch_seconds = RELAUNCH_SECONDS + (self._read_seconds if self._keeps_process else self._startup_seconds)
        return ShardLoop(
            self._index,
            self._config,
            self._client,
            self._trainer,
            self._rows,
            position,
            share=self._share,
            carried=carried,
            fetch_seconds=fetch_seconds,
        )

    def _heartbeat(self, generation: int) -> Beat:
        rows_trained = self._loop.rounds.rows_trained if self._loop else None
        return replace(super()._heartbeat(generation), rows_trained=rows_trained)
