"""A run's state as the JSON of `/v1/status`."""

from __future__ import annotations

import math
from typing import Any

from sparktrain.monitoring.throughput import SURE_SECONDS, stragglers
from sparktrain.state.ledger import FAILING_SECONDS, SILENT_SECONDS, Record
from sparktrain.state.run import RunState


def describe(state: RunState) -> dict[str, Any]:
    ledger, monitor, plan = state.ledger, state.monitor, state.plan
    now = monitor.now(closed=state.closed)
    epoch = ledger.closed_epoch()
    latest = state.history.means.get(epoch) or state.history.means.get(epoch + 1, {})
    pushes = dict(state.counters)
    slow = stragglers(monitor.throughputs)
    return {
        "run": plan.run,
        "model": state.layout.name,
        "version": state.weights.current.number,
        "epoch": epoch,
        "epochs": plan.epochs,
        "progress": state.forecast.done(),
        "completion": state.forecast.completion(),
        "seconds": round(monitor.seconds, 3),
        "seconds_left": _seconds_left(state, now),
        "loss": monitor.loss(),
        "metrics": {name: mean for name, (mean, _) in latest.items()},
        "rollbacks": pushes.pop("rollbacks"),
        "pushes": pushes,
        "closed": state.closed,
        "ending": monitor.ending,
        "failure": state.failure,
        "failure_code": state.failure_code,
        "round_steps": state.rounds.steps,
        "shortest_round": state.rounds.shortest,
        "longest_round": state.rounds.longest,
        "schedule_steps": state.schedule.counts,
        "workers_planned": plan.workers,
        "workers": [_worker(state, name, record, now, name in slow) for name, record in ledger.records.items()],
        "events": list(monitor.events),
        "checkpoints": list(monitor.checkpoints),
        **state.tables.describe(),
    }


def _seconds_left(state: RunState, now: float) -> float | None:
    """The pace of all workers together says too little, if one of them is slow: the run waits for its last."""
    if state.closed or (left := state.forecast.seconds_left()) is None:
        return None
    for name, pace in state.monitor.throughputs.items():
        record = state.ledger.records[name]
        if state.ledger.finished(record) or record.guest:
            continue
        sure = pace.measured_seconds >= SURE_SECONDS
        if now - record.seen > SILENT_SECONDS or (sure and not pace.rate):
            return None  # Nobody can tell when a worker that stands still will be done.
        if sure and (rate := pace.rate):
            left = max(left, ((state.plan.epochs or 0) - record.epochs_done) * (record.progress.rows or 0) / rate)
    return left


def _worker(state: RunState, name: str, record: Record, now: float, slow: bool) -> dict[str, Any]:
    ledger, pace, loss = state.ledger, state.monitor.throughputs.get(name), state.monitor.losses.get(name)
    if ledger.finished(record):
        phase = "finished"
    elif ledger.running(record, now) and state.closed:
        phase = "stopped"
    elif ledger.running(record, now):
        phase = "waiting" if record.held or (record.base is None and state.epoch_barrier.holds(record)) else "running"
    else:
        phase = "silent" if record.generation or SILENT_SECONDS < now - record.seen < math.inf else "not_joined"
    return {
        "worker": name,
        "state": phase,
        "straggler": slow and phase != "silent",
        "failing": record.failed is not None and now - record.failed < FAILING_SECONDS,
        "generation": record.generation,
        "attempt": record.attempt,
        "host": record.host,
        "staleness": record.staleness,
        "silent_seconds": round(max(now - record.seen, 0), 3) if record.seen > -math.inf else None,
        "rows_per_second": pace.rate if pace else None,
        **{key: value for key, value in vars(record.progress).items() if not key.endswith("_digest")},
        **record.facts,
        "epochs_done": record.epochs_done,
        "loss": loss.value if loss else None,
    }
