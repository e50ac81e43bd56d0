"""The worker loop where rows are claimed: before each round, the worker makes sure that it has some."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from sparktrain.protocol.client import Client
from sparktrain.protocol.shards import Grant
from sparktrain.protocol.status import ResumePosition
from sparktrain.worker.claims import Claims
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.shard_rounds import Claimed, ShardRounds, WorkerState
from sparktrain.worker.shard_rows import ShardRows
from sparktrain.worker.strategy import Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer


class ShardLoop(Loop):
    rounds: ShardRounds

    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        client: Client,
        trainer: Trainer,
        rows: ShardRows,
        position: ResumePosition,
        clock: Callable[[], float] = time.perf_counter,
        *,
        share: int,
        carried: WorkerState | None = None,
        fetch_seconds: float = 0.0,
    ) -> None:
        self._share, self._carried, self._fetch_seconds = share, carried, fetch_seconds
        self.ending = Grant(state="wait")
        super().__init__(index, config, client, trainer, rows, position, clock)

    def _run(self) -> Iterator[int]:
        """To the end of the run, or until the worker needs other shards. `ending` then says which."""
        if not (yield from self._claim()):
            return
        self.rounds.start((yield from self._pull()), self._client.local_state)
        while True:  # Final weights that are rolled back leave rows to train again.
            while (yield from self._claim()):
                yield from self._round()
            if self.ending.state != "finished" or (yield from self._check_final_weights(last=self.ending.last)):
                break
        self._sender.send(final=self.ending.state == "finished")

    def _rounds(self, index: int, rows: ShardRows, position: ResumePosition) -> tuple[Strategy, ShardRounds]:  # type: ignore[override]
        config, trainer = self._config, self._trainer
        self._claims = Claims(self._client, self._caller, rows, config, self._fetch_seconds)
        strategy, carried, self._carried = Claimed(trainer, self._claims), self._carried, None
        return strategy, ShardRounds(
            index, config, trainer, strategy, rows, position, self._clock, self._share, carried
        )

    def _claim(self) -> Generator[int, None, bool]:
        """Returns whether there are rows to train."""
        while not self._claims.rows:
            grant = self._claims.ask()
            if grant.pull or grant.state != "train":  # While it waits, the weights move on.
                self._base = None
            if grant.state in ("fetch", "finished"):
                self.ending = grant
                return False
            if grant.state == "wait":
                yield 0
        return True
