"""A worker's recent loss. That of one round would be mostly noise, where rounds are a few steps long."""

from __future__ import annotations

from sparktrain.state.ledger import Record

# The mean reaches back over a hundredth of the worker's epoch, within these bounds, and never over more than an epoch.
EPOCH_SHARE = 0.01
FEWEST_ROWS, MOST_ROWS = 2_000, 50_000


class LiveLoss:
    """A moving mean of the loss, by rows. A round that is longer than its reach replaces it."""

    def __init__(self) -> None:
        self.value = 0.0  # With the round under way.
        self._mean = 0.0  # Of pushed rounds.
        self._rows = 0.0

    def pushed(self, record: Record, loss: float, rows: int) -> None:
        self.value = self._mean = self._blend(record, loss, rows)
        self._rows += rows

    def beat(self, record: Record, loss: float) -> None:
        """Show the loss of the round so far. The push will bring those rows again, so the mean does not keep them."""
        self.value = self._blend(record, loss, record.unpushed_rows) if record.beat.epochs_done else loss

    def _blend(self, record: Record, loss: float, rows: float) -> float:
        if not (self._rows and (epoch := record.progress.rows)):
            return loss
        reach = min(epoch, MOST_ROWS, max(FEWEST_ROWS, EPOCH_SHARE * epoch))
        share = min(1.0, rows / min(self._rows + rows, reach))
        return self._mean * (1 - share) + loss * share
