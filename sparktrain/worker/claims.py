"""A worker's side of the shard account: the rows that it has claimed, and how fast it trains them."""

import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain.protocol.claims import Claim, Grant
from sparktrain.protocol.client import Client
from sparktrain.state.scheduling.spans import Span, cut, rows_in
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import Rows

FIRST_BATCHES = 4  # Until its speed is known, a worker claims this many, and then twice as many each time.
SAMPLE_SECONDS, FEWEST_SAMPLES, MOST_SAMPLES = 0.05, 3, 9
SURE_BATCHES, SURE_SECONDS = 24, 2.0  # Either is enough to know it by, after the first sample.


class Speed:
    """In rows per second. A median, since steps that trace or compile take a hundred times as long as the others."""

    def __init__(self, batch: int) -> None:
        self._samples: deque[float] = deque(maxlen=MOST_SAMPLES)
        self._batch, self._rows, self._seconds, self._sureness = batch, 0, 0.0, 0.0

    def add(self, rows: int, seconds: float) -> None:
        self._rows, self._seconds = self._rows + rows, self._seconds + seconds
        if self._seconds >= SAMPLE_SECONDS:
            if self._samples:
                self._sureness += max(self._rows / self._batch / SURE_BATCHES, self._seconds / SURE_SECONDS)
            self._samples.append(self._rows / self._seconds)
            self._rows, self._seconds = 0, 0.0

    @property
    def value(self) -> float | None:
        known = len(self._samples) >= FEWEST_SAMPLES and self._sureness >= 1
        return statistics.median_high(self._samples) if known else None


class Claims:
    """Claimed rows are first fed, then trained, and then pushed, all in the order in which they were granted."""

    def __init__(
        self,
        client: Client,
        caller: dict[str, Any],
        rows: Rows,
        config: WorkerConfig,
        speed: Speed,
        fetch_seconds: float,
        check: Callable[[], None],
    ) -> None:
        """`check` is called before any rows are fed. By raising, it ends a round within a few steps."""
        self._client, self._caller, self._rows, self._check = client, caller, rows, check
        self._seed = config.seed if config.schedule.shuffle else None
        self._counts_on = bool(config.schedule.steps_per_epoch)
        self._speed, self._fetch_seconds, self._least = speed, fetch_seconds, FIRST_BATCHES * config.schedule.batch_size
        self._spans: list[Span] = []  # Not yet pushed.
        self._unfed: list[Span] = []
        self.grant = Grant(state="wait")  # The last that had rows.
        self.rows = 0  # Claimed, and not yet pushed.
        self.done = 0  # Pushed.
        self.exhausted = False  # There are no more for this round.

    def ask(self, rows: int = 1) -> Grant:
        """For at least `rows` more, if there are as many."""
        speed = self._speed.value
        claim = Claim(
            **self._caller,
            have=self.rows,
            rows=rows if speed else max(rows, self._least),
            rows_per_second=speed,
            fetch_seconds=self._fetch_seconds,
        )
        grant = self._client.claim(claim)
        spans = [Span(*span) for span in grant.spans]
        self._spans += spans
        self._unfed += spans
        self.rows, self.exhausted = self.rows + rows_in(spans), not spans
        self.grant = grant if spans else self.grant
        return grant

    def secure(self, rows: int) -> int:
        """Claim until there are `rows`, or no more. Returns how many there are."""
        while self.rows < rows and not self.exhausted:
            self.ask(rows - self.rows)
        return self.rows

    def timed(self, rows: int, seconds: float) -> None:
        self._speed.add(rows, seconds)
        if seconds < SAMPLE_SECONDS and rows >= self._least:
            self._least *= 2

    def feed(self, count: int) -> list[np.ndarray]:
        self._check()
        spans, self._unfed = cut(self._unfed, count)
        return self._rows.take(self._seed, 1 if self._counts_on else self.grant.epoch, spans)

    def pushed(self, rows: int) -> None:
        self._spans, self.rows, self.exhausted = cut(self._spans, rows)[1], self.rows - rows, False
        self.done += rows

    def rewind(self) -> None:
        """Feed all that is not pushed again."""
        self._unfed, self.exhausted = list(self._spans), False
