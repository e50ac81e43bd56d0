"""Checks of weights by their loss on the worker's own rows: after a huge move, a failed round and the last round."""

import math
import statistics
from collections.abc import Iterable, Iterator

import numpy as np

from sparktrain.framework.training import Trainer
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.guards import clearly_above
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import Rows
from sparktrain.worker.strategy import Strategy

RECENT_STEPS = 64
CHECKED_BATCHES = 16
STANDARD_ERRORS = 3.0  # By which the merged model's loss must be above the reported one.


class LossChecks:
    def __init__(self, config: WorkerConfig, trainer: Trainer, strategy: Strategy, rows: Rows) -> None:
        self._config, self._trainer, self._strategy, self._rows = config, trainer, strategy, rows
        self._sample = rows.sample(None)(min(config.schedule.batch_size, rows.count))
        self.reported = ReportedLoss()
        self.shortfall: tuple[float, float] | None = None  # The worker's own loss, and the merged model's worse one.

    def improves_on(self, base: Tensors) -> bool:
        """A huge move can be right, as towards labels in the millions. The loss tells that from divergence."""
        after = self._loss(self._sample)
        self._trainer.load(base)
        before = self._loss(self._sample)
        return after is not None and before is not None and after < before

    def fails(self, weights: Tensors) -> bool:
        """Load the weights, and say whether their loss is NaN or infinite."""
        self._trainer.load(weights)
        return not math.isfinite(self._loss(self._sample) or 0.0)

    def compare_with(self, own: Tensors) -> None:
        """Set `shortfall` if the loaded weights do clearly worse than the worker reported, and than its `own` do.

        Some models have a higher loss in inference than in training, which is no fault of the merge.
        """
        reported = self.reported
        if (merged := reported.shortfall(self._losses())) is None:
            return
        self._trainer.load(own)
        own_loss = statistics.fmean(math.nan if loss is None else loss for loss in self._losses())
        if merged > reported.bound(own_loss):
            self.shortfall = own_loss, merged

    def _losses(self) -> Iterator[float | None]:
        """Of batches that are drawn at random, the same each time."""
        batch, count = self._config.schedule.batch_size, self._rows.count
        feed = self._rows.sample(np.random.default_rng(self._config.seed))
        starts = range(0, min(count, CHECKED_BATCHES * batch), batch)
        return (self._loss(feed(min(batch, count - start))) for start in starts)

    def _loss(self, batch: list[np.ndarray]) -> float | None:
        return self._strategy.loss(self._trainer.feeder(batch, training=False))


class ReportedLoss:
    """The training loss that the worker has pushed, as a mean over its last steps."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._steps = 0
        self.recent = math.nan

    def add(self, loss: float | None, steps: int) -> None:
        if loss is None:
            return
        self._steps += steps
        if self._first is None:
            self._first = self.recent = loss
        self.recent += (loss - self.recent) * min(1.0, steps / min(self._steps, RECENT_STEPS))

    def bound(self, loss: float) -> float:
        """Above this, a loss is clearly worse than `loss`."""
        return clearly_above(loss, self._first or 0.0)

    def shortfall(self, batch_losses: Iterable[float | None]) -> float | None:
        """The merged model's loss, if that is clearly worse. For a healthy model it takes a batch or two to tell."""
        if self._first is None:
            return None
        losses: list[float] = []
        for loss in batch_losses:
            if loss is None or not math.isfinite(loss):
                return None
            losses.append(loss)
            if statistics.fmean(losses) <= self.recent:
                return None
        mean = statistics.fmean(losses)
        error = statistics.stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else 0.0
        return mean if mean > max(self.bound(self.recent), self.recent + STANDARD_ERRORS * error) else None
