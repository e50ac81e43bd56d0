"""`sparktrain status`: a running server, as a table."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import math
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from sparktrain import tokens
from sparktrain.cli.parser import Commands
from sparktrain.errors import ServerError, SettingError
from sparktrain.protocol.messages import WATCHING_HEADER

ANSWER_SECONDS = 10.0
WATCH_SECONDS = 1.0
OUTAGE_SECONDS = 30.0  # A watch outlasts a restore from a checkpoint.
MAX_EVENTS = 5


class _SilentError(ServerError):
    pass


def add_to(commands: Commands) -> None:
    status = commands.add_parser(
        "status",
        help="show a running server",
        description="Show a running weight server. URL may be the dashboard's link, which holds a view-only token. "
        "Otherwise the token is SPARKTRAIN_TOKEN, or --token-file.",
    )
    status.set_defaults(command=run)
    status.add_argument("url", metavar="URL", help="such as http://driver:8000")
    status.add_argument("--watch", action="store_true", help="refresh every second, until the run ends")
    status.add_argument("--json", action="store_true", help="print /v1/status; with --watch, one line each time")
    status.add_argument("--token-file", type=Path, metavar="PATH", help="read the token here")


def run(options: argparse.Namespace) -> None:
    source = _Source(options.url, options.token_file, watching=options.watch)
    redraw = options.watch and not options.json and sys.stdout.isatty()
    status = source.read()
    with contextlib.suppress(BrokenPipeError):  # As with `| head`.
        while True:
            if options.json:
                text = json.dumps(status, indent=None if options.watch else 2)
            else:
                text = "\n".join(_fitted(describe(status)) if redraw else describe(status) + [""] * options.watch)
            sys.stdout.write("\x1b[H\x1b[J" * redraw + text + "\n")
            sys.stdout.flush()
            if not options.watch or (status["closed"] and not _awaits_ending(status)):
                return
            status = source.read_next()


class _Source:
    """It follows no redirect and no HTTP_PROXY, so the token goes nowhere but to the address given."""

    def __init__(self, url: str, token_file: Path | None, *, watching: bool) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._place = parts.hostname or "", parts.port
            self._kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            self._kind(*self._place)
            if not (parts.hostname and parts.path.isascii() and " " not in parts.path):
                raise ValueError
        except (ValueError, KeyError, http.client.InvalidURL):
            raise SettingError("URL must be the server's address, such as http://driver:8000.") from None
        self._path = f"{parts.path.rstrip('/')}/v1/status"
        self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        token = _token(token_file, parse_qs(parts.query).get("token", [""])[0])
        self._headers = {"Authorization": f"Bearer {token}"}
        if watching:  # Under a name of its own, so that the driver can tell when it has heard the ending.
            self._headers[WATCHING_HEADER] = secrets.token_hex(8)

    def read(self) -> dict[str, Any]:
        try:
            with contextlib.closing(self._kind(*self._place, timeout=ANSWER_SECONDS)) as connection:
                connection.request("GET", self._path, headers=self._headers)
                reply = connection.getresponse()
                body = reply.read()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = _plain(getattr(error, "strerror", None) or str(error))
            raise _SilentError(f"{self._name} does not answer ({cause}). A fit's server ends with the fit.") from None
        if reply.status == 401:
            raise ServerError(f"{self._name} refused the token. Each fit makes a new one, unless it is given one.")
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if reply.status == 200 and "applied" in (status := json.loads(body))["pushes"]:
                return status
        kind = _SilentError if reply.status >= 500 else ServerError  # A proxy speaks for a server that is away.
        raise kind(f"{self._name} gave no status of a sparktrain server (HTTP {reply.status}).")

    def read_next(self) -> dict[str, Any]:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            time.sleep(WATCH_SECONDS)
            try:
                return self.read()
            except _SilentError:
                if time.monotonic() > deadline:
                    raise


def _token(file: Path | None, in_link: str) -> str:
    token = (tokens.read(file) if file else in_link) or tokens.from_environment()
    if not (token and token.isascii() and token.isprintable()):
        raise SettingError("Give the dashboard's whole link, set SPARKTRAIN_TOKEN, or pass --token-file PATH.")
    return token


def describe(status: dict[str, Any]) -> list[str]:
    epochs, workers, left = status["epochs"], status["workers"], status["seconds_left"]
    percent = int(100 * status.get("completion", status["progress"]))
    reason = (status.get("ending") or {}).get("reason") or status["failure"] or ""
    course = [f"{status['model']}: {_phase(status)}", f"{_clock(status['seconds'])} in"]
    course += [f"{status['epoch']} of {epochs} epochs done ({percent}%)"] if epochs else []
    course += [f"{_clock(left)} left"] if left is not None and not status["closed"] else []
    metrics = status["metrics"] or ({} if status["loss"] is None else {"loss": status["loss"]})
    counts = status["pushes"] | {"rollbacks": status["rollbacks"]}
    lines = [
        ", ".join(course),
        *reason.splitlines(),
        f"Metrics  {', '.join(f'{name} {value:.4g}' for name, value in metrics.items()) or 'none yet'}",
        f"Pushes   {', '.join(f'{count:,} {name}' for name, count in counts.items())}",
        f"Server   version {status['version']:,}, queue depth {status['queue_depth']}, "
        f"{len(workers)} of {max(status['workers_planned'], len(workers))} workers seen",
    ]
    for table in status["tables"]:
        share = f"{100 * table['bytes'] / status['table_memory']:.1f}% of table_memory"
        lines.append(f"Table    {table['name']}: {table['rows']:,} rows of {table['output_dim']}, {share}")
    for event in status["events"][-MAX_EVENTS:]:
        who = f"worker {event['worker']}" if event["worker"] else "server"
        lines.append(f"Event    {_clock(event['seconds'])} {event['kind']}, {who}: {event['message']}")
    return [*map(_plain, lines), *(["", *_table(map(_row, sorted(workers, key=_urgency)))] if workers else [])]


def _phase(status: dict[str, Any]) -> str:
    if ending := status.get("ending"):
        return ending["outcome"]
    if status["failure"]:
        return "failed"
    if status["closed"]:
        return "saving" if _awaits_ending(status) else "closed"
    return "running"


def _awaits_ending(status: dict[str, Any]) -> bool:
    """A fit's driver tells it once the model is saved. The servers of older releases have no such key."""
    return bool(status["epochs"]) and "ending" in status and status["ending"] is None


def _urgency(worker: dict[str, Any]) -> tuple[bool, bool, int, str]:
    return worker["state"] != "silent", not worker["straggler"], len(worker["worker"]), worker["worker"]


def _row(worker: dict[str, Any]) -> list[str]:
    def shown(key: str, form: str) -> str:
        return "-" if worker.get(key) is None else _plain(form.format(worker[key]))

    state = worker["state"].replace("_", " ") + ", slow" * worker["straggler"]
    numbers = {"rows": "{:,}", "epochs_done": "{:.1f}", "rows_per_second": "{:,.0f}", "loss": "{:.4g}"}
    numbers |= {"staleness": "{}", "silent_seconds": "{:.0f} s ago"}
    worker = worker | {"epochs_done": math.floor(worker["epochs_done"] * 10) / 10}  # 9.97 is not yet 10.0.
    return [
        shown("worker", "{}"),
        state,
        *map(shown, numbers, numbers.values()),
        shown("host", "{}"),
        shown("device", "{}"),
    ]


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    table = [("WORKER", "STATE", "ROWS", "EPOCH", "ROWS/S", "LOSS", "STALENESS", "SEEN", "HOST", "DEVICE"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, "<<>>>>>><<", widths)).rstrip() for row in table]


def _fitted(lines: list[str]) -> list[str]:
    """What scrolls off the screen cannot be redrawn."""
    width, height = shutil.get_terminal_size()
    if len(lines) >= (height := max(height, 3)):
        lines = [*lines[: height - 2], f"... and {len(lines) - height + 2} more"]
    return [line[:width] for line in lines]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def _plain(text: str) -> str:
    """Names and messages come from users, and must not be able to steer the terminal."""
    text = "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
