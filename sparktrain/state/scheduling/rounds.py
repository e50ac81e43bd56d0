"""How many steps a round has under frequency="auto", and warnings about rounds that are too long.

Workers that train apart for too long end in different valleys, and the mean of their weights lies in none. The
weights move fastest at the start, so rounds start short, and grow with the root of the steps that came before.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable

from sparktrain.protocol.messages import Push
from sparktrain.state.scheduling.account import Account
from sparktrain.state.workload import Workload

ROUND_SCALE = 0.5  # Times that root. Fewer than four workers bear longer rounds, in proportion.
FEWEST_STEPS, MOST_STEPS = 2, 512
# A lone worker drifts from nobody, and pushes only so that checkpoints hold its work. Its rounds have at least these
# steps, and grow up to these seconds while exchanges take more than this share of its time, as they do on a GPU.
LONE_STEPS, LONE_SECONDS, LONE_SHARE = 64, 30.0, 0.005

# Exchanges may take this share of the time spent training, once an allowance is used up. The allowance pays for the
# short first rounds, which matter most: it is some seconds, plus a share of all the training that is planned.
EXCHANGE_SHARE = 0.5
ALLOWANCE_SECONDS, ALLOWANCE_SHARE = 20.0, 0.1
FEWEST_TIMED, MOST_TIMED = 5, 31  # The latest pushes, whose median times count.

HARMFUL_ROUNDS = 8  # A whole run of fewer long rounds than this cannot recover from them.


class RoundPlanner:
    """One length for all workers, so that their pushes weigh alike and arrive together."""

    def __init__(self, workload: Workload | None, workers: int, warn: Callable[[str], None]) -> None:
        self._workload, self._workers, self._warn = workload, workers, warn
        self._wanted = float(FEWEST_STEPS if workers > 1 else LONE_STEPS)
        self._affordable = 0.0  # The fewest steps that exchanges allow, once the allowance is used up.
        self._overspent = 0.0  # Seconds of exchanges beyond their share, for the mean worker.
        self._step_seconds: deque[float] = deque(maxlen=MOST_TIMED)
        self._exchange_seconds: deque[float] = deque(maxlen=MOST_TIMED)
        self._warned = False
        self._cut: tuple[int, int] | None = None  # A version, and the synchronous rounds from it to the epoch's end.
        self.shortest: int | None = None  # Of the rounds that were pushed, in steps.
        self.longest: int | None = None

    @property
    def steps(self) -> int | None:
        """The most that a round may have now. None if the user has chosen the frequency."""
        if not (self._workload and self._workload.frequency == "auto"):
            return None
        return round(max(self._wanted, self._affordable))

    def synchronous_steps(self, account: Account, worker: str, version: int) -> int | None:
        """Each worker's part of a synchronous round, such that all end the epoch together whatever their rows."""
        if not (self._workload and (most := self.steps)):
            return None
        owed = {name: account.owed(name) for name in map(str, range(self._workers))}
        left = {name: self._workload.steps(rows) for name, rows in owed.items() if rows}
        if worker not in left:
            return most
        if not self._cut or self._cut[0] != version:  # Once for all: some push before others have pulled.
            self._cut = version, min(math.ceil(max(left.values()) / most), *left.values())
        return math.ceil(left[worker] / self._cut[1])

    def check_length(self, rows: int, epochs: int) -> None:
        """Warns before training: with one epoch, the first push would come too late."""
        if self._workload and self._workload.frequency == "epoch":
            steps = self._workload.steps(rows)
            if steps > MOST_STEPS * (1 if epochs < HARMFUL_ROUNDS else 4):
                self._warn_once(
                    f'frequency="epoch" makes rounds of {steps} steps, and the run has only {epochs}. Workers drift '
                    "apart in such rounds, and their merged model is likely to be far worse than one process's. "
                    'Use frequency="auto"'
                )

    def pushed(self, push: Push, *, share: float, done: int, planned: int) -> None:
        """`share` is the push's part of a round of all workers. `done` and `planned` count its worker's steps."""
        if not self._workload:
            return
        steps = self._workload.steps(push.rows)
        self.shortest, self.longest = min(steps, self.shortest or steps), max(steps, self.longest or steps)
        if self._workload.frequency != "auto":
            return
        scale = ROUND_SCALE * max(1.0, 4 / self._workers)
        self._wanted = ideal = max(self._wanted, min(scale * math.sqrt(done), MOST_STEPS))
        self._budget(push, steps, share, planned)
        if min(steps, self._affordable) > 2 * ideal and (steps > 2 * MOST_STEPS or steps * HARMFUL_ROUNDS > planned):
            self._warn_once(
                f"exchanges are slow, so rounds have {steps} steps where {ideal:.0f} would be right, and accuracy will "
                f"suffer. An exchange takes {statistics.median(self._exchange_seconds):.2g} s. Use fewer workers, "
                f"a higher num_servers or a faster link, or pass frequency={ideal:.0f} and allow for the time"
            )

    def _budget(self, push: Push, steps: int, share: float, planned: int) -> None:
        if not (push.train_seconds and push.exchange_seconds):
            return
        self._step_seconds.append(max(push.train_seconds / steps, 1e-9))
        self._exchange_seconds.append(push.exchange_seconds)
        step, exchange = statistics.median(self._step_seconds), statistics.median(self._exchange_seconds)
        if self._workers == 1 and len(self._step_seconds) >= FEWEST_TIMED:
            self._wanted = max(self._wanted, min(planned, min(exchange / LONE_SHARE, LONE_SECONDS) / step))
        self._overspent += share * (push.exchange_seconds - EXCHANGE_SHARE * push.train_seconds)
        used_up = self._affordable or self._overspent > ALLOWANCE_SECONDS + ALLOWANCE_SHARE * planned * step
        if used_up and len(self._step_seconds) >= FEWEST_TIMED:
            self._affordable = min(planned, exchange / (EXCHANGE_SHARE * step))

    def _warn_once(self, message: str) -> None:
        if self._workers > 1 and not self._warned:
            self._warned = True
            self._warn(message)
