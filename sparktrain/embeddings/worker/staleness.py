"""How much of a vector's error one window removes. The server needs that to merge moves made side by side.

A window moves a vector by about `fitted * (best - vector)`. If `fitted` is small, two workers' moves should add up.
If it is near 1, each has made the whole correction, and their sum overshoots.
"""

from __future__ import annotations

import numpy as np

# The most that a step on a vector is taken to remove: three quarters in 32 steps. With that, one that is really
# fitted whole stays stable at any staleness, and still takes in a part of what other workers have learned.
MOST_PER_STEP = 0.042
MARGIN = 2.0  # Too high an estimate only slows learning down. Too low a one lets vectors oscillate.
LEAST = 0.1
MEMORY = 0.8  # Per window.


class StalenessCompensation:
    """For one table. It starts at the most, and learns from how this worker's moves answer those of the others."""

    def __init__(self) -> None:
        self._last: tuple[np.ndarray, ...] | None = None
        self._answered = self._moved = 0.0

    def shares(self, ids: np.ndarray, steps: np.ndarray, before: np.ndarray, deltas: np.ndarray) -> np.ndarray:
        """For each vector of a window, from the steps that it was in, its start and its move."""
        most = (1 - (1 - MOST_PER_STEP) ** steps).astype(np.float32)
        pull = deltas / most[:, None]
        if self._last:
            last_ids, last_most, last_before, last_after, last_pull = self._last
            _, now, then = np.intersect1d(ids, last_ids, assume_unique=True, return_indices=True)
            # Only what others did is free of the noise in this worker's own two moves.
            others = (before[now] - last_after[then]) * (most[now] * last_most[then])[:, None]
            self._answered = MEMORY * self._answered + float(np.vdot(last_pull[then] - pull[now], others))
            self._moved = MEMORY * self._moved + float(np.vdot(before[now] - last_before[then], others))
        self._last = ids, most, before, before + deltas, pull
        found = MARGIN * self._answered / self._moved if self._moved > 0 else 1.0
        return most * np.float32(min(1.0, max(LEAST, found))) * deltas.any(axis=1)
