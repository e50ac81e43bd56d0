"""The worker loop: train a round, push it, go on from the fresh weights."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.client import Client, Pulled
from sparktrain.wire.messages import GUARD_CODES, Caller, Failure, Pull, Push, Refusal
from sparktrain.worker.course import Course, RoundFailedError
from sparktrain.worker.orders import Orders, Place
from sparktrain.worker.prefetch import Prefetching
from sparktrain.worker.rate import PROBE_STEPS, Rate
from sparktrain.worker.rows import Rows

if TYPE_CHECKING:
    from sparktrain.worker.trainer import Trainer

logger = logging.getLogger(__name__)

# This far into a round, the worker adds what the others have pushed meanwhile to its own weights. In the rest
# of the round it undoes whatever it and they both corrected, so its delta does not correct that twice.
REFRESH_AT = 0.7
REFRESH_MIN_STEPS = 8


class Loop:
    def __init__(self, index: int, orders: Orders, client: Client, trainer: Trainer, rows: Rows, place: Place) -> None:
        self._index, self._orders, self._client, self._trainer, self._rows = (
            index,
            orders,
            client,
            trainer,
            rows,
        )
        self._caller: dict[str, Any] = vars(Caller(worker=str(index), generation=place.generation, run=orders.run))
        self._place = place if place.offset < rows.count else replace(place, offset=0)
        self._batch = orders.schedule.batch_size
        self._epoch_steps = math.ceil(rows.count / self._batch)
        self._total_steps = self._epoch_steps * orders.schedule.epochs
        self._rate = Rate(self._total_steps, scale=trainer.scales, back_off=place.back_off)
        self._sample = rows.epoch(None).take(min(self._batch, rows.count))
        self._course = Course(trainer)
        if trainer.windows:
            self._course = Prefetching(trainer, client, self._caller, orders, place, rows.count)
        self._feeding = False  # Whether the course has the rest of this epoch's rows.
        self._base: Pulled | None = None
        self._loss_sum = 0.0
        self._first_step: int | None = None  # During a round: with the trainer's count, it gives the run's step.
        self.train_seconds = 0.0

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
        self._trainer.share_with((yield from self._weights()).running)
        self._trainer.start(self._step(self._place.offset), self._total_steps)
        while self._place.epoch < self._orders.schedule.epochs:
            start = yield from self._weights()
            try:
                yield from self._round(start)
            except RoundFailedError as failure:
                self._first_step = None
                self._course.abandon()
                self._report(failure, self._base or start)
                self._rate.failed()
                self._trainer.start(self._step(self._place.offset), self._total_steps, after_failure=True)
                self._base, self._feeding = None, False
            except Refusal as refusal:
                if refusal.code not in ("rolled_back", "too_stale"):
                    raise
                self._course.abandon()
                self._base, self._feeding = None, False  # Through no fault of this worker, so it does not back off.

        # Nobody will train from the last weights, so nothing else would show that they give NaN. The server
        # answers a report by rolling back, and in the end by closing the run.
        while self._fails_untouched(final := (yield from self._weights())):
            self._report(RoundFailedError("the merged weights give a loss that is not finite"), final)
            self._base = None

    def _weights(self) -> Generator[int, None, Pulled]:
        while self._base is None:
            self._base = self._client.pull(Pull(**self._caller))
            if self._base is None:
                yield 0
        return self._base

    def _round(self, base: Pulled) -> Iterator[int]:
        place, training = self._place, self._orders.training
        rows = self._rows.count - place.offset
        if training.push_batches:
            rows = min(rows, training.push_batches * self._batch)
        steps = math.ceil(rows / self._batch)
        refresh = steps >= REFRESH_MIN_STEPS and base.running > 1 and not training.synchronous
        early = int(steps * REFRESH_AT) * self._batch if refresh else 0

        if base.learning_rate is not None:
            self._trainer.replace_own_rate(base.learning_rate)
            if training.scale_learning_rate == "auto":
                self._rate.stop_scaling()
        before = self._trainer.steps.done
        self._rate.probe(base.running, functools.partial(self._trial_loss, base))
        if probed := self._trainer.steps.done - before:
            yield probed

        self._trainer.load(base.tensors)
        self._trainer.steps.begin_round()
        self._first_step = self._step(place.offset) - self._trainer.steps.done
        if early:
            self._train(place.offset, early, base.running)
            yield early // self._batch
            fresh = self._client.pull(Pull(**self._caller, base=base.version))
            if fresh and fresh.tensors:
                self._trainer.move_with(base.tensors, fresh.tensors)
                self._base = base = fresh
        metrics = self._train(place.offset + early, rows - early, base.running)
        self._course.settle()
        yield steps - early // self._batch

        self._first_step = None
        offset = (place.offset + rows) % self._rows.count
        push = Push(**self._caller, seq=place.seq, base=base.version, rows=rows, epoch=place.epoch + 1, offset=offset)
        self._base = self._push(push, base, metrics)
        self._place = replace(place, seq=place.seq + 1, epoch=place.epoch + (not offset), offset=offset)
        self._loss_sum += metrics.get("loss", 0.0) * rows
        if not offset:
            self._rate.epoch_done(self._loss_sum / self._rows.count)
            self._feeding, self._loss_sum = False, 0.0

    def _train(self, offset: int, rows: int, running: int) -> dict[str, float]:
        started, end, metrics = time.perf_counter(), offset + rows, {}
        if not self._feeding:
            seed = (self._orders.seed, self._index, self._place.epoch)
            rng = np.random.default_rng(seed) if self._orders.schedule.shuffle else None
            self._course.begin(self._rows.epoch(rng, offset), self._place.epoch, offset)
            self._feeding = True
        while offset < end:
            step = self._step(offset)
            factor, steps = self._rate.at(step, running)
            count = min(end - offset, self._trainer.set_rate(step, factor, steps) * self._batch)
            metrics = self._course.train(count, self._rate.boost_in(factor))
            offset += count
            if not math.isfinite(metrics.get("loss", 0.0)):
                weight = self._trainer.layout.first_non_finite(self._trainer.read())
                where = f", and so did {weight}" if weight else ", though every tensor is finite"
                raise RoundFailedError(f"the loss turned {metrics['loss']}{where}", str(weight) if weight else None)
        self.train_seconds += time.perf_counter() - started
        return metrics

    def _trial_loss(self, base: Pulled, factor: float) -> float:
        """The mean loss in the second half of a few steps at `factor` times the rate. It leaves no trace."""
        trainer, rng = self._trainer, np.random.default_rng((self._orders.seed, self._index))
        self._feeding = False  # Rows serve one feed at a time. The next finds its place again by the offset.
        feed, left = self._rows.epoch(rng), self._rows.count
        trainer.load(base.tensors)
        with trainer.optimizer_restored():
            trainer.set_rate(self._step(self._place.offset), factor, PROBE_STEPS)
            for _ in range(2):
                trainer.steps.begin_round()
                steps = PROBE_STEPS // 2
                while steps:
                    if not left:
                        feed, left = self._rows.epoch(rng), self._rows.count
                    rows = min(left, steps * self._batch)
                    loss = self._course.rehearse(feed, rows).get("loss", math.nan)
                    if not math.isfinite(loss):
                        return math.inf
                    steps, left = steps - math.ceil(rows / self._batch), left - rows
        return loss

    def _push(self, push: Push, base: Pulled, metrics: dict[str, float]) -> Pulled | None:
        update = self._trainer.update_since(base.tensors)
        while True:
            try:
                return self._client.push(push, update, metrics)
            except Refusal as refusal:
                if refusal.code not in GUARD_CODES:
                    raise
                if refusal.code != "absurd" or push.verified or not self._improves_on(base):
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                push = replace(push, verified=True)

    def _improves_on(self, base: Pulled) -> bool:
        """A huge move can be right, as towards labels in the millions. The loss tells that from divergence."""
        after = self._course.loss(self._sample)
        self._trainer.load(base.tensors)
        before = self._course.loss(self._sample)
        return after is not None and before is not None and after < before

    def _fails_untouched(self, pulled: Pulled) -> bool:
        self._trainer.load(pulled.tensors)
        return not math.isfinite(self._course.loss(self._sample) or 0.0)

    def _report(self, failure: RoundFailedError, base: Pulled) -> None:
        epoch = min(self._place.epoch + 1, self._orders.schedule.epochs)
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
