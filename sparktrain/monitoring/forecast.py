"""How far a run has come, and how long the rest will take."""

from collections import deque
from collections.abc import Mapping

from sparktrain.monitoring.worker_metrics import SURE_SECONDS, Throughput
from sparktrain.state.ledger import SILENT_SECONDS, Ledger

MARKS = 120
MARK_SECONDS = 1.0
MARK_SHARE = 0.002  # So that the marks of a long run span a quarter of it, pauses for validation included.


class Forecast:
    def __init__(self, ledger: Ledger, throughputs: Mapping[str, Throughput]) -> None:
        self._ledger, self._throughputs = ledger, throughputs
        self._marks: deque[tuple[float, float]] = deque(maxlen=MARKS)  # Time, and the share done by then.
        self._at_start = self.done()
        self._looked = float("-inf")
        self._rewinds = ledger.rewinds

    def done(self) -> float:
        """From 0 to 1. It stays 0 in a run with no planned end."""
        return min(1.0, self._ledger.epochs_done() / self._ledger.epochs) if self._ledger.epochs else 0.0

    def completion(self) -> float:
        """From 0 to 1, in step with the time: where the run waits for its slowest worker, it goes by that one."""
        ledger = self._ledger
        if ledger.is_pool or not ledger.epochs or (ledger.stored and not ledger.account):
            return self.done()
        done = (one.epochs_done for one in ledger.records.values() if one.progress.rows != 0 and not one.guest)
        return min(1.0, min(done, default=0.0) / ledger.epochs)

    def note(self, now: float) -> None:
        """Call when a worker has moved. The first mark waits for that, so start-up does not count as slowness."""
        if self._rewinds != self._ledger.rewinds:  # The marks lie ahead of where the run now is.
            self._rewinds, self._at_start = self._ledger.rewinds, self.done()
            self._marks.clear()
        if now - self._looked < MARK_SECONDS:
            return
        self._looked, done = now, self.done()
        last = self._marks[-1][1] if self._marks else self._at_start
        if done > last + (MARK_SHARE if len(self._marks) > 2 else 0.0):
            self._marks.append((now, done))

    def seconds_left(self, now: float) -> float | None:
        """At the recent throughput. None until there is one, and while the run or a worker that it needs is still."""
        ledger = self._ledger
        if len(self._marks) < 2 or all(one.stands_still(now) for one in self._throughputs.values()):
            return None
        if ledger.account and ledger.account.missing:
            return None
        (first, before), (last, after) = self._marks[0], self._marks[-1]
        left = (1 - self.done()) * (last - first) / (after - before)
        for name, throughput in () if ledger.is_pool else self._throughputs.items():
            record = ledger.records[name]
            rows = ((ledger.epochs or 0) - record.epochs_done) * (record.progress.rows or 0)
            if not (rows and ledger.takes_part(record)):
                continue
            is_stuck = record.base is not None and throughput.stands_still(now, since=record.began)
            if is_stuck or now - record.seen > SILENT_SECONDS:
                return None
            if throughput.rate and throughput.measured_seconds >= SURE_SECONDS:
                left = max(left, rows / throughput.rate)
        return left
