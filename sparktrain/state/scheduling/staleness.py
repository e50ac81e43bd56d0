"""When a worker may start its next round under `max_staleness`."""

from __future__ import annotations

import math

from sparktrain.state.ledger import Ledger, Record


def within_bound(ledger: Ledger, record: Record, version: int, bound: int, now: float, *, merging: bool) -> bool:
    """Whether one more round can start with no push, of it or of those under way, staler than `bound`.

    At worst the oldest round under way lands after all the others. Holding a worker back before it trains,
    instead of refusing its push afterwards, wastes no work. Those that have waited longer count as under way,
    or a worker that has just pushed would take every turn itself. `merging` says that a group is open, which
    will make one more version.
    """
    if record.base is not None:  # It has been let in already, and the others have allowed for it.
        return True
    others = [other for other in ledger.records.values() if other is not record and ledger.running(other, now)]
    bases = [other.base for other in others if other.base is not None]
    bases += [version for other in others if 0 < other.held < (record.held or math.inf)]
    return version - min(bases, default=version) + len(bases) + merging <= bound
