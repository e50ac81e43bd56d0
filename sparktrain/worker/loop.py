"""The worker loop of local SGD: claim rows, pull the weights, train a round, push the delta."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparktrain.embeddings.worker.prefetch import Prefetching
from sparktrain.protocol.claims import Grant
from sparktrain.protocol.client import Client, Pulled
from sparktrain.protocol.messages import GUARD_CODES, Failure, Pull, Push, Refusal
from sparktrain.protocol.status import ResumePosition
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.guards import Verifier
from sparktrain.worker import overlap
from sparktrain.worker.claims import Claims, Speed
from sparktrain.worker.compression import Compression
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loss_checks import LossChecks
from sparktrain.worker.rounds import Rounds, WorkerState
from sparktrain.worker.rows import Rows
from sparktrain.worker.state_sender import StateSender
from sparktrain.worker.strategy import RoundFailedError, Strategy

if TYPE_CHECKING:
    from sparktrain.framework.training import Trainer

logger = logging.getLogger(__name__)


class Loop:
    rounds: Rounds  # These two exist once it has `begun`.
    checks: LossChecks
    exchange = overlap.Exchange  # A simulation has its own, with no thread.

    def __init__(
        self,
        index: int,
        config: WorkerConfig,
        client: Client,
        trainer: Trainer,
        rows: Rows,
        position: ResumePosition,
        clock: Callable[[], float] = time.perf_counter,
        *,
        state: WorkerState | None = None,
        fetch_seconds: float = 0.0,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`fetch_seconds` is how long it would take to get other shards. `check` may raise, to end the loop."""
        self._config, self._client, self._trainer, self._clock = config, client, trainer, clock
        self._caller: dict[str, Any] = {"worker": str(index), "generation": position.generation, "run": config.run}
        self._rows, self._position, self._seq = rows, position, position.seq
        self._state = state or WorkerState(Speed(config.schedule.batch_size))
        self._claims = Claims(client, self._caller, rows, config, self._state.speed, fetch_seconds, check)
        self.begun, self.ending = False, Grant(state="wait")
        self.compression = Compression(trainer.layout, config.training.compression, config.training.num_servers)
        self._verify = Verifier(trainer.layout, gradients=config.training.gradients)
        self._sender = StateSender(client, self._caller, trainer, config.training.num_servers)
        self._base: Pulled | None = None  # The server's weights that the next delta counts from.
        self._overlaps, self._last_failed = overlap.overlaps(trainer.layout, config.training), False
        self._exchange_seconds = 0.0
        self._had_peers = self._has_failed = False

    def run(self) -> Iterator[int]:
        """Train to the end of the run, or until the worker needs other shards. `ending` then says which.

        It raises Refusal if this attempt is superseded or the run is closed.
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
        if not (yield from self._claim()):
            return
        self._begin()
        self.rounds.start((yield from self._pull()), self._client.local_state)
        while True:  # Final weights that are rolled back leave rows to train again.
            while (yield from self._claim()):
                yield from self._round()
            if self.ending.state != "finished" or (yield from self._check_final_weights()):
                break
        self._sender.send(final=self.ending.state == "finished")

    def _begin(self) -> None:
        config, trainer, claims, position = self._config, self._trainer, self._claims, self._position
        strategy = Strategy(trainer, claims)
        if trainer.caches:
            strategy = Prefetching(trainer, claims, trainer.caches, self._client, self._caller, config, position)
        self.rounds = Rounds(config, trainer, strategy, claims, self._state, position.back_off, self._clock)
        self.checks = LossChecks(config, trainer, strategy, self._rows)
        self.begun = True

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

    def _round(self) -> Iterator[int]:
        base, rounds = (yield from self._pull()), self.rounds
        self._had_peers |= base.guidance.running > 1
        try:
            before = rounds.steps
            rounds.begin(base)
            rounds.train()
            ahead = rounds.end(overlap.steps_ahead(rounds.steps) if self._overlaps and not self._last_failed else 0)
            if steps := rounds.steps - before:
                yield steps
            yield from self._push(base, ahead)
        except RoundFailedError as failure:
            rounds.abandon()
            self._report(failure)
            # If it fails twice in a row, the run's state may be to blame.
            rounds.back_off({} if self._has_failed else self._client.local_state())
            self._has_failed, self._last_failed, self._sender.is_sound = True, True, False
        except Refusal as refusal:
            if refusal.code not in ("rolled_back", "too_stale", "absurd"):
                raise
            rounds.abandon()  # Through no fault of this worker, so it does not back off.
            self._base, self._last_failed = None, True

    def _pull(self) -> Generator[int, None, Pulled]:
        """The reply to a push already holds the fresh weights, unless the worker must wait for others."""
        while self._base is None:
            self._base = self.compression.received(self._client.pull(Pull(**self._caller, **self.compression.fields)))
            if self._base is None:
                yield 0
            else:
                self._exchange_seconds += self._base.seconds
        return self._base

    def _push(self, base: Pulled, ahead: int) -> Iterator[int]:
        """Push the round, and meanwhile train up to `ahead` steps of the next."""
        rounds, trainer = self.rounds, self._trainer
        metrics, steps = rounds.metrics, rounds.steps
        update = trainer.update_since(base.tensors) | trainer.read_metrics(metrics)
        improves = functools.cache(lambda: self.checks.improves_on(base.tensors))
        push = Push(
            **self._caller,
            **self.compression.fields,
            seq=self._seq,
            base=base.version,
            rows=rounds.rows,
            epoch=self._claims.grant.epoch,
            offset=rounds.next_offset,
            verified=self._verify(update, base.tensors, improves),
            train_seconds=rounds.seconds,
            exchange_seconds=self._exchange_seconds,
        )
        failure = None
        if ahead and not improves.cache_info().currsize:  # That check leaves other weights in the model.
            failure = yield from self._train_during(self._exchange(push, update, metrics), ahead)
        else:
            self._send(push, update, metrics, improves)
        self.checks.reported.add(metrics.get("loss"), steps)
        self._seq, self._has_failed, self._last_failed = self._seq + 1, False, False
        rounds.advance()
        if failure:
            raise failure
        self._sender.pushed(steps, self._sent_bytes)

    def _exchange(self, push: Push, update: Tensors, metrics: dict[str, float]) -> Iterator[int]:
        self._send(push, update, metrics, None)
        yield from self._pull()

    def _train_during(self, requests: Iterator[int], steps: int) -> Generator[int, None, RoundFailedError | None]:
        """Returns once the push is applied: with the failure of the steps that were trained ahead, if they failed."""
        failure, piece = None, math.ceil(steps / overlap.LOOKS)
        started, exchange = self._clock(), self.exchange(requests)
        try:
            while steps and not exchange.is_over():
                self.rounds.train_ahead(piece := min(piece, steps))
                steps -= piece
                yield piece
        except RoundFailedError as error:
            failure = error
        self._state.overlapped_seconds += self._clock() - started
        yield from exchange.wait()
        return failure

    def _send(
        self, push: Push, update: Tensors, metrics: dict[str, float], improves: Callable[[], bool] | None
    ) -> None:
        """With no `improves`, a move that the server finds absurd is trained again, and can be checked then."""
        started, update = self._clock(), self.compression.encode(update)
        while True:
            try:
                self._base = self.compression.received(self._client.push(push, update, metrics))
                break
            except Refusal as refusal:
                if refusal.code not in GUARD_CODES or (refusal.code == "absurd" and not improves):
                    raise
                if refusal.code != "absurd" or push.verified or not (improves and improves()):
                    raise RoundFailedError(str(refusal), refusal.tensor) from None
                push = replace(push, verified=True)
        self.compression.applied()
        self._exchange_seconds, self._sent_bytes = self._clock() - started, sum(one.nbytes for one in update.values())

    def _report(self, failure: RoundFailedError) -> None:
        """The server may answer by rolling back, and in the end by closing the run. So the next round pulls anew."""
        assert self._base
        base, epoch = self._base, self._claims.grant.epoch
        logger.info("Worker %s lost a round of epoch %d: %s", self._caller["worker"], epoch, failure.reason)
        report = Failure(**self._caller, base=base.version, epoch=epoch, reason=failure.reason, tensor=failure.tensor)
        self._client.fail(replace(report, untouched=self.checks.fails(base.tensors)))
        self._base = None

    def _check_final_weights(self) -> Generator[int, None, bool]:
        """Nobody will train from the last weights, so nothing else would show that they are bad. False if they were."""
        own, were_good = self._trainer.read() if self.ending.last and self._had_peers else None, True
        while self.checks.fails((final := (yield from self._pull())).tensors):
            self._report(RoundFailedError("the merged weights give a loss that is not finite"))
            were_good = False
        # The last to finish has the weights that are the result.
        if own and not final.guidance.running:
            self.checks.compare_with(own)
        return were_good
