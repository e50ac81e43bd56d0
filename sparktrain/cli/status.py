"""`sparktrain status`: a running server, as a table."""

import argparse
import contextlib
import http.client
import json
import secrets
import shutil
import ssl
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from tqdm import tqdm

from sparktrain import certificates, tokens
from sparktrain.errors import ServerError, SettingError
from sparktrain.monitoring import summary
from sparktrain.protocol.connections import UntrustedError, pinned, proved_by
from sparktrain.protocol.messages import NEEDS_TLS_STATUS, WATCHING_HEADER
from sparktrain.protocol.replies import from_json
from sparktrain.protocol.routes import STATUS
from sparktrain.protocol.status import Status

ANSWER_SECONDS = 10.0
WATCH_SECONDS = 1.0
OUTAGE_SECONDS = 30.0  # A watch outlasts a restore from a checkpoint.
MAX_EVENTS = 5


class _SilentError(ServerError):
    pass


def add_to(status: argparse.ArgumentParser) -> None:
    status.description = (
        "Show a running weight server. URL may be the dashboard's link, which holds a view-only token. "
        "Otherwise the token is SPARKTRAIN_TOKEN, or --token-file."
    )
    status.set_defaults(command=run)
    status.add_argument("url", metavar="URL", help="such as https://driver:8000")
    status.add_argument("--watch", action="store_true", help="refresh every second, until the run ends")
    status.add_argument("--json", action="store_true", help="print /v1/status; with --watch, one line each time")
    status.add_argument("--token-file", type=Path, metavar="PATH", help="read the token here")
    status.add_argument("--tls-cert", type=Path, metavar="PATH", help="for https: trust only this certificate")


def run(options: argparse.Namespace) -> None:
    poller = _Poller(options.url, options.token_file, options.tls_cert, watching=options.watch)
    redraw = options.watch and not options.json and sys.stdout.isatty()
    sent, status = poller.read()

    def show(*, lost: bool = False) -> None:
        if options.json:
            text = json.dumps(sent, indent=None if options.watch else 2)
        elif redraw:
            text = "\x1b[H\x1b[J" + "\n".join(_cropped(_describe(status, lost=lost)))
        else:
            text = "\n".join(_describe(status)) + ("\n" if options.watch else "")
        if redraw or not lost:
            print(text, flush=True)

    with contextlib.suppress(BrokenPipeError):  # As with `| head`.
        show()
        # A fit goes on after its run has closed: its driver tells the ending once the model is saved.
        while options.watch and not (status.ending or (status.closed and not status.epochs)):
            sent, status = poller.read_next(on_silence=lambda: show(lost=True))
            show()


class _Poller:
    """Reads a server's status. It follows no redirect and no HTTP_PROXY, so the token goes only to URL's address."""

    def __init__(self, url: str, token_file: Path | None, certfile: Path | None, *, watching: bool) -> None:
        self._certificate = certificates.read_certificate(certfile) if certfile else None
        try:
            if "://" not in url:
                is_plain = not certfile and certificates.is_loopback(urlsplit(f"//{url}").hostname or "")
                url = f"{'http' if is_plain else 'https'}://{url}"
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
            self._kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            self._kind(*self._address)
            if not (parts.hostname and parts.path.isascii() and " " not in parts.path):
                raise ValueError
        except (ValueError, KeyError, http.client.InvalidURL):
            raise SettingError("URL must be the server's address, such as https://driver:8000.") from None
        if certfile and parts.scheme != "https":
            raise SettingError("--tls-cert needs a URL that starts with https://.")
        self._path = f"{parts.path.rstrip('/')}{STATUS.path}"
        self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._token = token = tokens.for_viewer(token_file, parse_qs(parts.query).get("token", [""])[0])
        self._headers = {"Authorization": f"Bearer {token}"}
        if watching:  # Under a name of its own, so that the driver can tell when it has heard the ending.
            self._headers[WATCHING_HEADER] = secrets.token_hex(8)

    def read(self) -> tuple[Any, Status]:
        """The status as the JSON that was sent, and as parsed."""
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.request("GET", self._path, headers=self._headers)
                reply = connection.getresponse()
                body = reply.read()
        except UntrustedError as error:
            raise ServerError(f"{self._name} {error}.") from None
        except ssl.SSLCertVerificationError as error:
            raise ServerError(
                f"{self._name} has a certificate that this machine does not trust ({error.verify_message}).\n"
                "Check that the token is this run's. If the server has a certificate of yours, pass --tls-cert PATH."
            ) from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = _plain(getattr(error, "strerror", None) or str(error))
            raise _SilentError(f"{self._name} does not answer ({cause}). A fit's server ends with the fit.") from None
        if reply.status == NEEDS_TLS_STATUS:
            raise ServerError(f"{self._name} takes only TLS. Use https://.")
        if reply.status == 401:
            raise ServerError(f"{self._name} refused the token. Each fit makes a new one, unless it is given one.")
        with contextlib.suppress(ValueError):
            if reply.status == 200:
                return (sent := json.loads(body)), from_json(Status, sent)
        kind = _SilentError if reply.status >= 500 else ServerError  # A proxy speaks for a server that is away.
        raise kind(f"{self._name} gave no status of a sparktrain server (HTTP {reply.status}).")

    def _connection(self) -> http.client.HTTPConnection:
        """Under TLS with no certificate given, it trusts one that the token proves, and else the usual authorities."""
        if self._certificate:
            return pinned(*self._address, self._certificate, ANSWER_SECONDS)
        if self._kind is http.client.HTTPSConnection:
            connection = proved_by(*self._address, self._token, ANSWER_SECONDS)
            try:
                connection.connect()
                return connection
            except UntrustedError:
                connection.close()
        return self._kind(*self._address, timeout=ANSWER_SECONDS)

    def read_next(self, on_silence: Callable[[], None]) -> tuple[Any, Status]:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            time.sleep(WATCH_SECONDS)
            try:
                return self.read()
            except _SilentError:
                if time.monotonic() > deadline:
                    raise
                on_silence()


def _describe(status: Status, *, lost: bool = False) -> list[str]:
    """`lost` is for the last status of a server that no longer answers."""
    workers, phase = status.workers, "no contact" if lost else summary.phase(status).lower()
    where = summary.position(status) + (f" ({summary.percent(status)}%)" if status.epochs else "")
    headline = [f"{status.model}: {phase}", f"{tqdm.format_interval(status.seconds)} in", where]
    if status.seconds_left is not None and not lost:
        headline.append(f"{tqdm.format_interval(status.seconds_left)} left")
    if status.loss is not None:
        headline.append(f"live loss {status.loss:.4g}")
    metrics = ", ".join(f"{name} {value:.4g}" for name, value in status.metrics.items())
    which = f"epoch {status.initial_epoch + (status.epoch or 1)}{'' if status.epoch else ' so far'}"
    lines = [
        ", ".join(headline),
        *((status.ending and status.ending.reason) or status.failure or "").splitlines(),
        f"Metrics  {metrics} ({which})" if metrics else "Metrics  none yet",
        f"Pushes   {', '.join(summary.pushes(status))}",
        f"Server   version {status.version:,}, queue depth {status.queue_depth}, "
        f"{len(workers)} of {max(status.workers_planned, len(workers))} workers seen",
    ]
    for one in status.servers if len(status.servers) > 1 else ():
        where = f"{one.server} on {one.host or 'the driver'}"
        lines.append(f"Slice    {where}: load {one.load:.1f}, {one.memory_bytes >> 20:,} MiB of memory")
    for table in status.tables:
        share = f"{100 * table.bytes / status.table_memory:.1f}% of table_memory"
        lines.append(f"Table    {table.name}: {table.rows:,} vectors of {table.output_dim}, {share}")
    for event in status.events[-MAX_EVENTS:]:
        who = f"worker {event.worker}" if event.worker else "server"
        lines.append(f"Event    {tqdm.format_interval(event.seconds)} {event.kind}, {who}: {event.message}")
    return [*map(_plain, lines), *(["", *_aligned(map(_cells, summary.workers(status)))] if workers else [])]


def _cells(row: summary.WorkerRow) -> list[str]:
    worker = row.worker
    cells = [
        ("{}", worker.worker),
        ("{}", row.state),
        ("{:,}", worker.rows),
        ("{:.1f}", row.epochs),
        ("{:,.0f}", worker.rows_per_second),
        ("{:.4g}", worker.loss),
        ("{}", worker.staleness),
        ("{:.0f} s ago", worker.silent_seconds),
        ("{}", worker.host),
        ("{}", worker.device),
    ]
    return ["-" if value is None else _plain(form.format(value)) for form, value in cells]


def _aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    table = [("WORKER", "STATE", "ROWS", "EPOCH", "ROWS/S", "LOSS", "STALENESS", "SEEN", "HOST", "DEVICE"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, "<<>>>>>><<", widths)).rstrip() for row in table]


def _cropped(lines: list[str]) -> list[str]:
    """The lines that fit the terminal. What scrolls off the screen cannot be redrawn."""
    width, height = shutil.get_terminal_size()
    lines = [*textwrap.wrap(lines[0], width), *lines[1:]]  # Or a long name would hide the rest of the headline.
    if len(lines) >= (height := max(height, 3)):
        lines = [*lines[: height - 2], f"... and {len(lines) - height + 2} more"]
    return [line[:width] for line in lines]


def _plain(text: str) -> str:
    """Text with control characters escaped. Names and messages come from users, and must not steer the terminal."""
    text = "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
