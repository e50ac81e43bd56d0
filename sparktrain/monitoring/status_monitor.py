"""What the driver has seen of its server, kept for the next server after a restore, and for the report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from sparktrain.certificates import view_token
from sparktrain.errors import ServerError, SparkTrainError
from sparktrain.monitoring import dashboard, summary
from sparktrain.monitoring.progress import Progress
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.protocol.endings import Ending, bounded
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.status import EndingStatus, Status
from sparktrain.state.history import scalars
from sparktrain.state.plan import Background

COPY_SECONDS = 30.0  # Between copies of the dashboard's data, which are all that is left if the server is killed.
COPY_PATIENCE_SECONDS = 5.0


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, SparkTrainError) else f"{type(error).__name__}: {error}"


class StatusMonitor:
    def __init__(self, background: Background, progress: Progress, token: str) -> None:
        self._background, self._progress, self._token = background, progress, token
        self._ending, self._ended = Ending("finished"), time.time()  # Until `end` says otherwise.
        self._began = time.monotonic()
        self._copied = float("-inf")
        self._data: dict[str, Any] = {}
        self._events_seen = 0
        self.status: Status | None = None

    def background(self, restores: int) -> Background:
        """What a server that starts now must know of the run so far."""
        seconds, initial = time.monotonic() - self._began, self._progress.initial_epoch
        known = replace(self._background, initial_epoch=initial, seconds=seconds, restores=restores)
        if not (status := self.status):
            return known
        counters = vars(status.pushes) | {"rollbacks": status.rollbacks}
        del counters["applied"]  # It counts the pushes that the weights hold, and so goes back with them.
        return replace(
            known,
            events=[vars(one) for one in status.events],
            counters=counters,
            row_pushes=vars(status.row_pushes),
            checkpoints=[vars(one) for one in status.checkpoints],
            curve=self._data.get("curve", ()),
        )

    def look(self, client: Client) -> Status:
        """Returns the status, and shows the events that are new in it."""
        if time.monotonic() - self._copied > COPY_SECONDS:
            self._copied = time.monotonic()
            hasty = Client(client.address, min(client.patience, COPY_PATIENCE_SECONDS), client.alive)
            with contextlib.suppress(UnreachableError):  # The run must not depend on its dashboard.
                self._data = hasty.dashboard()
        try:
            self.status = status = client.status()
        except UnreachableError:
            self._progress.hold("no contact with the server")
            raise
        for event in status.events:
            if event.number > self._events_seen:
                self._events_seen = event.number
                self._progress.event(event)
        return status

    def end(self, ending: Ending, address: Address | None) -> None:
        """Keep the ending for the report. If the server at `address` is alive, let those who watch it hear too."""
        self._ending = replace(ending, reason=bounded(self._redacted(ending.reason)) if ending.reason else None)
        self._ended = time.time()
        if address is None:
            return
        with contextlib.suppress(ServerError, Refusal):
            client = Client(address, COPY_PATIENCE_SECONDS)
            client.outcome(self._ending)
            self._copied = float("-inf")
            self.look(client)
            if self._data.get("watched"):
                patient = Client(address, self._data["refresh_seconds"] + COPY_PATIENCE_SECONDS)
                with contextlib.suppress(KeyboardInterrupt):  # The run is over, so there is only this wait to end.
                    patient.outcome(self._ending, wait=True)

    def shown(self, error: BaseException | None) -> str | None:
        return self._redacted(message_of(error)) if isinstance(error, Exception) else None

    def page_data(self, history: Mapping[int, Mapping[str, float]]) -> dict[str, Any]:
        """The dashboard's data for a run that is over: the server's last, completed by the driver's `history`."""
        assert self.status
        # The server's has the time that an open page shows. It has none if it was dead by then.
        ending = self.status.ending or EndingStatus(**vars(self._ending), time=self._ended)
        status = replace(self.status, ending=ending, phase=ending.outcome)
        epochs = {epoch: scalars(logs) for epoch, logs in history.items()}
        # The server also has the epochs that no callback came to see, as when one of them failed.
        for epoch, metrics in self._server_history().items():
            epochs.setdefault(epoch, {}).update(metrics)
        return self._data | {
            "status": asdict(status),
            "summary": summary.for_page(status),
            "history": dashboard.curves(epochs, epochs.__getitem__),
            "ending": vars(ending),
        }

    def _server_history(self) -> dict[int, dict[str, float]]:
        if not (self._data and self.status and self._data["status"]["run"] == self.status.run):
            return {}  # The copy is of a server that has since died and been restored.
        epochs, columns = self._data["history"]["epoch"], self._data["history"]["metrics"]
        return {
            epoch: {name: values[index] for name, values in columns.items() if values[index] is not None}
            for index, epoch in enumerate(epochs)
        }

    def _redacted(self, text: str) -> str:
        """Text without the tokens, since a report gets passed around."""
        return text.replace(self._token, "TOKEN").replace(view_token(self._token), "TOKEN")
