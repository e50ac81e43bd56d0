"""Requests that wait for other workers or for the driver. They sleep until what they wait for may have happened."""

import time
from collections.abc import Callable
from typing import TypeVar

from gevent.event import Event

from sparktrain.state.run import RunState

HOLD_SECONDS, LONGEST_HOLD_SECONDS = 5.0, 50.0  # Unless the caller says how long it can wait; and if it does.
QUIET_SECONDS = 3.0  # With no word from any worker, a hold ends. A new request then shows that the network is there.
# Time alone can end a wait too, as when another worker falls silent. A look also counts as a sign of life.
LOOKS_PER_SECOND, SHORTEST_LOOK_SECONDS, LONGEST_LOOK_SECONDS = 200, 0.25, 4.0

Result = TypeVar("Result")


class Holds:
    def __init__(self, state: RunState) -> None:
        self._state, self._waiting = state, 0
        self._seen = {False: self._position(pushes=False), True: self._position(pushes=True)}
        self._moved = {False: Event(), True: Event()}  # By whether every new version matters.

    def wake(self) -> None:
        """Call after each change of the state."""
        for pushes in (False, True):
            if (position := self._position(pushes=pushes)) != self._seen[pushes]:
                moved, self._moved[pushes], self._seen[pushes] = self._moved[pushes], Event(), position
                moved.set()

    def until(
        self,
        ask: Callable[[bool], Result | None],
        seconds: float | None,
        gone: Callable[[], bool],
        *,
        pushes: Callable[[], bool],
    ) -> Result | None:
        """The first answer that is not None, or None after `seconds`, or once the caller has `gone`.

        `ask` is told whether it is being asked again, with no new word from the caller.
        """
        state, again = self._state, False
        deadline = time.monotonic() + min(HOLD_SECONDS if seconds is None else seconds, LONGEST_HOLD_SECONDS)
        self._waiting += 1
        try:
            while (answer := ask(again)) is None and (left := deadline - time.monotonic()) > 0:
                look = min(max(self._waiting / LOOKS_PER_SECOND, SHORTEST_LOOK_SECONDS), LONGEST_LOOK_SECONDS)
                closes = max(0.0, state.merger.deadline - state.clock()) if (merges := pushes()) else look
                self._moved[merges].wait(min(look, left, closes))
                if gone():
                    break
                if state.clock() - state.ledger.last_heard > QUIET_SECONDS:
                    return ask(True)
                again = True
            return answer
        finally:
            self._waiting -= 1

    def _position(self, *, pushes: bool) -> object:
        state = self._state
        position = (
            state.closed,
            state.epoch_barrier.done,
            state.epoch_barrier.last_open_epoch,
            state.ledger.closed_epoch(),
        )
        if not pushes:
            return position
        # Under a staleness bound, a round that fails or a worker that joins again frees a turn too.
        return position, state.weights.current.number, state.plan.max_staleness is not None and object()
