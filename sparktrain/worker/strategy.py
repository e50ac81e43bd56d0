"""The points at which a feature can change how a worker trains. This base class trains a plain model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sparktrain.worker.rows import Feed

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer


class RoundFailedError(Exception):
    def __init__(self, reason: str, tensor: str | None = None) -> None:
        self.reason, self.tensor = reason, tensor


class Strategy:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def begin(self, feed: Feed, epoch: int, offset: int) -> None:
        """`feed` has the rest of the epoch that follows `epoch` whole ones, from row `offset`."""
        self._feed = feed

    def begin_round(self, offset: int, rows: int) -> int:
        """A round is to train `rows` rows from `offset`. Returns how many it must train instead."""
        return rows

    def train(self, rows: int, boost: float) -> dict[str, float]:
        """On the feed's next rows, at `boost` times the rate of one process. Returns the round's metrics so far."""
        return self._trainer.steps.train(self._feed, rows)

    def loss(self, batch: list[np.ndarray]) -> float | None:
        """Between rounds, a fed batch's loss in inference mode. None if the model cannot be evaluated."""
        return self._trainer.loss(batch)

    def settle(self) -> None:
        """At the end of a round, before its push."""

    def abandon(self) -> None:
        """Drop whatever is under way. Call `begin` afterwards."""
