"""The worker loop: train a round, push it, go on from the fresh weights."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.embeddings.worker.prefetch import Prefetching
from sparktrain.protocol.client import Client, Pulled
from sparktrain.protocol.messages import GUARD_CODES, Caller, Failure, Pull, Push, Refusal
from sparktrain.protocol.status import ResumePosition
from sparktrain.state.guards import square, verify
from sparktrain.state.rounds import drift_of
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.losses import CHECKED_BATCHES, ReportedLoss
from sparktrain.worker.rate import Rate, Trial
from sparktrain.worker.rows import Rows
from sparktrain.worker.schedule import SchedulePosition
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.worker.trainer import Trainer

logger = logging.getLogger(__name__)

# This far into a round, the worker adds what the others have pushed meanwhile to its own weights. In the rest
# of the round it undoes whatever it and they both corrected, so its delta does not correct that twice.
REFRESH_AT = 0.6
REFRESH_MIN_STEPS = 8


class Loop:
    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        client: Client,
        trainer: Trainer,
        rows: Rows,
        place: ResumePosition,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._index, self._config, self._client, self._trainer, self._rows = (
            index,
            config,
            client,
            trainer,
            rows,
        )
        self._caller: dict[str, Any] = vars(Caller(worker=str(index), generation=place.generation, run=config.run))
        self._place = place if place.offset < rows.count else replace(place, offset=0)
        self._batch = config.schedule.batch_size
        self._epoch_steps = math.ceil(rows.count / self._batch)
        self._total_steps = self._epoch_steps * config.schedule.epochs
        self._rate = Rate(self._epoch_steps, config.schedule.epochs, scale=trainer.scales, back_off=place.back_off)
        self._position, self._reported = SchedulePosition(), ReportedLoss()
        self._clock, self._exchange_seconds = clock, 0.0
        self._sample = rows.epoch(None).take(min(self._batch, rows.count))
        self._strategy = Strategy(trainer)
        if trainer.windows:
            self._strategy = Prefetching(trainer, client, self._caller, config, place, rows.count)
        self._had_peers = False
        self._feeding = False  # Whether the course has the rest of this epoch's rows.
        self._base: Pulled | None = None
        self._first_step: int | None = None  # During a round: with the trainer's count, it gives the run's step.
        self.train_seconds = 0.0
        self.shortfall: tuple[float, float] | None = None  # Its own loss, and the merged model's clearly worse one.

    @property
    def epochs_done(self) -> float:
        """Safe to read from another thread."""
        first = self._first_step
        return (
            self._step(self._place.offset) if first is None else first + self._trainer.steps.done
        ) / self._epoch_steps

    def run(self) -> Iterator[int]:
        """Train to the end of the run. Raises Refusal if this attempt is superseded or the run is closed.

        It yields the steps trained, or 0 while it waits for other workers, before each time it turns to the
        server. That lets a simulated clock interleave many workers in one process.
        """
        guidance = (first := (yield from self._weights())).guidance
        self._trainer.load(first.tensors)  # An optimizer may keep a copy of the weights that it is built on.
        self._trainer.share_with(guidance.running)
        steered = guidance.schedule_step is not None or guidance.running > 1
        self._trainer.start(self._step(self._place.offset), self._total_steps, steered=steered)
        while self._place.epoch < self._config.schedule.epochs:
            start = yield from self._weights()
            try:
                yield from self._round(start)
            except RoundFailedError as failure:
                self._strategy.abandon()
                self._report(failure, self._base or start)
                self._rate.failed()
                self._trainer.start(self._step(self._place.offset), self._total_steps, steered=True)
                self._start_over()
            except Refusal as refusal:
                if refusal.code not in ("rolled_back", "too_stale"):
                    raise
                self._strategy.abandon()
                self._start_over()  # Through no fault of this worker, so it does not back off.

        # Nobody will train from the last weights, so nothing else would show that they give NaN. The server
        # answers a report by rolling back, and in the end by closing the run.
        while self._fails_untouched(final := (yield from self._weights())):
            self._report(RoundFailedError("the merged weights give a loss that is not finite"), final)
            self._base = None
        if not final.guidance.running and self._had_peers:  # It is the last to finish, so these weights are the result.
            merged = self._reported.shortfall(self._batch_losses())
            self.shortfall = None if merged is None else (self._reported.recent, merged)

    def _start_over(self) -> None:
        self._base, self._first_step, self._feeding = None, None, False

    def _weights(self) -> Generator[int, None, Pulled]:
        while self._base is None:
            self._base = self._client.pull(Pull(**self._caller))
            if self._base is None:
                yield 0
        return self._base

    def _round(self, base: Pulled) -> Iterator[int]:
        place, guidance = self._place, base.guidance
        self._had_peers |= guidance.running > 1
        self._position.align(guidance, self._step(place.offset))
        if probed := self._choose_rate(base):
            yield probed

        rows = self._begin_round(base)
        steps, trained_before = math.ceil(rows / self._batch), self.train_seconds
        refresh = steps >= REFRESH_MIN_STEPS and guidance.running > 1 and not self._config.training.synchronous
        early = int(steps * REFRESH_AT) * self._batch if refresh else 0
        if early:
            self._train(place.offset, early, guidance.running)
            yield early // self._batch
            self._base = base = self._refresh(base)
        metrics = self._train(place.offset + early, rows - early, base.guidance.running)
        self._strategy.settle()
        yield steps - early // self._batch

        self._first_step = None
        offset = (place.offset + rows) % self._rows.count
        push = Push(
            **self._caller,
            seq=place.seq,
            base=base.version,
            rows=rows,
            epoch=place.epoch + 1,
            offset=offset,
            train_seconds=self.train_seconds - trained_before,
            exchange_seconds=self._exchange_seconds,
        )
        started = self._clock()
        self._base = self._push(push, base, metrics)
        self._exchange_seconds = self._clock() - started
        self._place = replace(place, seq=place.seq + 1, epoch=place.epoch + (not offset), offset=offset)
        self._rate.round_done(metrics.get("loss", 0.0), steps)
        self._reported.add(metrics.get("loss"), steps)
        if not offset:
            self._feeding = False

    def _choose_rate(self, base: Pulled) -> int:
        """Returns the steps that it spent on trials."""
        if base.guidance.learning_rate is not None:
            self._trainer.replace_own_rate(base.guidance.learning_rate)
            if self._config.training.scale_learning_rate == "auto":
                self._rate.stop_scaling()
        before = self._trainer.steps.done
        # A schedule is tried at its peak. In a warm-up, any factor would look safe.
        span = self._position.at(self._step(self._place.offset)), self._position.at(self._total_steps - 1)
        peak = functools.cache(lambda: self._trainer.peak_between(*span))
        self._rate.probe(base.guidance.running, lambda factor: self._trial(base, peak(), factor))
        return self._trainer.steps.done - before

    def _begin_round(self, base: Pulled) -> int:
        """Returns the round's rows."""
        place, rows = self._place, self._rows.count - self._place.offset
        if batches := self._config.training.push_batches:
            rows = min(rows, batches * self._batch)
        elif most := base.guidance.round_steps:
            left = math.ceil(rows / self._batch)  # Cut into equal rounds, so that the epoch does not end with a scrap.
            rows = min(rows, math.ceil(left / math.ceil(left / most)) * self._batch)
        if not self._feeding:
            seed = (self._config.seed, self._index, place.epoch)
            rng = np.random.default_rng(seed) if self._config.schedule.shuffle else None
            self._strategy.begin(self._rows.epoch(rng, place.offset), place.epoch, place.offset)
            self._feeding = True
        self._trainer.load(base.tensors)
        self._trainer.steps.begin_round()
        self._first_step = self._step(place.offset) - self._trainer.steps.done
        return self._strategy.begin_round(place.offset, rows)

    def _refresh(self, base: Pulled) -> Pulled:
        started = self._clock()
        fresh = self._client.pull(Pull(**self._caller, base=base.version))
        if fresh and fresh.tensors:
            self._trainer.move_with(base.tensors, fresh.tensors)
            base = fresh
        self._exchange_seconds += self._clock() - started
        return base

    def _train(self, offset: int, rows: int, running: int) -> dict[str, float]:
        started, end, metrics = self._clock(), offset + rows, {}
        while offset < end:
            step = self._step(offset)
            factor, steps = self._rate.at(step, running)
            steps = min(steps, math.ceil((end - offset) / self._batch))
            steps = self._trainer.set_rate(self._position.at(step), factor, steps, self._position.pace)
            count = min(end - offset, steps * self._batch)
            metrics = self._strategy.train(count, self._rate.boost_in(factor))
            offset += count
            if not math.isfinite(metrics.get("loss", 0.0)):
                weight = self._trainer.layout.first_non_finite(self._trainer.read())
                where = f", and so did {weight}" if weight else ", though every tensor is finite"
                raise RoundFailedError(f"the loss turned {metrics['loss']}{where}", str(weight) if weight else None)
        self.train_seconds += self._clock() - started
        return metrics

    def _trial(self, base: Pulled, position: float, factor: float) -> Trial:
        """A few steps at `factor` times the rate that a schedule has at `position`. They leave no trace."""
        trainer, rng = self._trainer, np.random.default_rng((self._config.seed, self._index))
        self._feeding = False  # Rows serve one feed at a time. The next finds its place again by the offset.
        feed, left = self._rows.epoch(rng), self._rows.count
        trainer.load(base.tensors)
        with trainer.optimizer_restored():
            trainer.set_rate(position, factor, 1)
            for _ in range(2):
                trainer.steps.begin_round()
                steps = self._rate.trial_steps // 2
                while steps:
                    if not left:
                        feed, left = self._rows.epoch(rng), self._rows.count
                    rows = min(left, steps * self._batch)
                    loss = self._strategy.rehearse(feed, rows).get("loss", math.nan)
                    if not math.isfinite(loss):
                        return Trial(math.inf, math.inf)
                    steps, left = steps - math.ceil(rows / self._batch), left - rows
        delta, keys = trainer.update_since(base.tensors), [weight.key for weight in trainer.layout.trainable]
        norm = math.sqrt(sum(square(delta[key]) for key in keys))
        return Trial(loss, drift_of(norm, sum(square(base.tensors[key]) for key in keys)))

    def _push(self, push: Push, base: Pulled, metrics: dict[str, float]) -> Pulled | None:
        update = self._trainer.update_since(base.tensors) | self._trainer.metric_state.read(metrics)
        improves = functools.cache(lambda: self._improves_on(base))
        layout, gradients = self._trainer.layout, self._config.training.gradients
        push = replace(push, verified=verify(layout, update, base.tensors, improves, gradients=gradients))
        while True:
            try:
                return self._client.push(push, update, metrics)
            except Refusal as refusal:
                if refusal.code not in GUARD_CODES:
                    raise
                if refusal.code != "absurd" or push.verified or not improves():
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                push = replace(push, verified=True)

    def _improves_on(self, base: Pulled) -> bool:
        """A huge move can be right, as towards labels in the millions. The loss tells that from divergence."""
        after = self._strategy.loss(self._sample)
        self._trainer.load(base.tensors)
        before = self._strategy.loss(self._sample)
        return after is not None and before is not None and after < before

    def _fails_untouched(self, pulled: Pulled) -> bool:
        self._trainer.load(pulled.tensors)
        return not math.isfinite(self._strategy.loss(self._sample) or 0.0)

    def _batch_losses(self) -> Iterator[float | None]:
        """Of the weights that are loaded, on rows drawn at random."""
        feed = self._rows.epoch(np.random.default_rng(self._config.seed))
        for start in range(0, min(self._rows.count, CHECKED_BATCHES * self._batch), self._batch):
            yield self._strategy.loss(feed.take(min(self._batch, self._rows.count - start)))

    def _report(self, failure: RoundFailedError, base: Pulled) -> None:
        epoch = min(self._place.epoch + 1, self._config.schedule.epochs)
        logger.info("Worker %d lost a round of epoch %d: %s", self._index, epoch, failure.reason)
        self._client.fail(
            Failure(
                **self._caller,
                base=base.version,
                epoch=epoch,
                reason=failure.reason,
                tensor=failure.tensor,
                untouched=self._fails_untouched(base),
            )
        )

    def _step(self, offset: int) -> int:
        return self._place.epoch * self._epoch_steps + offset // self._batch
