"""What the driver has seen of its server, kept for the next server after a restore, and for the report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparktrain.client import Client, UnreachableError
from sparktrain.errors import SparkTrainError
from sparktrain.run.progress import Progress
from sparktrain.server import page
from sparktrain.state.monitor import Background

COPY_SECONDS = 30.0  # Between copies of the dashboard's data, which are all that is left if the server is killed.
COPY_PATIENCE_SECONDS = 5.0
LINGER_SECONDS = 1.5  # Beyond a viewer's pause between two looks.


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, SparkTrainError) else f"{type(error).__name__}: {error}"


class Witness:
    def __init__(self, background: Background, progress: Progress, token: str) -> None:
        self._background, self._progress, self._token = background, progress, token
        self._failure: tuple[str, str | None] | None = None
        self._began = time.monotonic()
        self._copied = float("-inf")
        self._data: dict[str, Any] = {}
        self._events_seen = 0
        self.status: dict[str, Any] | None = None

    def background(self, restores: int) -> Background:
        """For a server that starts now."""
        seen = {name: self.status[name] for name in ("events", "checkpoints")} if self.status else {}
        seen["curve"] = self._data.get("curve", ())
        return replace(self._background, seconds=time.monotonic() - self._began, restores=restores, **seen)

    def look(self, client: Client) -> dict[str, Any]:
        """Returns the status, and shows the events that are new in it."""
        if time.monotonic() - self._copied > COPY_SECONDS:
            self._copied = time.monotonic()
            with contextlib.suppress(UnreachableError):  # The run must not depend on its dashboard.
                self._data = Client(client.address, min(client.patience, COPY_PATIENCE_SECONDS)).dashboard()
        self.status = status = client.status()
        for event in status["events"]:
            if event["number"] > self._events_seen:
                self._events_seen = event["number"]
                self._progress.event(event)
        return status

    def last_look(self, client: Client, *, linger: bool) -> None:
        """Take the final state, and let a dashboard that is open see it too before the server goes."""
        self._copied = float("-inf")
        with contextlib.suppress(UnreachableError):
            self.look(client)
            if linger and self._data.get("watched"):
                with contextlib.suppress(KeyboardInterrupt):  # The run is over, and its model has yet to be saved.
                    time.sleep(self._data["refresh_seconds"] + LINGER_SECONDS)

    def failed(self, error: BaseException) -> None:
        self._failure = "failed" if isinstance(error, Exception) else "interrupted", self.shown(error)

    def shown(self, error: BaseException | None) -> str | None:
        if not isinstance(error, Exception):
            return None
        return message_of(error).replace(self._token, "TOKEN")  # A report gets passed around.

    def page_data(self, history: Mapping[int, Mapping[str, float]], *, stopped: bool) -> dict[str, Any]:
        """The dashboard's data for a run that is over. `stopped` is by a callback."""
        outcome, error = self._failure or ("stopped" if stopped else "finished", None)
        ending = {"outcome": outcome, "error": error, "time": time.time()}
        curves = page.curves(history, history.__getitem__)
        return self._data | {"status": self.status, "history": curves, "ending": ending}
