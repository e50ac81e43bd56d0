"""Follows a run's epochs as they close. Each is given to the hooks, shown and recorded once, even after a restore."""

from collections.abc import Callable

from sparktrain.driver import resuming
from sparktrain.driver.checkpointing import snapshots
from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.driver.following.tracking import Tracker
from sparktrain.framework.callbacks import CallbackState
from sparktrain.monitoring.progress import Progress
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import EpochDecision
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.history import MAX_EPOCHS, Logs, scalars
from sparktrain.state.plan import BarrierPlan
from sparktrain.state.snapshot import Snapshot


class Epochs:
    def __init__(
        self,
        start: Snapshot,
        total: int | None,
        progress: Progress,
        hooks: EpochHooks | None,
        results: Callable[[Tensors], Tensors] | None = None,
        tracker: Tracker | None = None,
        before_hooks: Callable[[Client, int], None] = lambda _client, _epoch: None,
    ) -> None:
        """`results` gives an epoch's metrics from the sums of their variables."""
        self._before_hooks = before_hooks
        self._results, self._tracker, self.initial_epoch = results, tracker or Tracker(), start.initial_epoch
        self._exact: dict[int, Logs] = {}  # What it gave, for epochs that are yet to be recorded.
        self._total, self._progress, self.hooks = total, progress, hooks
        self._unsent: tuple[int, EpochDecision, dict[str, float], Tensors] | None = None
        self._done, self._layout = start.epoch, start.layout
        self._prepare(start)
        self.history = history_of(start)
        if hooks:  # Their state and the server's were not saved at the same moment.
            start.weights.update(hooks.just_assigned)
            self._done = hooks.done
            self.history |= {epoch: dict(logs) for epoch, logs in hooks.history.items()}
        elif start.callbacks:  # It has what validation and callbacks added in earlier fits.
            known = CallbackState.from_tensors(start.callbacks).history
            self.history |= {epoch: dict(logs) for epoch, logs in known.items() if epoch <= start.epoch}
        self.stopped = False  # By a callback.

    def has_hooks_due(self, closed: int) -> bool:
        return self.hooks is not None and closed > self._done

    def barrier_plan(self) -> BarrierPlan | None:
        """What a server that starts now must be told."""
        if not (hooks := self.hooks):
            return None
        return BarrierPlan(
            hooks.lockstep,
            self._done,
            hooks.learning_rate,
            sorted(hooks.ever_assigned),
            hooks.callbacks.keeps_best,
            hooks.needs_slots,
        )

    def rewind(self, start: Snapshot) -> None:
        """After a restore. What callbacks have seen stands: they do not see an epoch again that is trained again."""
        self._unsent = None
        self._prepare(start)
        if not self.hooks:
            self._done, self.history = start.epoch, history_of(start)
        elif start.epoch == self._done and resuming.epochs_done(start) <= self._done:
            start.weights.update(self.hooks.just_assigned)  # It may have been taken just before those hooks ran.

    def catch_up(self, client: Client, closed: int) -> bool:
        """Returns whether there was anything new. It can be called again after the client has failed."""
        self._send(client)
        self._settle(client, closed)
        if closed <= self._done or self.stopped:
            return False
        found = {entry.epoch: entry.metrics for entry in client.history(after=self._done) if entry.epoch <= closed}
        # The history has no entry for an epoch without metrics, but workers wait for its hooks all the same.
        for epoch in range(self._done + 1, closed + 1) if self.hooks else found:
            logs = metrics = found.get(epoch, {}) | self._exact.get(epoch, {})
            if self.hooks:
                self._progress.hold("validation and callbacks")
                merged = snapshots.fetch_epoch(client, self._layout, epoch)
                self._before_hooks(client, epoch)
                try:
                    logs = self.hooks.epoch(epoch, metrics, merged)
                finally:
                    self.stopped = self.hooks.stopped and self.hooks.done == epoch
                decision = EpochDecision(learning_rate=self.hooks.learning_rate, stop=self.stopped)
                added = scalars({name: value for name, value in logs.items() if name not in metrics})
                self._unsent = epoch, decision, added, self.hooks.just_assigned
            self._done, self.history[epoch] = epoch, logs
            if self._total is None and len(self.history) > MAX_EPOCHS:  # The standalone server may do so for good.
                del self.history[next(iter(self.history))]
            self._exact.pop(epoch, None)
            self._progress.epoch(epoch, self._total, scalars(logs))
            self._tracker.epoch(self.initial_epoch + epoch, scalars(logs))
            self._send(client)
            if self.stopped:
                break
        self._done = self._done if self.stopped else max(self._done, closed)
        return bool(self.hooks or found)

    def _prepare(self, start: Snapshot) -> None:
        """Bring `start` up to date in place, before a server starts from it."""
        self._settled = start.epoch
        for epoch, state in list(start.history.states.items()):
            if self._results and epoch <= start.epoch:
                start.history.set_results(epoch, self._results(state.tensors))
        self._exact = {epoch: dict(vectors) for epoch, vectors in start.history.vectors.items()}
        if self.hooks:
            start.weights.update(self.hooks.ever_assigned)

    def _settle(self, client: Client, closed: int) -> None:
        """Work out the results of the closed epochs, and give them to the server for its history."""
        while self._results and self._settled < closed and not self.stopped:
            epoch = self._settled + 1
            if state := client.metric_state(epoch):
                results = self._results(state)
                self._exact[epoch] = {name: value if value.ndim else float(value) for name, value in results.items()}
                client.set_metrics(epoch, results)
            self._settled = epoch

    def _send(self, client: Client) -> None:
        if self._unsent:
            client.release_epoch(*self._unsent)
            self._unsent = None


def history_of(start: Snapshot) -> dict[int, Logs]:
    return start.history.logs(start.epoch)
