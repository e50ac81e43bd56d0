"""Work follows speed: each worker's part of an epoch, and what one that has run out takes from another's queue."""

import statistics
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sparktrain.state.scheduling.account import Account
from sparktrain.state.scheduling.spans import rows_in

# Measured speeds are noisy. Within this factor of the median they count as the same, so that even workers get even
# parts and keep their shards. Stealing takes care of the rest.
EVEN = 1.5
STEADY = 1.25  # A weight changes only by more than this factor.
# The least time that stealing must save: from a worker that is clearly slower, and from any other.
GAIN_SECONDS, EVEN_GAIN_SECONDS = 0.05, 1.0


@dataclass
class Holder:
    """What is known of a worker as a holder of shards."""

    shards: Container[int] = frozenset()
    speed: float | None = None  # In rows per second.
    weight: float = 1.0  # Its speed over the median.
    fetch_seconds: float = 0.0
    granted: int = 0  # The rows of its last grant.
    pushed: int = 0  # The latest epoch of which it has pushed rows.
    patience: float = 1.0  # How many times as long as others it may be absent.


class Theft(NamedTuple):
    seconds: float  # By which it brings the victim's end forward.
    victim: str
    rows: int
    among: Container[int] | None  # The shards to take from, if not just any.


def reweigh(holders: Mapping[str, Holder]) -> bool:
    """Returns whether any weight has changed."""
    speeds, changed = [one.speed for one in holders.values() if one.speed], False
    usual = statistics.median_high(speeds) if speeds else 1.0
    for holder in holders.values():
        weight = (holder.speed or usual) / usual
        if max(weight, 1 / weight) < (EVEN if holder.weight == 1 else STEADY):
            weight = 1.0
        elif 1 / STEADY < weight / holder.weight < STEADY:
            continue
        holder.weight, changed = weight, changed or weight != holder.weight
    return changed


def best_theft(
    account: Account, epoch: int, thief: str, holders: Mapping[str, Holder], batch: int, *, one_push: bool
) -> Theft | None:
    """As many rows as let thief and victim end together, from the victim whom that helps most.

    Shards that the thief holds come first, since others take time to fetch. With `one_push`, it pushes a second time
    in an epoch, as it must if it has pushed already or must fetch in mid-round, only for a victim clearly slower.
    """
    own, thefts = holders[thief], []
    for name, queue in account.queues[epoch].items():
        victim = holders[name]
        speed, own_speed = victim.speed or own.speed, own.speed or victim.speed
        if name == thief or not (queue and speed and own_speed):
            continue
        slower, under_way = own_speed >= EVEN * speed, name in account.claims and account.claims[name].epoch == epoch
        queued, held = rows_in(queue), rows_in(span for span in queue if span.shard in own.shards)
        seconds_left = (queued + under_way * victim.granted / 2) / speed
        for most, cost, among in ((held, 0.0, own.shards), (queued, own.fetch_seconds, None)):
            if one_push and not slower and (own.pushed >= epoch or (among is None and thief in account.claims)):
                continue
            rows = int((seconds_left - cost) / (1 / speed + 1 / own_speed)) // batch * batch
            rows = min(rows, most, queued - (0 if under_way else batch))
            if rows / speed > 2 * cost + (GAIN_SECONDS if slower else EVEN_GAIN_SECONDS):
                thefts.append(Theft(rows / speed, name, rows, among))
    return max(thefts, key=lambda theft: (theft.among is not None, theft.seconds), default=None)
