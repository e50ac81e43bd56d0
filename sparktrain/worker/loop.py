"""The worker loop of local SGD: pull the weights, train a round, push the delta."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparktrain.embeddings.worker.prefetch import strategy_for
from sparktrain.protocol.client import Client, Pulled
from sparktrain.protocol.messages import GUARD_CODES, Failure, Pull, Push, Refusal
from sparktrain.protocol.status import ResumePosition
from sparktrain.state.guards import Verifier
from sparktrain.worker.compression import Compression
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loss_checks import LossChecks
from sparktrain.worker.rounds import Rounds
from sparktrain.worker.rows import HeldRows
from sparktrain.worker.state_sender import StateSender
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        client: Client,
        trainer: Trainer,
        rows: HeldRows,
        position: ResumePosition,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._config, self._client, self._trainer, self._clock = config, client, trainer, clock
        self._caller: dict[str, Any] = {"worker": str(index), "generation": position.generation, "run": config.run}
        strategy, self.rounds = self._rounds(index, rows, position)
        self.checks = LossChecks(config, trainer, strategy, rows)
        self.compression = Compression(trainer.layout, config.training.compression)
        self._verify = Verifier(trainer.layout, gradients=config.training.gradients)
        self._sender = StateSender(client, self._caller, trainer)
        self._base: Pulled | None = None  # The server's weights that the next delta counts from.
        self._exchange_seconds = 0.0
        self._had_peers = self._has_failed = False

    def run(self) -> Iterator[int]:
        """Train to the end of the run. Raises Refusal if this attempt is superseded or the run is closed.

        It yields the steps trained, or 0 while it waits for other workers, before each time it turns to the
        server. That lets a simulated clock interleave many workers in one process.
        """
        try:
            yield from self._run()
        except Refusal as refusal:
            if refusal.code == "run_closed":
                self._sender.send(final=True)
            raise

    def _run(self) -> Iterator[int]:
        self.rounds.start((yield from self._pull()), self._client.local_state)
        while self.rounds.position.epoch < self._config.schedule.epochs:
            yield from self._round()
        yield from self._check_final_weights()
        self._sender.send(final=True)

    def _rounds(self, index: int, rows: HeldRows, position: ResumePosition) -> tuple[Strategy, Rounds]:
        config, trainer, epoch_rows = self._config, self._trainer, self._config.epoch_rows(index, rows.count)
        strategy = strategy_for(trainer, self._client, self._caller, config, position, epoch_rows)
        return strategy, Rounds(index, config, trainer, strategy, rows, position, self._clock, epoch_rows)

    def _round(self) -> Iterator[int]:
        base = yield from self._pull()
        try:
            metrics = yield from self._train(base)
            self._push(metrics)
        except RoundFailedError as failure:
            self.rounds.abandon()
            self._report(failure)
            # If it fails twice in a row, the run's state may be to blame.
            self.rounds.back_off({} if self._has_failed else self._client.local_state())
            self._has_failed, self._sender.is_sound = True, False
        except Refusal as refusal:
            if refusal.code not in ("rolled_back", "too_stale"):
                raise
            self.rounds.abandon()  # Through no fault of this worker, so it does not back off.
            self._base = None

    def _pull(self) -> Generator[int, None, Pulled]:
        """The reply to a push already holds the fresh weights, unless the worker must wait for others."""
        while self._base is None:
            pull = Pull(**self._caller, keyframe=self.compression.keyframe)
            self._base = self.compression.received(self._client.pull(pull))
            if self._base is None:
                yield 0
            else:
                self._exchange_seconds += self._base.seconds
        return self._base

    def _train(self, base: Pulled) -> Generator[int, None, dict[str, float]]:
        """One round. Returns its metrics."""
        self._had_peers |= base.guidance.running > 1
        self.rounds.begin(base)
        metrics = self.rounds.train()
        self.rounds.end()
        yield self.rounds.steps
        return metrics

    def _push(self, metrics: dict[str, float]) -> None:
        assert self._base
        started, base, rounds, trainer = self._clock(), self._base, self.rounds, self._trainer
        update = trainer.update_since(base.tensors) | trainer.read_metrics(metrics)
        improves = functools.cache(lambda: self.checks.improves_on(base.tensors))
        push = Push(
            **self._caller,
            seq=rounds.position.seq,
            base=base.version,
            rows=rounds.rows,
            epoch=rounds.position.epoch + 1,
            offset=rounds.next_offset,
            verified=self._verify(update, base.tensors, improves),
            train_seconds=rounds.seconds,
            exchange_seconds=self._exchange_seconds,
            keyframe=self.compression.keyframe,
        )
        update = self.compression.encode(update)
        while True:
            try:
                self._base = self.compression.received(self._client.push(push, update, metrics))
                self.compression.applied()
                break
            except Refusal as refusal:
                if refusal.code not in GUARD_CODES:
                    raise
                if refusal.code != "absurd" or push.verified or not improves():
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                push = replace(push, verified=True)
        self._exchange_seconds = self._clock() - started
        self.checks.reported.add(metrics.get("loss"), rounds.steps)
        rounds.advance()
        self._has_failed = False
        self._sender.pushed(rounds.steps, update)

    def _report(self, failure: RoundFailedError) -> None:
        """The server may answer by rolling back, and in the end by closing the run. So the next round pulls anew."""
        assert self._base
        base, epoch = self._base, min(self.rounds.position.epoch + 1, self._config.schedule.epochs)
        logger.info("Worker %s lost a round of epoch %d: %s", self._caller["worker"], epoch, failure.reason)
        report = Failure(**self._caller, base=base.version, epoch=epoch, reason=failure.reason, tensor=failure.tensor)
        self._client.fail(replace(report, untouched=self.checks.fails(base.tensors)))
        self._base = None

    def _check_final_weights(self, *, last: bool = True) -> Generator[int, None, bool]:
        """Nobody will train from the last weights, so nothing else would show that they are bad. False if they were."""
        own, were_good = self._trainer.read() if last and self._had_peers else None, True
        while self.checks.fails((final := (yield from self._pull())).tensors):
            self._report(RoundFailedError("the merged weights give a loss that is not finite"))
            were_good = False
        # The last to finish has the weights that are the result.
        if own and not final.guidance.running:
            self.checks.compare_with(own)
        return were_good
