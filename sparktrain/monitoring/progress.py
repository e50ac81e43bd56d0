"""What the user reads while a run goes on."""

import contextlib
import importlib
import logging
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from html import escape

from tqdm import tqdm

from sparktrain.monitoring import summary
from sparktrain.protocol.status import Event, Phase, Status

logger = logging.getLogger(__name__)

REDRAW_SECONDS = 0.5
SLOW_SECONDS = 2.0
# With no bar, a line of progress follows a silence of this share of the run so far, within these bounds.
QUIET_SHARE = 0.1
FEWEST_QUIET_SECONDS, MOST_QUIET_SECONDS = 30.0, 300.0


class Progress:
    """A line per epoch on standard output, and under it a live bar where somebody is watching.

    Without the bar, each phase before training gets a line, and a long epoch one now and then.

    `verbose` is as in Keras: 0, 1 for the bar, 2 for lines alone, or "auto". Trouble goes to the log in any case.
    """

    def __init__(self, *, verbose: int | str) -> None:
        self._verbose = bool(verbose)
        self._live = verbose == 1 or (verbose == "auto" and (_is_terminal() or _is_notebook()))
        self._bar: tqdm | None = None
        self._began = self._since = self._said = time.monotonic()
        self._drawn = float("-inf")
        self._phase: Phase | None = None
        self.initial_epoch = 0  # Epochs are numbered from there.

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        logger.info(line)
        if self._verbose:
            self._clear()
            with _unless_stdout_fails():
                print(line, flush=True)

    @contextlib.contextmanager
    def during(self, step: str) -> Iterator[None]:
        """Name a `step` that the driver takes before there is a server to ask, if it is slow."""
        timer = threading.Timer(SLOW_SECONDS, self.say, [step])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def link(self, label: str, url: str) -> None:
        line = f"{label}: {url}"
        if not (self._verbose and _is_notebook()):
            return self.say(line)
        logger.info(line)
        link = f'{escape(label)}: <a href="{escape(url)}" target="_blank" rel="noreferrer">{escape(url)}</a>'
        with _unless_stdout_fails():
            importlib.import_module("IPython.display").display({"text/html": link, "text/plain": line}, raw=True)

    def epoch(self, epoch: int, epochs: int | None, metrics: Mapping[str, float]) -> None:
        now, epoch = time.monotonic(), self.initial_epoch + epoch
        last = f"/{self.initial_epoch + epochs}" if epochs else ""
        self._say_metrics(f"Epoch {epoch}{last} - {now - self._since:.0f}s", metrics)
        self._since = now

    def finished(self, what: str, metrics: Mapping[str, float]) -> None:
        """Print the one line of `evaluate` or `predict`."""
        self._say_metrics(f"{what} in {time.monotonic() - self._began:.0f}s", metrics)

    def _say_metrics(self, start: str, metrics: Mapping[str, float]) -> None:
        self.say(" - ".join([start, *(_metric(name, value) for name, value in metrics.items())]))

    def event(self, event: Event) -> None:
        if event.kind != "run_closed":
            self._clear()
            logger.warning("%s: %s.", f"Worker {event.worker}" if event.worker else "Server", event.message)

    def update(self, status: Status) -> None:
        if not status.epochs:
            return
        now, preparing = time.monotonic(), summary.PREPARING.get(status.phase)
        is_new, self._phase = status.phase != self._phase, status.phase
        quiet = min(max(QUIET_SHARE * (now - self._began), FEWEST_QUIET_SECONDS), MOST_QUIET_SECONDS)
        epoch, elapsed = "{}/{}".format(*summary.epoch_under_way(status)), tqdm.format_interval(status.seconds)
        if self._live:
            if is_new or now - self._drawn >= REDRAW_SECONDS:
                self._drawn = now
                with _unless_stdout_fails():
                    self._draw(preparing or f"Epoch {epoch}", summary.percent(status), elapsed, _notes(status))
        elif (is_new and preparing) or now - self._said >= quiet:
            # It does not begin with "Epoch", which is how people find the epochs' results in a log.
            where = preparing or f"Trained {status.completion:.1%}, in epoch {epoch}"
            self.say(" - ".join([where, f"{elapsed} so far", *_notes(status)]))

    def hold(self, cause: str) -> None:
        """No status will come for a while, so the bar shows the `cause` in place of its time left."""
        if self._bar is not None:
            with _unless_stdout_fails():
                self._bar.set_postfix_str(cause)

    def _draw(self, title: str, percent: int, elapsed: str, notes: list[str]) -> None:
        line = f"{title} {percent:3d}%|{{bar}}| {elapsed}{{postfix}}"
        if self._bar is None:
            self._bar = tqdm(total=100, file=sys.stdout, bar_format=line, leave=False, dynamic_ncols=_is_terminal())
        self._bar.n, self._bar.bar_format = percent, line
        self._bar.set_postfix_str(", ".join(notes))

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


def _notes(status: Status) -> list[str]:
    notes = []
    if status.seconds_left is not None:
        notes.append(f"{tqdm.format_interval(status.seconds_left)} left")
    if status.loss is not None:
        notes.append(_metric("loss", status.loss))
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


def _is_notebook() -> bool:
    return "ipykernel" in sys.modules and type(sys.stdout).__module__.startswith("ipykernel")
