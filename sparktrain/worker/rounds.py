"""The local training between two pushes: which of its claimed rows a round takes, and at what learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sparktrain.framework.training import Trainer
from sparktrain.protocol.client import Pulled
from sparktrain.protocol.messages import Guidance
from sparktrain.protocol.tensors import Tensors
from sparktrain.worker.claims import Claims, Speed
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.learning_rate import BackOff, SchedulePosition
from sparktrain.worker.overlap import FEWEST_AFTER
from sparktrain.worker.state_sender import SELDOM
from sparktrain.worker.strategy import RoundFailedError, Strategy


@dataclass
class WorkerState:
    """What a worker has learned about itself. It goes from one of its tasks to the next."""

    speed: Speed
    back_off: BackOff | None = None
    train_seconds: float = 0.0
    exchange_seconds: float = 0.0
    overlapped_seconds: float = 0.0  # Of both.


class Rounds:
    """For each round: `begin`, `train` and `end`; then `advance` if it is pushed, or else `abandon`.

    A round ends early if the epoch has no more rows for this worker. While its push is under way, `train_ahead` may
    take the first steps of the next.
    """

    def __init__(
        self,
        config: WorkerConfig,
        trainer: Trainer,
        strategy: Strategy,
        claims: Claims,
        state: WorkerState,
        back_off: float,
        clock: Callable[[], float],
    ) -> None:
        """The worker has claimed its first rows. `back_off` is the share of its learning rate to start at."""
        self._config, self._trainer, self._strategy, self._claims = config, trainer, strategy, claims
        self._state, self._clock, self._batch, grant = state, clock, config.schedule.batch_size, claims.grant
        epoch_steps = math.ceil(grant.rows / self._batch)
        self._total_steps = epoch_steps * config.schedule.epochs
        self._back_off = state.back_off = state.back_off or BackOff(epoch_steps, config.schedule.epochs, back_off)
        self._rate_factor = 1.0  # The server's, for the number of workers.
        self._schedule = SchedulePosition()
        # As of the last push. This worker may have joined late, so its steps start from how far the run has come.
        within = max(0, grant.offset - claims.rows) // self._batch
        self._step, self._rows_pushed = (
            (grant.epoch - 1) * epoch_steps + min(within, epoch_steps - 1),
            grant.rows_trained,
        )
        self._steps_before: int | None = None  # During a round: the trainer's count at its start.
        self._planned = 0  # The rows that this round is to have.
        self.rows, self.seconds = 0, 0.0  # That it has trained, and how long that took.
        self.metrics: dict[str, float] = {}  # Of those rows.
        self._own_rows, self._is_loaded = 0, False  # The rows at its end; and that no step has followed `begin`.

    @property
    def steps(self) -> int:
        return math.ceil(self.rows / self._batch)

    @property
    def epochs_done(self) -> float:
        grant, untrained = self._claims.grant, self._claims.rows - self._under_way
        return grant.epoch - 1 + min(1.0, max(0, grant.offset - untrained) / grant.rows)

    @property
    def rows_trained(self) -> int:
        return self._rows_pushed + self._under_way

    @property
    def next_offset(self) -> int:
        """Where in the worker's share of the epoch this round ends. 0 is the end of that share."""
        untrained = self._claims.rows - self.rows
        return max(1, self._claims.grant.offset - untrained) if untrained else 0

    def start(self, first: Pulled, state: Callable[[], Tensors]) -> None:
        """`state` gives that of the run's optimizers.

        A model that has lately trained in this process goes on as it is, and is not traced again. Whichever worker's
        it was, its optimizer is then as fresh as the server's copy.
        """
        trainer, guidance = self._trainer, first.guidance
        if trainer.started and first.version - trainer.version <= (1 if guidance.schedule_step is None else SELDOM):
            return
        trainer.load(first.tensors)  # An optimizer may keep a copy of the weights that it is built on.
        trainer.share_with(guidance.running)
        steered = guidance.schedule_step is not None or guidance.running > 1
        trainer.start(self._step, self._total_steps, state(), steered=steered)

    def begin(self, base: Pulled) -> None:
        """Load the weights, with any steps trained ahead on top, and settle the rows and the learning rate."""
        trainer, guidance = self._trainer, base.guidance
        if not 1 / 2 < max(guidance.running, 1) / trainer.sharing_with < 2:
            trainer.share_with(guidance.running)
        self._take_rate(guidance)
        rows = self._claims.rows + self._claims.grant.queued
        if batches := self._config.training.push_batches:
            rows = min(rows, batches * self._batch)
        elif most := guidance.round_steps:
            left = math.ceil(rows / self._batch)  # Cut into equal rounds, so that the epoch does not end with a scrap.
            rows = min(rows, math.ceil(left / math.ceil(left / most)) * self._batch)
        if self.rows:
            trainer.blend(base.tensors)
        else:
            trainer.load(base.tensors)
            self._reset_metrics()
        trainer.version, self._is_loaded = base.version, True
        self._planned = max(self._strategy.begin_round(rows), self.rows and self.rows + FEWEST_AFTER * self._batch)
        self._steps_before = trainer.steps.done - self.steps

    def train(self) -> None:
        """Claim and train until the round is full."""
        claims = self._claims
        # With frequency="epoch", rows that it takes over belong to the same round.
        end = math.inf if self._config.training.frequency == "epoch" else self._planned
        while left := end - self.rows:
            ready = claims.secure(self.rows + int(min(left, self._batch))) - self.rows
            rows = int(min(left, ready if claims.exhausted or ready >= left else ready - ready % self._batch))
            if not rows:
                break
            self._train_rows(rows)

    def end(self, ahead: int) -> int:
        """Claims rows for steps `ahead`, and for some after them. Returns how many the epoch's rows allow."""
        self._own_rows = self.rows
        # At least one row, so that the push can say whether it is this worker's last of the epoch.
        spare = self._claims.secure(self.rows + ((ahead + FEWEST_AFTER) * self._batch if ahead else 1)) - self.rows
        self._strategy.settle()
        self._steps_before = None
        return max(0, min(ahead, spare // self._batch - FEWEST_AFTER))

    def train_ahead(self, steps: int) -> None:
        if self.rows == self._own_rows:
            self._trainer.mark()
            self._reset_metrics()
        self._train_rows(steps * self._batch)

    def advance(self) -> None:
        rows, steps = self._own_rows, math.ceil(self._own_rows / self._batch)
        self._back_off.pushed(steps)
        self._claims.pushed(rows)
        self._step, self._rows_pushed, self.rows = self._step + steps, self._rows_pushed + rows, self.rows - rows

    def abandon(self) -> None:
        self._strategy.abandon()
        self._claims.rewind()
        self._steps_before, self.rows = None, 0

    def back_off(self, state: Tensors) -> None:
        """After a failed round: a lower rate, and a new optimizer with this `state`."""
        self._back_off.failed()
        self._trainer.start(self._step, self._total_steps, state, steered=True)

    @property
    def _under_way(self) -> int:
        """The rows trained in this round. Safe to read from another thread."""
        if (before := self._steps_before) is None:
            return self.rows
        return min(self._claims.rows, (self._trainer.steps.done - before) * self._batch)

    def _reset_metrics(self) -> None:
        self._trainer.reset_metrics()
        self.metrics, self.seconds = {}, 0.0

    def _train_rows(self, rows: int) -> None:
        end, started = self.rows + rows, self._clock()
        while left := end - self.rows:
            position = self._schedule.at(self._step + self.rows // self._batch)
            factor = self._rate_factor * self._back_off.factor
            steps = self._trainer.set_rate(position, factor, math.ceil(left / self._batch), self._schedule.stride)
            if self._is_loaded:
                self._trainer.follow_weights()
            count, self._is_loaded = min(left, steps * self._batch), False
            self.metrics = self._strategy.train(count, self._rate_factor)
            self.rows += count
            if not math.isfinite(loss := self.metrics.get("loss", 0.0)):
                weight = self._trainer.layout.first_non_finite(self._trainer.read())
                where = f", and so did {weight}" if weight else ", though every tensor is finite"
                raise RoundFailedError(f"the loss turned {loss}{where}", str(weight) if weight else None)
        self._claims.timed(rows, seconds := self._clock() - started)
        self.seconds += seconds
        self._state.train_seconds += seconds

    def _take_rate(self, guidance: Guidance) -> None:
        self._schedule.align(guidance, self._step)
        if guidance.learning_rate is not None:
            self._trainer.replace_own_rate(guidance.learning_rate)
        scales = self._trainer.scales_rate(set_by_callback=guidance.learning_rate is not None)
        self._rate_factor = (guidance.rate_factor or 1.0) if scales else 1.0
