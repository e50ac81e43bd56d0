"""Bodies in and out of one connection, under deadlines, so that a slow peer costs only itself."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gevent
from gevent import monkey

from sparktrain.protocol.connections import full_packets
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.tensors import Encoded
from sparktrain.server.load import METER

MIB = 1 << 20
MIB_SECONDS = 10.0  # Each MiB, in either direction, must pass within this time.
CROWDED_BYTES, CROWDED_SECONDS = 64 << 10, 2.0  # And so must this, while another request is waiting for a permit.
DRAIN_SECONDS = 2.0
# A single wait counts for this much at most. The rest of it was the server's own work on other requests.
TICK_SECONDS = 0.25

_poll = monkey.get_original("select", "poll")  # gevent's knows nothing of POLLRDHUP.


@dataclass
class _Quota:
    """A peer must move `size` bytes in every `seconds` that it is waited for."""

    size: int
    seconds: float
    moved: int = 0
    waited: float = 0.0

    def add(self, count: int, seconds: float) -> bool:
        """Returns whether that met the quota, which then starts again."""
        self.moved, self.waited = self.moved + count, self.waited + seconds
        met = self.moved >= self.size
        if met:
            self.moved, self.waited = 0, 0.0
        return met

    @property
    def missed(self) -> bool:
        return self.waited >= self.seconds


class Connection:
    """Moves bodies straight between the socket and the tensors' memory. gunicorn would copy each several times."""

    def __init__(self, environ: dict[str, Any], length: int | None, crowded: Callable[[], bool]) -> None:
        self._socket: socket.socket = environ["gunicorn.socket"]
        self._socket.settimeout(MIB_SECONDS)
        self._encrypted = isinstance(self._socket, ssl.SSLSocket)  # gevent has put its own class there.
        self._stream = environ["wsgi.input"]
        self._crowded = crowded
        self._restart()
        chunked = length is None and "HTTP_TRANSFER_ENCODING" in environ
        self._left = sys.maxsize if chunked else length or 0
        # What gunicorn read ahead with the headers is not public. Where it cannot be found, its stream is used.
        try:
            self._ahead: memoryview | None = memoryview(self._stream.reader.unreader.buf.getvalue())
        except AttributeError:
            self._ahead = None

    def readinto(self, buffer: memoryview, /) -> int:
        """Returns 0 if the peer has gone. Raises Refusal if it is too slow."""
        buffer = buffer[: self._left]
        try:
            if self._ahead:
                count = min(len(buffer), len(self._ahead))
                buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
            elif self._ahead is None:
                with gevent.Timeout(MIB_SECONDS, TimeoutError):
                    data = self._stream.read(min(len(buffer), MIB))
                buffer[: (count := len(data))] = data
            else:
                count = self._move(self._socket.recv_into, buffer)
        except TimeoutError:
            self._left = 0  # There is no point in waiting for the rest.
            raise Refusal("too_slow", "the upload stalled or only trickled") from None
        except OSError:
            return 0
        self._left -= count
        METER.received += count
        return count

    def send(self, encoded: Encoded) -> Iterator[bytes]:
        """The file as a WSGI body. It is cut short if the reader goes, or falls behind."""
        yield b""  # This makes gunicorn send the headers.
        self._restart()
        with contextlib.suppress(OSError), full_packets(self._socket):
            for piece in encoded.slices(MIB):
                METER.sent += len(piece)
                while piece:
                    piece = piece[self._move(self._socket.send, piece) :]

    def is_gone(self) -> bool:
        """Whether the peer has hung up, while it waits for its reply."""
        poll = _poll()  # A TLS socket cannot be peeked at.
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    def drain(self) -> None:
        """Read off a refused body for a moment. Closing on unread bytes can destroy the reply in transit."""
        left = self._left - len(self._ahead or b"")
        if left > 0:
            spare = memoryview(bytearray(min(left, 64 << 10)))
            with contextlib.suppress(OSError), gevent.Timeout(DRAIN_SECONDS, False):
                while left > 0 and (count := self._move(self._socket.recv_into, spare)):
                    left -= count

    def _restart(self) -> None:
        self._usual, self._when_crowded = _Quota(MIB, MIB_SECONDS), _Quota(CROWDED_BYTES, CROWDED_SECONDS)

    def _move(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        """Send or receive some of `buffer`. Raises TimeoutError once the peer has missed a quota."""
        self._socket.settimeout(TICK_SECONDS)
        try:
            count = None
            while count is None:
                if self._usual.missed or (self._when_crowded.missed and self._crowded()):
                    raise TimeoutError
                started = time.monotonic()
                with contextlib.suppress(TimeoutError):
                    count = transfer(buffer)
                waited = min(time.monotonic() - started, TICK_SECONDS)
                if count and self._encrypted:
                    count += self._move_ready(transfer, buffer[count:MIB])
                self._when_crowded.add(count or 0, waited)
                if self._usual.add(count or 0, waited):
                    gevent.sleep(0)  # A peer that is always ready would otherwise keep the one thread to itself.
            return count
        finally:
            self._socket.settimeout(MIB_SECONDS)

    def _move_ready(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        """As much as needs no wait. TLS moves one record of 16 KiB at a call, too little to keep accounts for."""
        self._socket.settimeout(0)
        moved, size = 0, len(buffer)
        with contextlib.suppress(ssl.SSLWantReadError):
            while moved < size and (count := transfer(buffer[moved:])):
                moved += count
        return moved
