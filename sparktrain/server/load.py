"""How busy this server's process is."""

import contextlib
import math
import mmap
import time
from collections.abc import Iterator
from pathlib import Path

from sparktrain.protocol.status import ServerStatus

MEAN_SECONDS = 10.0


class Meter:
    def __init__(self) -> None:
        self.received = self.sent = self._transfers = 0
        self._load, self._at = 0.0, time.monotonic()

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)

    def status(self, server: int, weight_bytes: int) -> ServerStatus:
        self._add(0)
        return ServerStatus(
            server=server,
            weight_bytes=weight_bytes,
            memory_bytes=int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE,
            cpu_seconds=round(time.process_time(), 3),
            received_bytes=self.received,
            sent_bytes=self.sent,
            load=round(self._load, 3),
        )

    def _add(self, transfers: int) -> None:
        now = time.monotonic()
        self._load += (self._transfers - self._load) * (1 - math.exp((self._at - now) / MEAN_SECONDS))
        self._transfers, self._at = self._transfers + transfers, now


METER = Meter()
