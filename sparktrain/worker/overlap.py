"""Training on while a push and its reply are under way, as in Streaming DiLoCo."""

from collections.abc import Iterator

from sparktrain.protocol.layout import Layout
from sparktrain.settings import Training
from sparktrain.threads import spawn

SMALLEST_BYTES = 1 << 20  # The exchange of fewer weights is over in a few steps.
# Steps ahead correct the worker's own noise, which the merged weights do not have. So a round ends with a share of its
# steps, and some at least, that start from those weights, also if that means waiting for them.
MOST_AHEAD, FEWEST_AFTER = 0.75, 6
LOOKS = 6  # For the reply, in so many steps.


def overlaps(layout: Layout, training: Training) -> bool:
    """Not where a round must begin with the server's weights, nor where tables use the network within a round."""
    exact = training.synchronous or training.gradients or training.max_staleness is not None
    return not (exact or layout.tables) and 4 * sum(one.size for one in layout.merged) >= SMALLEST_BYTES


def steps_ahead(round_steps: int) -> int:
    """The most that may be trained of such a round before the merged weights have come."""
    return max(0, min(int(MOST_AHEAD * round_steps), round_steps - FEWEST_AFTER))


class Exchange:
    """Runs the requests of an exchange on a thread. It is a daemon, so a worker that is ending does not wait for it."""

    def __init__(self, requests: Iterator[int]) -> None:
        self._ended = spawn(lambda: list(requests))

    def is_over(self) -> bool:
        return self._ended.done()

    def wait(self) -> Iterator[int]:
        """Raises what the requests have raised. On a simulated clock it would yield, as they do."""
        self._ended.result()
        yield from ()
