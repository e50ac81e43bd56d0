"""When a worker may start its next round: at once, at the end of a synchronous round, or within a bound."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.guards import widen
from sparktrain.state.ledger import Ledger, Record


@dataclass(frozen=True)
class Round:
    """The pushes of an open synchronous round, as their mean by rows."""

    mean: Tensors = field(default_factory=dict)
    rows: int = 0
    members: frozenset[str] = frozenset()
    last: bool = True  # Every push in it is its worker's last.

    def plus(self, layout: Layout, worker: str, pushed: Tensors, rows: int, last: bool) -> Round:
        """Built in the memory of `pushed`."""
        mean = {weight.key: widen(pushed[weight.key]) for weight in layout.merged}
        for key, old in self.mean.items():
            mean[key] -= old
            mean[key] *= rows / (self.rows + rows)
            mean[key] += old
        return Round(mean, self.rows + rows, self.members | {worker}, self.last and last)

    def complete(self, ledger: Ledger, excused: Callable[[Record], bool]) -> bool:
        names = self.members | ledger.records.keys()
        return (
            bool(self.members)
            and len(names) >= ledger.workers
            and all(
                name in self.members or ledger.finished(one) or excused(one) for name, one in ledger.records.items()
            )
        )


def within_bound(ledger: Ledger, record: Record, version: int, bound: int, now: float) -> bool:
    """Whether one more round can start with no push, of it or of those under way, staler than `bound`.

    At worst the oldest round under way lands after all the others. Holding a worker back before it trains,
    instead of refusing its push afterwards, wastes no work. Those that have waited longer count as under way,
    or a worker that has just pushed would take every turn itself.
    """
    if record.base is not None:  # It has been let in already, and the others have allowed for it.
        return True
    others = [other for other in ledger.records.values() if other is not record and ledger.running(other, now)]
    bases = [other.base for other in others if other.base is not None]
    bases += [version for other in others if 0 < other.held < (record.held or math.inf)]
    return not bases or version - min(bases) + len(bases) <= bound
