"""Each worker's recent throughput and loss, and which workers are slow."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from sparktrain.state.ledger import Record

MARKS = 16
MARK_SECONDS = 1.0
SLOW = 2 / 3  # Of the median throughput.
SURE_SECONDS = 3.0  # Seconds of measurement before a worker can be marked slow.
# A worker stands still if it has trained no rows for three heartbeats, and for twice as long as is usual for it.
STILL_SECONDS, USUAL_PAUSES = 6.0, 5
# The live loss reaches back over a hundredth of the worker's epoch, within these bounds, and one epoch at most.
EPOCH_SHARE = 0.01
FEWEST_ROWS, MOST_ROWS = 2_000, 50_000


class Throughput:
    """One worker's recent rows per second of training.

    Time spent waiting for other workers is left out. By the wall clock, everybody in a synchronous run is as slow
    as the slowest.
    """

    def __init__(self) -> None:
        self.rows = 0.0  # Trained since this server started, pushed or not.
        self.epochs_done = 0.0  # Where it was when it last trained rows.
        self.pauses: deque[float] = deque(maxlen=USUAL_PAUSES)  # Between the latest times that it told of more rows.
        self._advanced = -math.inf
        self._pushed = 0
        self._position = 0.0  # Rows pushed and under way. It falls back when a round is lost.
        self._generation = 0
        self._seconds = 0.0
        self._marks: deque[tuple[float, float]] = deque(maxlen=MARKS)  # Seconds of training, and the rows by then.

    def note(self, record: Record, pushed: int = 0) -> None:
        """Count the worker's rows after a heartbeat, or after a push of `pushed` rows."""
        self._pushed += pushed
        unpushed = record.unpushed_rows
        gained, self._position = max(0.0, self._pushed + unpushed - self._position), self._pushed + unpushed
        self.rows, self._seconds = self.rows + gained, record.busy_seconds
        if gained:
            if self._advanced > -math.inf:
                self.pauses.append(record.seen - self._advanced)
            self._advanced, self.epochs_done = record.seen, record.epochs_done
        if record.generation != self._generation:  # A new attempt traces and compiles again.
            self._generation = record.generation
            self._marks.clear()
        # The first mark waits for the first rows, so that tracing and compiling do not count as slowness.
        if (gained and not self._marks) or (self._marks and self._seconds - self._marks[-1][0] >= MARK_SECONDS):
            self._marks.append((self._seconds, self.rows))

    def stands_still(self, now: float, since: float = -math.inf) -> bool:
        """The time before `since` does not count."""
        return now - max(self._advanced, since) > max(STILL_SECONDS, 2 * statistics.median_low(self.pauses or [0.0]))

    @property
    def measured_seconds(self) -> float:
        return self._seconds - self._marks[0][0] if self._marks else 0.0

    @property
    def rate(self) -> float | None:
        if self.measured_seconds > 0:
            return (self.rows - self._marks[0][1]) / self.measured_seconds
        return self.rows / self._seconds if self.rows and self._seconds else None


def stragglers(throughputs: Mapping[str, Throughput]) -> set[str]:
    rates = {name: one.rate or 0.0 for name, one in throughputs.items() if one.measured_seconds > 0}
    # The high median, so that of two workers the slow one is compared with the other.
    usual = statistics.median_high(rates.values()) if rates else 0.0
    return {
        name
        for name, rate in rates.items()
        if rate < SLOW * usual and throughputs[name].measured_seconds >= SURE_SECONDS
    }


class LiveLoss:
    """A moving mean by rows, since the loss of a short round is mostly noise. A long round replaces the mean."""

    def __init__(self) -> None:
        self.value = 0.0  # With the round under way.
        self._mean = 0.0  # Of pushed rounds.
        self._rows = 0.0

    def pushed(self, record: Record, loss: float, rows: int) -> None:
        self.value = self._mean = self._blend(record, loss, rows)
        self._rows += rows

    def beat(self, record: Record, loss: float) -> None:
        """Show the loss of the round so far. The push will bring those rows again, so the mean does not keep them."""
        self.value = self._blend(record, loss, record.unpushed_rows) if record.beat.epochs_done else loss

    def _blend(self, record: Record, loss: float, rows: float) -> float:
        if not (self._rows and (epoch := record.progress.rows)):
            return loss
        reach = min(epoch, MOST_ROWS, max(FEWEST_ROWS, EPOCH_SHARE * epoch))
        share = min(1.0, rows / min(self._rows + rows, reach))
        return self._mean * (1 - share) + loss * share
