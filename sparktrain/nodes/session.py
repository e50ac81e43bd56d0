"""A worker's session with one start of the ps: it holds the worker's index, and hears how the run ends."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from sparktrain.errors import ClusterError, DivergenceError, ServerError
from sparktrain.nodes.config import PROBE_SECONDS
from sparktrain.protocol.client import Client, UnreachableError, WrongServerError
from sparktrain.protocol.connections import OtherTokenError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import SessionReply, SessionRequest

RENEW_SECONDS = 1.0


class Finished(Exception):
    """The run has ended well, and its model is saved."""


class Restarted(Exception):
    """Another start of the ps answers now."""


class NodeSession:
    def __init__(self, client: Client, request: SessionRequest, patience: float, finished: Callable[[], bool]) -> None:
        """`finished` tells, of a ps that does not answer, whether it has gone for that reason."""
        self._client, self._request, self._patience, self._finished = client, request, patience, finished
        self._news: Exception | None = None
        self._has_news, self._stop = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._answered = time.monotonic()
        self.attempt = 0  # 0 until the session is open.

    def open(self) -> None:
        """The session of a process that was killed expires. One that is heard from meanwhile is alive."""
        began = time.monotonic()
        while True:
            waited, reply = time.monotonic() - began, self._renew()
            self.check()
            if self.attempt:
                return
            if reply and reply.status == "taken" and (reply.silent_seconds or 0) < waited - 2 * RENEW_SECONDS:
                raise ClusterError(
                    f"Worker {self._request.worker} is already running, on {reply.host}.\n"
                    "Give each worker an index of its own, or end that process first."
                )
            time.sleep(RENEW_SECONDS)

    def keep_alive(self, tick: Callable[[], None]) -> None:
        """From here on renew the session on a thread, and call `tick` each time."""

        def renew() -> None:
            while not self._stop.wait(RENEW_SECONDS):
                self._renew()
                with contextlib.suppress(Refusal, UnreachableError):  # The next renewal meets the same.
                    if not self._news:
                        tick()

        self._thread = threading.Thread(target=renew, daemon=True)
        self._thread.start()

    def check(self, *, ask: bool = False) -> None:
        """Raises Finished, Restarted or a SparkTrainError, if there is any reason not to go on."""
        if ask and not self._news:
            self._renew()
        if self._news:
            raise self._news

    def told(self, error: BaseException) -> bool:
        return error is self._news

    def wait_for_end(self, is_needed: Callable[[], bool]) -> None:
        """Raises as `check` does, or returns if the worker has rows to train again, after a rollback.

        The ps has deadlines for the other workers, and this has one for the ps.
        """
        self._request = replace(self._request, done=True)
        self.check(ask=True)
        while not self._has_news.wait(RENEW_SECONDS):
            self.check(ask=not (self._thread and self._thread.is_alive()))
            with contextlib.suppress(Refusal, UnreachableError):  # The next renewal meets the same.
                if is_needed():
                    break
        self._request = replace(self._request, done=False)
        self.check()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(4 * PROBE_SECONDS)

    def leave(self, trouble: str | None) -> None:
        with contextlib.suppress(Refusal, UnreachableError):
            self._client.session(replace(self._request, leaving=True, trouble=trouble))

    def _renew(self) -> SessionReply | None:
        try:
            reply = self._client.session(self._request)
        except Refusal as refusal:
            again = refusal.code in ("wrong_run", "unauthorized")
            self._tell(
                Restarted() if again else ServerError(f"The ps refused worker {self._request.worker}: {refusal}.")
            )
            return None
        except UnreachableError as error:
            if self._finished():
                self._tell(Finished())
            elif isinstance(error, WrongServerError):
                self._tell(Restarted() if isinstance(error.__cause__, OtherTokenError) else error)
            elif time.monotonic() - self._answered > self._patience:
                self._tell(gone(self._client.address.url, self._patience, error))
            return None
        self._answered = time.monotonic()
        if reply.outcome:
            self._tell(_ending(reply.outcome, reply.failure))
        elif reply.status == "seated":
            self.attempt = reply.attempt
        elif self.attempt:
            cause = f"This process fell silent, and another has taken over as worker {self._request.worker}."
            self._tell(ClusterError(f"{cause} No harm is done."))
        return reply

    def _tell(self, news: Exception) -> None:
        self._news = self._news or news
        self._has_news.set()


def gone(url: str, seconds: float, last: UnreachableError) -> ServerError:
    return ServerError(
        f"The ps at {url} gave no answer in {seconds:g} s ({last.cause}).\nUnless the run has ended, start the ps, or "
        "check its address and the firewall. To wait longer, raise SPARKTRAIN_RETRY_SECONDS."
    )


def _ending(outcome: str, failure: str | None) -> Exception:
    if outcome == "finished":
        return Finished()
    if outcome == "interrupted":
        return ServerError("The ps was interrupted. Start all nodes again, and the run goes on.")
    if outcome == "diverged":
        return DivergenceError(f"The run has diverged: {failure}\nThe ps's output says more.")
    return ServerError(f"The ps has given up: {failure}\nIts output says more.")
