"""A run's state in Prometheus's text format. Users' names appear only as the values of labels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

import sparktrain
from sparktrain.monitoring.monitor import Histogram, Monitor
from sparktrain.protocol.replies import TensorsReply, TensorStatus
from sparktrain.protocol.status import PushCounts, ServerStatus, Status, WorkerState, WorkerStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Gauges that are fields of a reply, by their names here and there.
_OF_RUN = {
    "epochs_closed": "epoch",
    "epochs_planned": "epochs",
    "progress_ratio": "progress",
    "elapsed_seconds": "seconds",
    "remaining_seconds": "seconds_left",
    **{key: key for key in ("version", "loss", "queue_depth", "workers_planned", "closed")},
}
_OF_WORKER = {
    "worker_epochs": "epochs_done",
    **{f"worker_{key}": key for key in ("rows_per_second", "rows_trained", "staleness", "silent_seconds", "straggler")},
}
_OF_TENSOR = {f"tensor_{key}": key for key in ("norm", "largest", "change")}
_OF_SERVER = {f"server_{key}": key for key in ("load", "weight_bytes", "memory_bytes")}
_FIELDS = {one: get_type_hints(one, include_extras=True) for one in (Status, WorkerStatus, TensorStatus, ServerStatus)}

Samples = list[tuple[dict[str, str], float | None]] | float | None  # By labels, or one with none.


def exposition(monitor: Monitor, status: Status, tensors: TensorsReply, more: Iterable[Metric]) -> bytes:
    families = [*_gauges(status, tensors), *_counts(monitor, status), *more]
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _gauges(status: Status, tensors: TensorsReply) -> Iterator[Metric]:
    about = {"run": status.run, "model": status.model, "release": sparktrain.__version__}
    yield gauge("run_info", "Names the run. Always 1.", [(about, 1)])
    yield from _field_gauges(Status, _OF_RUN, [({}, status)])
    yield gauge("epoch_metric", "The model's metrics in the latest epoch.", _by("name", status.metrics))

    yield gauge("workers", "Workers by state.", _by("state", {one: status.count(one) for one in get_args(WorkerState)}))
    labels = [{"worker": one.worker, "host": one.host or "", "device": one.device or ""} for one in status.workers]
    yield gauge("worker_info", "Where a worker runs. Always 1.", [(one, 1) for one in labels])
    yield from _field_gauges(WorkerStatus, _OF_WORKER, [({"worker": one.worker}, one) for one in status.workers])
    by_server = [({"server": str(one.server)}, one) for one in status.servers]
    yield from _field_gauges(ServerStatus, _OF_SERVER, by_server)
    for key in ("cpu_seconds", "received_bytes", "sent_bytes"):
        help_ = get_args(_FIELDS[ServerStatus][key])[1]
        yield counter(f"server_{key}", help_, [(labels, getattr(one, key)) for labels, one in by_server])
    by_tensor = [({"tensor": one.name, "path": one.path}, one) for one in tensors.tensors]
    yield from _field_gauges(TensorStatus, _OF_TENSOR, by_tensor)


def _field_gauges(kind: Any, keys: Mapping[str, str], items: Sequence[tuple[dict[str, str], Any]]) -> Iterator[Metric]:
    """A gauge for each field, which that field's annotation describes. `items` come with their labels."""
    for name, key in keys.items():
        yield gauge(name, get_args(_FIELDS[kind][key])[1], [(labels, getattr(one, key)) for labels, one in items])


def _counts(monitor: Monitor, status: Status) -> Iterator[Metric]:
    yield from push_counters("pushes", "Pushes", status.pushes)
    yield counter("refusals", "Rejected pushes by error code.", _by("code", monitor.refusals))
    yield counter("rollbacks", "Returns to the last good weights.", status.rollbacks)
    yield counter("restores", "Restarts of the server from a checkpoint.", monitor.state.plan.background.restores)
    yield counter("checkpoint_failures", "Checkpoints that could not be written.", monitor.checkpoint_failures)
    age = None if monitor.checkpoint_written is None else status.seconds - monitor.checkpoint_written
    yield gauge("checkpoint_age_seconds", "The time since the last checkpoint was written.", age)
    yield counter("rows", "Rows trained, by all workers.", math.floor(monitor.rows))
    yield _histogram("apply_seconds", "The time to check and merge a push.", monitor.apply_seconds)
    yield _histogram("push_staleness", "How many versions old an applied push's base was.", monitor.staleness)


def push_counters(name: str, what: str, counts: PushCounts) -> Iterator[Metric]:
    outcomes = asdict(counts)
    clipped = outcomes.pop("clipped")  # They are among those applied, so a sum over outcomes must not see them.
    yield counter(name, f"{what} by outcome.", _by("outcome", outcomes))
    yield counter(f"{name}_clipped", f"{what} that were scaled down, and then applied.", clipped)


def gauge(name: str, help_: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"sparktrain_{name}", help_), "", samples)


def counter(name: str, help_: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"sparktrain_{name}", help_), "_total", samples)


def _by(label: str, values: Mapping[str, float | None]) -> Samples:
    return [({label: key}, value) for key, value in values.items()]


def _filled(family: Metric, suffix: str, samples: Samples) -> Metric:
    """A family with its samples. An unknown value is left out, which Prometheus tells from zero."""
    for labels, value in samples if isinstance(samples, list) else [({}, samples)]:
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
