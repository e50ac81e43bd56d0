"""A run's state in Prometheus's text format. Users' names appear only as the values of labels."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

import sparktrain
from sparktrain.monitoring.monitor import Histogram
from sparktrain.state.run import RunState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
WORKER_STATES = ("running", "waiting", "finished", "stopped", "silent", "not_joined")

# Name, key in the status, help.
_OF_RUN = (
    ("version", "version", "The version of the weights."),
    ("epochs_closed", "epoch", "The last epoch that every worker has pushed."),
    ("epochs_planned", "epochs", "The epochs that the fit was asked for."),
    ("progress_ratio", "progress", "The share of the planned epochs that is trained."),
    ("elapsed_seconds", "seconds", "The time since the run began."),
    ("remaining_seconds", "seconds_left", "The time for the rest, at the recent pace."),
    ("loss", "loss", "The mean of the running workers' latest losses."),
    ("queue_depth", "queue_depth", "Pushes that are arriving or waiting."),
    ("workers_planned", "workers_planned", "The workers that the run was started for."),
    ("closed", "closed", "1 once the run admits no more pushes."),
)
_OF_WORKER = (
    ("worker_epochs", "epochs_done", "Epochs trained, with the part of the one under way."),
    ("worker_rows_per_second", "rows_per_second", "Recent rows per second of training."),
    ("worker_staleness", "staleness", "The staleness of its last push."),
    ("worker_silent_seconds", "silent_seconds", "The time since it was last heard from."),
    ("worker_straggler", "straggler", "1 if it trains at under two thirds of the median pace."),
)
_OF_TABLE = (
    ("table_rows", "rows", "The rows that the table stores."),
    ("table_bytes", "bytes", "Their memory, with their optimizer state and their index."),
)
_TO_TABLE = (
    ("table_rows_prefetched", "rows_prefetched", "Rows sent out."),
    ("table_rows_pushed", "rows_pushed", "Rows in applied pushes."),
)
_OF_TENSOR = (
    ("tensor_norm", "norm", "The tensor's Euclidean norm."),
    ("tensor_largest", "largest", "The largest magnitude in the tensor."),
    ("tensor_change", "change", "The norm of the tensor's last change."),
)

Samples = Iterable[tuple[dict[str, str], float | None]]


@dataclass
class _Collector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def exposition(state: RunState, status: dict[str, Any], tensors: dict[str, Any]) -> bytes:
    families = [*_gauges(status, tensors), *_counts(state, status), *(_tables(status) if status["tables"] else ())]
    return generate_latest(_Collector(families))


def _gauges(status: dict[str, Any], tensors: dict[str, Any]) -> Iterator[Metric]:
    about = {"run": status["run"], "model": status["model"], "release": sparktrain.__version__}
    yield _gauge("run_info", "Names the run. Always 1.", [(about, 1)])
    for name, key, help_ in _OF_RUN:
        yield _gauge(name, help_, [({}, status[key])])
    yield _gauge("epoch_metric", "The model's metrics in the latest epoch.", _by("name", status["metrics"]))

    workers = status["workers"]
    states = Counter(one["state"] for one in workers)
    yield _gauge("workers", "Workers by state.", _by("state", {name: states[name] for name in WORKER_STATES}))
    places = [({key: one.get(key) or "" for key in ("worker", "host", "device")}, 1) for one in workers]
    yield _gauge("worker_info", "Where a worker runs. Always 1.", places)
    for name, key, help_ in _OF_WORKER:
        yield _gauge(name, help_, _by("worker", {one["worker"]: one[key] for one in workers}))

    for name, key, help_ in _OF_TENSOR:
        yield _gauge(name, help_, [({"tensor": t["name"], "path": t["path"]}, t[key]) for t in tensors["tensors"]])


def _counts(state: RunState, status: dict[str, Any]) -> Iterator[Metric]:
    monitor = state.monitor
    yield from _outcomes("pushes", "Pushes", status["pushes"])
    yield _counter("refusals", "Rejected pushes by error code.", _by("code", monitor.refusals))
    yield _counter("rollbacks", "Returns to the last good weights.", [({}, status["rollbacks"])])
    yield _counter("restores", "Restarts of the server from a checkpoint.", [({}, state.plan.background.restores)])
    yield _counter("checkpoint_failures", "Checkpoints that could not be written.", [({}, monitor.checkpoint_failures)])
    age = None if monitor.checkpoint_written is None else status["seconds"] - monitor.checkpoint_written
    yield _gauge("checkpoint_age_seconds", "The time since the last checkpoint was written.", [({}, age)])
    yield _counter("rows", "Rows trained, by all workers.", [({}, math.floor(monitor.rows))])
    yield _histogram("apply_seconds", "The time to check and merge a push.", monitor.apply_seconds)
    yield _histogram("push_staleness", "How many versions old an applied push's base was.", monitor.staleness)


def _tables(status: dict[str, Any]) -> Iterator[Metric]:
    yield _gauge("table_memory_bytes", "The cap on the memory of all tables.", [({}, status["table_memory"])])
    for family, described in ((_gauge, _OF_TABLE), (_counter, _TO_TABLE)):
        for name, key, help_ in described:
            yield family(name, help_, [({"table": t["table"], "name": t["name"]}, t[key]) for t in status["tables"]])
    yield from _outcomes("row_pushes", "Pushes of rows", status["row_pushes"])


def _outcomes(name: str, what: str, counts: dict[str, int]) -> Iterator[Metric]:
    outcomes = dict(counts)
    clipped = outcomes.pop("clipped")  # They are among those applied, so a sum over outcomes must not see them.
    yield _counter(name, f"{what} by outcome.", _by("outcome", outcomes))
    yield _counter(f"{name}_clipped", f"{what} that were scaled down, and then applied.", [({}, clipped)])


def _by(label: str, values: dict[str, Any]) -> Samples:
    return [({label: key}, value) for key, value in values.items()]


def _gauge(name: str, help_: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"sparktrain_{name}", help_), "", samples)


def _counter(name: str, help_: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"sparktrain_{name}", help_), "_total", samples)


def _filled(family: Metric, suffix: str, samples: Samples) -> Metric:
    """What is not known is left out, which Prometheus tells from zero."""
    for labels, value in samples:
        if value is not None:
            # JSON can bring half a surrogate pair, which UTF-8 cannot hold.
            text = {key: one.encode(errors="backslashreplace").decode() for key, one in labels.items()}
            family.add_sample(family.name + suffix, text, float(value))
    return family


def _histogram(name: str, help_: str, histogram: Histogram) -> Metric:
    bounds = [floatToGoString(bound) for bound in (*histogram.bounds, math.inf)]
    counts = itertools.accumulate(histogram.counts[index] for index in range(len(bounds)))
    buckets = list(zip(bounds, counts, strict=True))
    return HistogramMetricFamily(f"sparktrain_{name}", help_, buckets=buckets, sum_value=histogram.total)
