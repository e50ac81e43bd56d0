"""A worker's part in the save election: ask for the lease, and while it holds that, save now and then."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from sparktrain.errors import SparkTrainError
from sparktrain.framework.handle import ModelHandle
from sparktrain.nodes.folder import Folder
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import LeaseRequest
from sparktrain.protocol.sliced_client import connect
from sparktrain.storage import locate

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 30.0  # Between saves while no epoch closes, and out of the election after one that failed.
REST = 4  # After a save, wait this many times as long as it took.
SAVE_SECONDS = 600.0  # A save that takes longer is taken to hang, and its lease is left to run out.
PATIENCE_SECONDS = 30.0


def copy_from_server(model: ModelHandle, client: Client) -> int:
    """Give the model all of the server's weights. Returns their version."""
    pulled = connect(client.address, model.layout(), client.patience).weights()
    model.take_published(pulled.tensors)
    return pulled.version


class Saver:
    """`model` is not the copy that trains, so a save holds up no step."""

    def __init__(
        self, model: ModelHandle, folder: Folder, client: Client, request: LeaseRequest, say: Callable[[str], None]
    ) -> None:
        self._model, self._folder, self._client, self._request, self._say = model, folder, client, request, say
        self._thread: threading.Thread | None = None
        self._version, self._epoch = 0, 0  # Of the last save. Version 0 is untrained, and not worth one.
        self._began = self._next_save = self._barred_until = -math.inf

    def tick(self) -> None:
        """Call every few seconds. It raises what the client raises."""
        now, busy = time.monotonic(), self._thread is not None and self._thread.is_alive()
        if now < self._barred_until or (busy and now - self._began > SAVE_SECONDS):
            self._release()
            return
        reply = self._client.lease(self._request)
        self._request = replace(self._request, lease=reply.lease)
        due = reply.epoch > self._epoch or now - self._began > INTERVAL_SECONDS
        if reply.lease and due and reply.version != self._version and now >= self._next_save and not busy:
            self._began, self._epoch = now, reply.epoch
            self._thread = threading.Thread(target=self._save, args=(self._request,), daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Let another worker take over at once, and leave the model alone from here on."""
        with contextlib.suppress(Refusal, UnreachableError):
            self._release()
        if self._thread:
            self._thread.join(SAVE_SECONDS)

    def _release(self) -> None:
        if self._request.lease:
            self._client.lease(replace(self._request, action="release"))
            self._request = replace(self._request, lease=None)

    def _save(self, request: LeaseRequest) -> None:
        assert request.lease
        client = Client(self._client.address, PATIENCE_SECONDS)

        def approved() -> bool:
            return client.lease(replace(request, action="publish")).status == "approved"

        try:
            version = copy_from_server(self._model, client)
            self._model.publish(locate(self._folder.draft(request.lease)))
            if self._folder.publish(request.lease, approved):
                self._version = version
                self._say(f"Saved version {version} to {self._folder.model}")
        except (Refusal, UnreachableError) as error:  # The worker meets the same, and acts on it.
            logger.info("The model was not saved: %s", error)
        except SparkTrainError as error:
            with contextlib.suppress(Refusal, UnreachableError):
                if approved():  # Otherwise a later holder, or the ps, has deleted the draft while it was written.
                    logger.warning("The model was not saved, so another worker gets the turn. %s", error)
                    self._barred_until = time.monotonic() + INTERVAL_SECONDS
        self._next_save = time.monotonic() + REST * (time.monotonic() - self._began)
