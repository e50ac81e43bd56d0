"""What is recorded about a run only so that people can see it. Nothing here steers training, and all is bounded."""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparktrain.monitoring.forecast import Forecast
from sparktrain.monitoring.timeline import MAX_POINTS, Point, Timeline
from sparktrain.monitoring.worker_metrics import LiveLoss, Throughput
from sparktrain.protocol.endings import Ending
from sparktrain.protocol.messages import Beat, Checkpoint, Push, Refusal
from sparktrain.protocol.status import CheckpointStatus, EndingStatus
from sparktrain.state.ledger import Record
from sparktrain.state.merging.weights import Version
from sparktrain.state.plan import Background
from sparktrain.state.run import Observer, RunState

MAX_CHECKPOINTS = 20
APPLY_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
STALENESS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass
class Histogram:
    bounds: Sequence[float]
    counts: Counter[int] = field(default_factory=Counter)  # By the index of the lowest bound that is not exceeded.
    total: float = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class Monitor(Observer):
    """It makes itself the observer of `state`."""

    def __init__(self, state: RunState) -> None:
        self.state, self._ledger, state.observer = state, state.ledger, self
        background: Background = state.plan.background
        self.checkpoints = deque((CheckpointStatus(**one) for one in background.checkpoints), maxlen=MAX_CHECKPOINTS)
        self.checkpoint_failures = sum(bool(one.error) for one in self.checkpoints)
        self.checkpoint_written = max((one.seconds for one in self.checkpoints if not one.error), default=None)
        self.refusals: Counter[str] = Counter()
        self.apply_seconds, self.staleness = Histogram(APPLY_SECONDS), Histogram(STALENESS)
        self.throughputs: defaultdict[str, Throughput] = defaultdict(Throughput)
        self.forecast = Forecast(state.ledger, self.throughputs)
        self.receiving: Counter[str] = Counter()  # By worker, the beats in a row at which more rows had arrived.
        self.losses: defaultdict[str, LiveLoss] = defaultdict(LiveLoss)  # Of the workers that have told of one.
        self._earlier = background.curve[:: 1 + len(background.curve) // (MAX_POINTS + 1)]
        self.timeline = Timeline(self._sample)
        self.ending: EndingStatus | None = None
        self._steps: dict[int, dict[int, float]] = {}  # Of versions that some server has yet to tell of.
        self._closed_at: float | None = None

    def now(self) -> float:
        """The time by which workers are judged. It stops when the run closes, so none falls silent during the save."""
        if self._closed_at is None and self.state.closed:
            self._closed_at = self.state.clock()
        return self.state.clock() if self._closed_at is None else self._closed_at

    def end(self, ending: Ending, unix_time: float) -> None:
        if not _repeats(ending, self.ending):
            self.ending, self.state.ended = EndingStatus(**vars(ending), time=unix_time), self.state.clock()

    @property
    def rows(self) -> float:
        return sum(throughput.rows for throughput in self.throughputs.values())

    @property
    def has_trained(self) -> bool:
        """On this server. One count of steps does not show it: Keras takes its first batches before it compiles."""
        return bool(self.staleness.counts or self.losses or any(one.pauses for one in self.throughputs.values()))

    def loss(self) -> float | None:
        """The mean over the workers that are running. A loss that one left behind would hold the curve up."""
        ledger, now = self._ledger, self.now()
        current = [loss for name, loss in self.losses.items() if ledger.running(ledger.records[name], now)]
        losses = current or list(self.losses.values())
        return sum(loss.value / len(losses) for loss in losses) if losses else None

    def curve(self) -> list[tuple[float, float]]:
        """The live loss by epoch, also before a restore. Where the run has gone back, the later points win."""
        columns, latest = self.timeline.columns(), (round(self._ledger.epochs_done(), 5), self.loss())
        points: list[tuple[float, float]] = []
        for epoch, loss in [*self._earlier, *zip(columns["epoch"], columns["loss"], strict=True), latest]:
            if loss is not None:
                while points and points[-1][0] >= epoch:
                    points.pop()
                points.append((epoch, loss))
        return points

    def beat(self, beat: Beat, record: Record) -> None:
        self.receiving[beat.worker] = self.receiving[beat.worker] + 1 if record.asked == record.seen else 0
        if beat.loss is not None:
            self.losses[beat.worker].beat(record, beat.loss)
        self._moved(beat.worker, record, 0)

    def applied(self, push: Push, record: Record, loss: float | None, *, norm: float, seconds: float) -> None:
        if loss is not None:
            self.losses[push.worker].pushed(record, loss, push.rows)
        point = self._moved(push.worker, record, push.rows)
        point.pushes += 1
        point.push_norms += norm
        point.apply_seconds += seconds
        self.apply_seconds.add(seconds)
        self.staleness.add(record.staleness)

    def merged(self, version: Version) -> None:
        self._steps[version.number] = {}
        self.moved(version.number, 0, version.step)

    def moved(self, version: int, server: int, step: float) -> None:
        """How far a version has moved one server's slice."""
        if version in self._steps:
            self._steps[version][server] = step
            if len(self._steps[version]) == self.state.plan.servers:
                point = self.timeline.at(self.state.seconds, moved=False)
                point.commits += 1
                point.step_norms += math.hypot(*self._steps.pop(version).values())

    def refused(self, refusal: Refusal) -> None:
        self.refusals[refusal.code] += 1

    def queued(self, depth: int) -> None:
        point = self.timeline.at(self.state.seconds, moved=False)
        point.queue_depth = max(point.queue_depth, depth)

    def checkpointed(self, checkpoint: Checkpoint) -> None:
        if not _repeats(checkpoint, self.checkpoints[-1] if self.checkpoints else None):
            self.checkpoints.append(CheckpointStatus(**vars(checkpoint), seconds=round(self.state.seconds, 3)))
            if checkpoint.error:
                self.checkpoint_failures += 1
            else:
                self.checkpoint_written = self.checkpoints[-1].seconds

    def _moved(self, name: str, record: Record, rows: int) -> Point:
        self.forecast.note(self.state.clock())
        self.throughputs[name].note(record, rows)
        return self.timeline.at(self.state.seconds, moved=True)

    def _sample(self, seconds: float) -> Point:
        return Point(seconds, self._ledger.epochs_done(), self.rows, self.loss())


def _repeats(request: object, last: object) -> bool:
    """Whether `last` was recorded from the same request. The client sends one again when it gets no reply."""
    return last is not None and vars(request).items() <= vars(last).items()
