"""What is recorded about a run only so that people can see it. Nothing here steers training, and all is bounded."""

from __future__ import annotations

import bisect
import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparktrain.monitoring.live_loss import LiveLoss
from sparktrain.monitoring.throughput import Throughput
from sparktrain.monitoring.timeline import MAX_POINTS, Point, Timeline
from sparktrain.protocol.endings import Ending
from sparktrain.protocol.messages import Beat, Checkpoint, Push
from sparktrain.state.ledger import Ledger, Record

MAX_EVENTS = 100
MAX_CHECKPOINTS = 20
APPLY_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
STALENESS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, kw_only=True)
class Background:
    """What only the driver knows. After a restore, that includes what the server before this one had recorded."""

    spark_ui: str | None = None
    checkpoint_dir: str | None = None
    seconds: float = 0.0  # Since the run's first server was started.
    restores: int = 0
    events: Sequence[dict[str, Any]] = ()
    checkpoints: Sequence[dict[str, Any]] = ()
    curve: Sequence[Sequence[float]] = ()  # The live loss, as (epoch, loss).


@dataclass
class Histogram:
    bounds: Sequence[float]
    counts: Counter[int] = field(default_factory=Counter)  # By the index of the lowest bound that is not exceeded.
    total: float = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class Monitor:
    def __init__(self, background: Background, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger, self._clock = ledger, clock
        self._zero = clock() - background.seconds
        self.events = deque(background.events, maxlen=MAX_EVENTS)
        self.checkpoints = deque(background.checkpoints, maxlen=MAX_CHECKPOINTS)
        self.checkpoint_failures = 0
        self.checkpoint_written = max((one["seconds"] for one in self.checkpoints if not one["error"]), default=None)
        self.refusals: Counter[str] = Counter()
        self.apply_seconds, self.staleness = Histogram(APPLY_SECONDS), Histogram(STALENESS)
        self.throughputs: defaultdict[str, Throughput] = defaultdict(Throughput)
        self.losses: defaultdict[str, LiveLoss] = defaultdict(LiveLoss)  # Of the workers that have told of one.
        self._earlier = background.curve[:: 1 + len(background.curve) // (MAX_POINTS + 1)]
        self.timeline = Timeline(self._sample)
        self.ending: dict[str, Any] | None = None
        self._ended_at: float | None = None
        self._closed_at: float | None = None
        ledger.on_rewind = functools.partial(self.note, "rewound")

    @property
    def seconds(self) -> float:
        """Since the run began, and until its ending."""
        return (self._clock() if self._ended_at is None else self._ended_at) - self._zero

    def now(self, *, closed: bool) -> float:
        """The time by which workers are judged. It stops when the run closes, so none falls silent during the save."""
        if closed and self._closed_at is None:
            self._closed_at = self._clock()
        return self._clock() if self._closed_at is None else self._closed_at

    def end(self, ending: Ending, unix_time: float) -> None:
        if not (self.ending and vars(ending).items() <= self.ending.items()):  # A request may be repeated.
            self.ending, self._ended_at = {**vars(ending), "time": unix_time}, self._clock()

    @property
    def rows(self) -> float:
        return sum(pace.rows for pace in self.throughputs.values())

    def loss(self) -> float | None:
        """The mean over the workers that are running. A loss that one left behind would hold the curve up."""
        ledger, now = self._ledger, self.now(closed=False)
        current = [loss for name, loss in self.losses.items() if ledger.running(ledger.records[name], now)]
        losses = current or list(self.losses.values())
        return sum(loss.value / len(losses) for loss in losses) if losses else None

    def curve(self) -> list[tuple[float, float]]:
        """The live loss by epoch, also before a restore. Where the run has gone back, the later points win."""
        columns = self.timeline.columns()
        points: list[tuple[float, float]] = []
        for epoch, loss in [*self._earlier, *zip(columns["epoch"], columns["loss"], strict=True)]:
            if loss is not None:
                while points and points[-1][0] >= epoch:
                    points.pop()
                points.append((epoch, loss))
        return points

    def beat(self, beat: Beat, record: Record) -> None:
        if beat.loss is not None:
            self.losses[beat.worker].beat(record, beat.loss)
        self._moved(beat.worker, record, 0)

    def applied(
        self, push: Push, record: Record, loss: float | None, *, norm: float, step: float | None, seconds: float
    ) -> None:
        """`step` is how far the weights moved, or None if the push only joined a synchronous round."""
        if loss is not None:
            self.losses[push.worker].pushed(record, loss, push.rows)
        point = self._moved(push.worker, record, push.rows)
        point.pushes += 1
        point.push_norms += norm
        point.apply_seconds += seconds
        if step is not None:
            point.commits += 1
            point.step_norms += step
        self.apply_seconds.add(seconds)
        self.staleness.add(record.staleness)

    def queued(self, depth: int) -> None:
        point = self.timeline.at(self.seconds, moved=False)
        point.queue_depth = max(point.queue_depth, depth)

    def note(self, kind: str, worker: str | None, message: str, tensor: str | None = None) -> None:
        number = self.events[-1]["number"] + 1 if self.events else 1
        when = {"number": number, "seconds": round(self.seconds, 3)}
        self.events.append({**when, "kind": kind, "worker": worker, "message": message, "tensor": tensor})

    def checkpointed(self, checkpoint: Checkpoint) -> None:
        entry = vars(checkpoint)
        if not (self.checkpoints and entry.items() <= self.checkpoints[-1].items()):  # A request may be repeated.
            self.checkpoints.append({**entry, "seconds": round(self.seconds, 3)})
            if checkpoint.error:
                self.checkpoint_failures += 1
            else:
                self.checkpoint_written = self.checkpoints[-1]["seconds"]

    def _moved(self, name: str, record: Record, rows: int) -> Point:
        self.throughputs[name].note(record, rows)
        return self.timeline.at(self.seconds, moved=True)

    def _sample(self, seconds: float) -> Point:
        records = [one for one in self._ledger.records.values() if not one.guest]
        # Those that have yet to start count too, or the curve would run backwards with each wave of workers.
        count = max(self._ledger.workers, len(records)) - sum(one.progress.rows == 0 for one in records)
        epoch = sum(one.epochs_done for one in records if one.progress.rows != 0) / max(count, 1)
        return Point(seconds, epoch, self.rows, self.loss())
