"""Follows a run's epochs as they close: each is reviewed, shown and recorded once, also across a restore."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparktrain.client import Client
from sparktrain.run import keeper
from sparktrain.run.progress import Progress
from sparktrain.state.history import MAX_EPOCHS
from sparktrain.state.reviews import Reviewing
from sparktrain.state.snapshot import Snapshot
from sparktrain.wire.messages import Verdict

if TYPE_CHECKING:
    from sparktrain.run.review import Review


class Epochs:
    def __init__(self, start: Snapshot, total: int | None, progress: Progress, review: Review | None) -> None:
        self._total, self._progress, self._review = total, progress, review
        self._unsent: tuple[int, Verdict, dict[str, float]] | None = None
        self._done, self._has_tables = start.epoch, bool(start.tables)
        self.history = history_of(start)
        if review:  # Its state and the server's were not saved at the same moment.
            self._done = review.done
            self.history |= {epoch: dict(logs) for epoch, logs in review.history.items()}
        self.stopped = False  # By a callback.

    @property
    def reviewed(self) -> bool:
        return self._review is not None

    def has_review_due(self, closed: int) -> bool:
        return self.reviewed and closed > self._done

    def reviewing(self) -> Reviewing | None:
        """What a server that starts now must be told."""
        return Reviewing(self._review.lockstep, self._done, self._review.learning_rate) if self._review else None

    def rewind(self, start: Snapshot) -> None:
        """After a restore. What callbacks have seen stands: epochs that are trained again are not reviewed again."""
        self._unsent = None
        if not self._review:
            self._done, self.history = start.epoch, history_of(start)

    def catch_up(self, client: Client, closed: int) -> bool:
        """Returns whether there was anything new. It can be called again after the client has failed."""
        self._send(client)
        if closed <= self._done or self.stopped:
            return False
        found = {entry["epoch"]: entry["metrics"] for entry in client.history(after=self._done)}
        # The history has no entry for an epoch without metrics, but workers wait for its review all the same.
        for epoch in range(self._done + 1, closed + 1) if self._review else found:
            logs = metrics = found.get(epoch, {})
            if self._review:
                # The server keeps no earlier rows. Unless the workers wait for this review, they have moved on.
                tables = keeper.fetch(client, slots=False).tables if self._has_tables else {}
                logs = self._review.epoch(epoch, metrics, client.epoch_weights(epoch).tensors, tables)
                self.stopped = self._review.stopped
                verdict = Verdict(learning_rate=self._review.learning_rate, stop=self.stopped)
                self._unsent = epoch, verdict, {name: value for name, value in logs.items() if name not in metrics}
            self._done, self.history[epoch] = epoch, logs
            if self._total is None and len(self.history) > MAX_EPOCHS:  # A server that runs alone may do so for good.
                del self.history[next(iter(self.history))]
            self._progress.epoch(epoch, self._total, logs)
            self._send(client)
            if self.stopped:
                break
        self._done = self._done if self.stopped else max(self._done, closed)
        return self.reviewed or bool(found)

    def _send(self, client: Client) -> None:
        if self._unsent:
            client.review(*self._unsent)
            self._unsent = None


def history_of(start: Snapshot) -> dict[int, dict[str, float]]:
    return {entry["epoch"]: entry["metrics"] for entry in start.history.between(0, start.epoch)}
