"""What the user reads while a run goes on."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from sparktrain.monitoring import notebook
from sparktrain.protocol.status import Event, Status

logger = logging.getLogger(__name__)

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
REDRAW_SECONDS = 0.5
# With no bar, a line of progress follows a silence of this share of the run so far, within these bounds.
QUIET_SHARE = 0.1
FEWEST_QUIET_SECONDS, MOST_QUIET_SECONDS = 30.0, 300.0


class Progress:
    """A line per epoch on standard output, and under it a live bar where somebody is watching.

    Without the bar, a long epoch gets a line now and then.

    `verbose` is as in Keras: 0, 1 for the bar, 2 for lines alone, or "auto". Trouble goes to the log in any case.
    """

    def __init__(self, *, verbose: int | str) -> None:
        self._verbose = bool(verbose)
        self._live = verbose == 1 or (verbose == "auto" and _is_watched())
        self._bar: tqdm | None = None
        self._began = self._since = self._said = time.monotonic()
        self._drawn = float("-inf")
        self.initial_epoch = 0  # Epochs are numbered from there.

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        logger.info(line)
        if self._verbose:
            self._clear()
            with _unless_stdout_fails():
                print(line, flush=True)

    def link(self, label: str, url: str) -> None:
        if self._verbose and notebook.is_active():
            logger.info("%s: %s", label, url)
            with _unless_stdout_fails():
                notebook.show_link(label, url)
        else:
            self.say(f"{label}: {url}")

    def epoch(self, epoch: int, epochs: int | None, metrics: Mapping[str, float]) -> None:
        now, epoch = time.monotonic(), self.initial_epoch + epoch
        parts = [
            f"Epoch {epoch}/{self.initial_epoch + epochs}" if epochs else f"Epoch {epoch}",
            f"{now - self._since:.0f}s",
        ]
        self.say(" - ".join([*parts, *(_metric(name, value) for name, value in metrics.items())]))
        self._since = now

    def finished(self, what: str, metrics: Mapping[str, float]) -> None:
        """Print the one line of `evaluate` or `predict`."""
        took = f"{what} in {time.monotonic() - self._began:.0f}s"
        self.say(" - ".join([took, *(_metric(name, value) for name, value in metrics.items())]))

    def event(self, event: Event) -> None:
        if event.kind != "run_closed":
            self._clear()
            logger.warning("%s: %s.", f"Worker {event.worker}" if event.worker else "Server", event.message)

    def update(self, status: Status) -> None:
        if not status.epochs:
            return
        now = time.monotonic()
        if self._live:
            if now - self._drawn >= REDRAW_SECONDS:
                self._drawn = now
                with _unless_stdout_fails():
                    self._draw(status)
        elif now - self._said >= min(max(QUIET_SHARE * (now - self._began), FEWEST_QUIET_SECONDS), MOST_QUIET_SECONDS):
            # It does not begin with "Epoch", which is how people find the epochs' results in a log.
            where = f"Trained {100 * status.completion:.1f}%, in epoch {self._epoch(status)}"
            elapsed = f"{tqdm.format_interval(status.seconds)} so far"
            self.say(" - ".join([where if _has_joined(status) else "Reading rows", elapsed, *_notes(status)]))

    def _draw(self, status: Status) -> None:
        title = f"Epoch {self._epoch(status)}" if _has_joined(status) else "Reading rows"
        if self._bar is None:
            self._bar = tqdm(
                desc=title, total=1.0, file=sys.stdout, bar_format=_BAR, leave=False, dynamic_ncols=_is_terminal()
            )
        self._bar.n, self._bar.desc = status.completion, title
        self._bar.set_postfix_str(", ".join(_notes(status)))

    def close(self) -> None:
        if self._bar is not None:
            with _unless_stdout_fails():
                self._bar.close()
            self._bar = None

    def _clear(self) -> None:
        if self._bar is not None:
            with _unless_stdout_fails():
                self._bar.clear()
            self._drawn = float("-inf")

    def _epoch(self, status: Status) -> str:
        last = self.initial_epoch + (status.epochs or 0)
        return f"{min(self.initial_epoch + status.epoch + 1, last)}/{last}"


def _has_joined(status: Status) -> bool:
    return any(one.generation for one in status.workers)


def _notes(status: Status) -> list[str]:
    notes = []
    if status.seconds_left is not None:
        notes.append(f"{tqdm.format_interval(status.seconds_left)} left")
    loss = status.metrics.get("loss") if status.loss is None else status.loss
    if loss is not None:
        notes.append(_metric("loss", loss))
    return notes


def _metric(name: str, value: float) -> str:
    return f"{name}: {value:.4f}" if abs(value) > 1e-3 else f"{name}: {value:.4g}"


def _unless_stdout_fails() -> contextlib.suppress:
    """Ignore a closed pipe, a full disk or a lost terminal, which must not end training. Each line is also logged."""
    return contextlib.suppress(OSError, ValueError)


def _is_terminal() -> bool:
    with _unless_stdout_fails():
        return getattr(sys.stdout, "isatty", bool)()
    return False


def _is_watched() -> bool:
    return _is_terminal() or notebook.is_active()
