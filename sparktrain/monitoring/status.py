"""A run's state as the reply of `/v1/status`."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from sparktrain.monitoring.monitor import Monitor
from sparktrain.monitoring.worker_metrics import stragglers
from sparktrain.protocol.status import Event, Phase, PushCounts, Status, WorkerState, WorkerStatus
from sparktrain.state.ledger import ABSENT_SECONDS, FAILING_SECONDS, SILENT_SECONDS, Record
from sparktrain.state.run import RunState

RECEIVING_BEATS = 3  # Fewer in a row are also what a worker sends that got its rows at once.


def describe(monitor: Monitor, **more: Any) -> Status:
    """`more` are the fields that other parts of the server know."""
    state, now, slow = monitor.state, monitor.now(), stragglers(monitor.throughputs)
    epoch, pushes = state.ledger.closed_epoch(), dict(state.counters)
    ledger = state.ledger
    records = ledger.records | {name: Record() for name in ledger.sessions if name not in ledger.records}
    workers = [_worker(monitor, name, record, now, name in slow) for name, record in records.items()]
    if ledger.is_pool and (epoch or state.closed):
        workers[: state.plan.workers] = _with_rows_as_trained(workers[: state.plan.workers])
    return Status(
        run=state.plan.run,
        model=state.layout.name,
        phase=_phase(monitor, workers, now),
        version=state.weights.current.number,
        epoch=epoch,
        epochs=state.plan.epochs,
        initial_epoch=state.plan.background.initial_epoch,
        progress=monitor.forecast.done(),
        completion=monitor.forecast.completion(),
        seconds=round(state.seconds, 3),
        seconds_left=None if state.closed else monitor.forecast.seconds_left(now),
        loss=monitor.loss(),
        metrics=state.history.metrics(epoch) or state.history.metrics(epoch + 1),
        rollbacks=pushes.pop("rollbacks"),
        pushes=PushCounts(**pushes),
        closed=state.closed,
        ending=monitor.ending,
        failure=state.failure,
        failure_code=state.failure_code,
        round_steps=state.rounds.steps,
        shortest_round=state.rounds.shortest,
        longest_round=state.rounds.longest,
        schedule_steps=state.schedule.counts,
        workers_planned=state.plan.workers,
        workers=workers,
        events=[Event(**event) for event in state.events],
        checkpoints=list(monitor.checkpoints),
        sharded=state.plan.workload is not None,
        **more,
    )


def _with_rows_as_trained(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    """An epoch's rows, divided as the training has been. They are rounded at the running totals, so they add up."""
    rows = sum(one.rows or 0 for one in workers)
    totals = list(itertools.accumulate(one.rows_trained for one in workers))
    if not (rows and totals[-1]):
        return workers
    edges = itertools.pairwise([0, *(round(rows * total / totals[-1]) for total in totals)])
    return [replace(one, rows=stop - start) for one, (start, stop) in zip(workers, edges, strict=True)]


def _phase(monitor: Monitor, workers: list[WorkerStatus], now: float) -> Phase:
    state, plan, ledger = monitor.state, monitor.state.plan, monitor.state.ledger
    if monitor.ending:
        return monitor.ending.outcome
    if state.closed:  # A fit's driver has yet to tell its ending. A standalone server stays up until it is stopped.
        return "failed" if state.failure else "saving" if plan.epochs else "closed"
    if not plan.epochs:
        return "serving"
    if ledger.closed_epoch() >= plan.epochs or state.slots_are_needed:
        return "training"
    present = [name for name, record in ledger.records.items() if now - record.seen <= SILENT_SECONDS]
    states = {one.state for one in workers}
    # Nodes read their rows before they call, and none can take over another's.
    if plan.handshake and (not present or ("running" not in states and states & {"silent", "not_joined"})):
        return "waiting_for_workers"
    if not present:
        return "waiting_for_executors" if ledger.account else "reading"
    if monitor.has_trained:
        return "training"
    return "reading" if all(monitor.receiving[name] >= RECEIVING_BEATS for name in present) else "compiling"


def _worker_state(state: RunState, record: Record, now: float) -> WorkerState:
    if state.ledger.finished(record):
        return "finished"
    if (record.away or record.idle) and now - record.seen <= ABSENT_SECONDS and not state.closed:  # It has no rows.
        return "waiting"
    if not state.ledger.running(record, now):
        return "silent" if record.generation or SILENT_SECONDS < now - record.seen < math.inf else "not_joined"
    if state.closed:
        return "stopped"
    waits = record.held or record.idle or (record.base is None and state.epoch_barrier.holds(record))
    return "waiting" if waits else "running"


def _worker(monitor: Monitor, name: str, record: Record, now: float, slow: bool) -> WorkerStatus:
    state, throughput, loss = monitor.state, monitor.throughputs.get(name), monitor.losses.get(name)
    doing, done, beat = _worker_state(state, record, now), record.progress, record.beat
    session = state.ledger.sessions.get(name)
    heard = max(record.seen, session.renewed) if session else record.seen
    # The ledger moves every worker on as an epoch closes, also one that had no part in it.
    takes_part = (record.generation or done.seq) and not record.away
    return WorkerStatus(
        **{key: value for key, value in vars(done).items() if key in WorkerStatus.__dataclass_fields__},
        worker=name,
        state=doing,
        straggler=slow and doing != "silent",
        failing=record.failed is not None and now - record.failed < FAILING_SECONDS,
        generation=record.generation,
        attempt=record.attempt,
        host=record.host,
        staleness=record.staleness,
        silent_seconds=round(max(now - heard, 0), 3) if heard > -math.inf else None,
        session=session.state(state.clock()) if session else None,  # Not by `now`: it can expire in a closed run too.
        rows_per_second=throughput.rate if throughput else None,
        epochs_done=record.epochs_done if takes_part else throughput.epochs_done if throughput else 0.0,
        loss=loss.value if loss else None,
        steps=beat.steps,
        device=beat.device,
        xla=beat.xla,
        compressed=beat.compressed,
        startup_seconds=beat.startup_seconds,
        train_seconds=beat.train_seconds,
        exchange_seconds=beat.exchange_seconds,
    )
