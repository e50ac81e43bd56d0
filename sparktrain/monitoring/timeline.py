"""A run's figures over time, in constant memory: when the points run out, each two become one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_POINTS = 240
FIRST_SECONDS = 1.0


@dataclass
class Point:
    # Where the run stood after the first beat or push in this stretch of time.
    seconds: float
    epoch: float
    rows: float
    loss: float | None
    # What happened in it.
    pushes: int = 0
    commits: int = 0
    push_norms: float = 0.0
    step_norms: float = 0.0
    apply_seconds: float = 0.0
    queue_depth: int = 0  # The highest.

    def absorb(self, later: "Point") -> None:
        for name in ("pushes", "commits", "push_norms", "step_norms", "apply_seconds"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.queue_depth = max(self.queue_depth, later.queue_depth)


class Timeline:
    def __init__(self, sample: Callable[[float], Point]) -> None:
        """`sample` makes the point for a time. It is called twice a second at most, so it may visit every worker."""
        self._sample = sample
        self._width = FIRST_SECONDS
        self._points: list[Point] = []
        self._moved = False

    def at(self, seconds: float, *, moved: bool) -> Point:
        """The point that covers this time, which is not before any earlier one. `moved` is for a beat or a push."""
        if not (self._points and self._together(self._points[-1].seconds, seconds)):
            self._points.append(self._sample(seconds))
            self._moved = moved
            while len(self._points) > MAX_POINTS:
                self._coarsen()
        elif moved and not self._moved:  # The point was begun by the arrival of a push that has only now been applied.
            early, self._points[-1], self._moved = self._points[-1], self._sample(seconds), True
            self._points[-1].absorb(early)
        return self._points[-1]

    def columns(self) -> dict[str, list[Any]]:
        points = self._points
        return {
            "seconds": [round(one.seconds, 3) for one in points],
            "epoch": [round(one.epoch, 5) for one in points],
            "rows": [round(one.rows) for one in points],
            "loss": [one.loss for one in points],
            "push_norm": [one.push_norms / one.pushes if one.pushes else None for one in points],
            "step_norm": [one.step_norms / one.commits if one.commits else None for one in points],
            "apply_seconds": [one.apply_seconds / one.pushes if one.pushes else None for one in points],
            "queue_depth": [one.queue_depth for one in points],
        }

    def _together(self, first: float, second: float) -> bool:
        return first // self._width == second // self._width

    def _coarsen(self) -> None:
        self._width *= 2
        points, self._points = self._points[1:], self._points[:1]
        for point in points:
            if self._together(self._points[-1].seconds, point.seconds):
                self._points[-1].absorb(point)
            else:
                self._points.append(point)
