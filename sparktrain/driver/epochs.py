"""Follows a run's epochs as they close: each is reviewed, shown and recorded once, also across a restore."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sparktrain.driver import checkpointer
from sparktrain.monitoring.progress import Progress
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import EpochDecision
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.epoch_barrier import BarrierPlan
from sparktrain.state.history import MAX_EPOCHS, Logs, scalars
from sparktrain.state.snapshot import Snapshot

if TYPE_CHECKING:
    from sparktrain.driver.epoch_hooks import EpochHooks


class Epochs:
    def __init__(
        self,
        start: Snapshot,
        total: int | None,
        progress: Progress,
        review: EpochHooks | None,
        results: Callable[[Tensors], Tensors] | None = None,
    ) -> None:
        """`results` gives an epoch's metrics from the sums of their variables."""
        self._results = results
        self._exact: dict[int, Logs] = {}  # What it gave, for epochs that are yet to be recorded.
        self._total, self._progress, self._review = total, progress, review
        self._unsent: tuple[int, EpochDecision, dict[str, float], Tensors] | None = None
        self._done, self._has_tables = start.epoch, bool(start.tables)
        self._prepare(start)
        self.history = history_of(start)
        if review:  # Its state and the server's were not saved at the same moment.
            start.weights.update(review.just_assigned)
            self._done = review.done
            self.history |= {epoch: dict(logs) for epoch, logs in review.history.items()}
        self.stopped = False  # By a callback.

    @property
    def reviewed(self) -> bool:
        return self._review is not None

    def has_review_due(self, closed: int) -> bool:
        return self.reviewed and closed > self._done

    def barrier_plan(self) -> BarrierPlan | None:
        """What a server that starts now must be told."""
        if not (review := self._review):
            return None
        return BarrierPlan(review.lockstep, self._done, review.learning_rate, sorted(review.ever_assigned))

    def rewind(self, start: Snapshot) -> None:
        """After a restore. What callbacks have seen stands: epochs that are trained again are not reviewed again."""
        self._unsent = None
        self._prepare(start)
        if not self._review:
            self._done, self.history = start.epoch, history_of(start)
        elif start.epoch == self._done and all(one.epochs_done <= self._done for one in start.progress.values()):
            start.weights.update(self._review.just_assigned)  # It may have been taken just before that review.

    def catch_up(self, client: Client, closed: int) -> bool:
        """Returns whether there was anything new. It can be called again after the client has failed."""
        self._send(client)
        self._settle(client, closed)
        if closed <= self._done or self.stopped:
            return False
        found = {
            entry["epoch"]: entry["metrics"] for entry in client.history(after=self._done) if entry["epoch"] <= closed
        }
        # The history has no entry for an epoch without metrics, but workers wait for its review all the same.
        for epoch in range(self._done + 1, closed + 1) if self._review else found:
            logs = metrics = found.get(epoch, {}) | self._exact.get(epoch, {})
            if self._review:
                # The server keeps no earlier rows. Unless the workers wait for this review, they have moved on.
                tables = checkpointer.fetch(client, slots=False).tables if self._has_tables else {}
                waited_for = self._review.lockstep and not self._has_gone_on(client, epoch)
                merged = client.epoch_weights(epoch).tensors
                try:
                    logs = self._review.epoch(epoch, metrics, merged, tables, waited_for=waited_for)
                finally:
                    self.stopped = self._review.stopped and self._review.done == epoch
                decision = EpochDecision(learning_rate=self._review.learning_rate, stop=self.stopped)
                added = scalars({name: value for name, value in logs.items() if name not in metrics})
                self._unsent = epoch, decision, added, self._review.just_assigned
            self._done, self.history[epoch] = epoch, logs
            if self._total is None and len(self.history) > MAX_EPOCHS:  # A server that runs alone may do so for good.
                del self.history[next(iter(self.history))]
            self._exact.pop(epoch, None)
            self._progress.epoch(epoch, self._total, scalars(logs))
            self._send(client)
            if self.stopped:
                break
        self._done = self._done if self.stopped else max(self._done, closed)
        return self.reviewed or bool(found)

    def _prepare(self, start: Snapshot) -> None:
        """Bring `start` up to date in place, before a server starts from it."""
        self._settled = start.epoch
        self._furthest = max((one.epochs_done for one in start.progress.values() if one.rows), default=0)
        for epoch, state in list(start.history.states.items()):
            if self._results and epoch <= start.epoch:
                start.history.set_results(epoch, self._results(state.tensors))
        self._exact = {epoch: dict(vectors) for epoch, vectors in start.history.vectors.items()}
        if self._review:
            start.weights.update(self._review.ever_assigned)

    def _settle(self, client: Client, closed: int) -> None:
        """Work out the results of the closed epochs, and give them to the server for its history."""
        while self._results and self._settled < closed and not self.stopped:
            epoch = self._settled + 1
            if state := client.metric_state(epoch):
                results = self._results(state)
                self._exact[epoch] = {name: value if value.ndim else float(value) for name, value in results.items()}
                client.set_metrics(epoch, results)
            self._settled = epoch

    def _has_gone_on(self, client: Client, epoch: int) -> bool:
        """Whether a worker has begun the next epoch. Lockstep is lifted while Spark has too few task slots."""
        if self._furthest > epoch:  # It had before this fit, in one that had no callback to wait for.
            return False
        workers = client.status().workers
        return any(one.state == "running" or (one.epoch, one.offset) > (epoch, 0) for one in workers)

    def _send(self, client: Client) -> None:
        if self._unsent:
            client.review(*self._unsent)
            self._unsent = None


def history_of(start: Snapshot) -> dict[int, Logs]:
    return start.history.logs(start.epoch)
