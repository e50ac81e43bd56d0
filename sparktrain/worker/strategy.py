"""The points at which a feature can change how a worker trains. This base class trains a plain model."""

import numpy as np

from sparktrain.framework.training import Trainer
from sparktrain.worker.claims import Claims


class RoundFailedError(Exception):
    def __init__(self, reason: str, tensor: str | None = None) -> None:
        self.reason, self.tensor = reason, tensor


class Strategy:
    def __init__(self, trainer: Trainer, claims: Claims) -> None:
        self._trainer, self._claims = trainer, claims

    def begin_round(self, rows: int) -> int:
        """A round is to train up to `rows` rows. Returns how many it must train instead."""
        return rows

    def train(self, rows: int, boost: float) -> dict[str, float]:
        """On the claim's next rows, at `boost` times the rate of one process. Returns the round's metrics so far."""
        return self._trainer.steps.train(self._claims.feed, rows)

    def loss(self, batch: list[np.ndarray]) -> float | None:
        """Between rounds, a fed batch's loss in inference mode. None if the model cannot be evaluated."""
        return self._trainer.loss(batch)

    def settle(self) -> None:
        """At the end of a round, before its push."""

    def abandon(self) -> None:
        """Drop whatever is under way. The claim's rows are then fed again."""
