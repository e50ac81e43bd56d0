"""What happened in a fit.

A notebook gets the report as plain HTML and SVG, since notebooks that are shared or reopened run no scripts.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, fields
from html import escape
from typing import Any

from sparktrain.monitoring import dashboard, summary
from sparktrain.protocol.replies import from_json
from sparktrain.protocol.status import Event, Status, WorkerStatus
from sparktrain.storage import vanishing

MAX_CHARTS, MAX_WORKERS, MAX_EVENTS = 4, 16, 5
FEW_EPOCHS = 3  # Up to this many make no curve by themselves, so the live loss is drawn with them.
WIDTH, HEIGHT = 340, 200
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 12, 30, HEIGHT - 40
# These read on light and on dark. Text takes the notebook's own colour.
COLOURS = {"training": "#3b7cf5", "validation": "#e8740c", "live": "#7fa3e8"}

Points = list[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """What one worker did in a fit. The times are those of its last attempt."""

    worker: int
    rows: int  # In one epoch. Where workers claim their rows, the mean of what it trained.
    rows_skipped: int
    epochs: int
    host: str | None
    device: str | None = None  # "cpu", or "gpu:0 (its model)"; None if it had nothing to train.
    xla: bool = False
    startup_seconds: float = 0.0  # Receiving rows, importing TensorFlow and building the model.
    train_seconds: float = 0.0
    exchange_seconds: float = 0.0  # Pushing, pulling, and waiting for other workers.
    rows_trained: int = 0  # In all epochs of this fit.
    compressed: bool = False  # Its pushes and pulls were sent in 8 or 4 bits.


@dataclass(frozen=True, kw_only=True)
class Report:
    pushes_applied: int
    pushes_duplicate: int
    pushes_rejected: int
    pushes_clipped: int
    rows_skipped: int
    rollbacks: int
    restores: int  # Times that the server died and came back from a checkpoint.
    seconds: float
    workers: tuple[WorkerReport, ...]
    shortest_round: int | None = None  # In steps, of the rounds that were pushed.
    longest_round: int | None = None
    schedule_steps: str | None = None  # What the learning-rate schedule counted: "run" or "worker".
    _page_data: InitVar[dict[str, Any] | None] = None  # Not a field, so that repr, == and asdict stay small.

    def __post_init__(self, _page_data: dict[str, Any] | None) -> None:
        vars(self)["_page_data"] = _page_data

    def to_html(self, uri: str | os.PathLike[str]) -> None:
        """Write the dashboard, as the run left it, to one file that needs no server and holds no token.

        `uri` is a path, or any URI that `save` takes. A file that is there is replaced atomically.
        """
        vanishing.lasting("to_html", uri).write(
            [dashboard.render(dashboard.to_json(vars(self)["_page_data"])).encode()]
        )

    def _repr_html_(self) -> str:
        data = vars(self)["_page_data"]
        status = from_json(Status, data["status"])
        reason = status.ending and status.ending.reason
        parts = [
            f"<p><b>{escape(status.model)}</b>: {status.phase} after {status.seconds:,.0f} s, with "
            f"{summary.position(status)}.<br>{' '.join(_facts(status, data['about']['restores']))}</p>",
            f'<pre style="white-space:pre-wrap">{escape(reason)}</pre>' if reason else "",
            *_charts(data["history"], data["curve"], status.initial_epoch),
            _workers_table(status),
            _events_table(status.events),
        ]
        return f"<div>{''.join(parts)}</div>".encode(errors="backslashreplace").decode()


def report_from(page_data: dict[str, Any], *, restores: int, seconds: float) -> Report:
    status = from_json(Status, page_data["status"])
    workers = [_worker(one) for one in status.workers if one.worker.isdecimal()]
    return Report(
        **{f"pushes_{name}": count for name, count in vars(status.pushes).items()},
        rows_skipped=sum(worker.rows_skipped for worker in workers),
        rollbacks=status.rollbacks,
        restores=restores,
        seconds=seconds,
        workers=tuple(sorted(workers, key=lambda worker: worker.worker)),
        shortest_round=status.shortest_round,
        longest_round=status.longest_round,
        schedule_steps=status.schedule_steps,
        _page_data=page_data,
    )


def _worker(status: WorkerStatus) -> WorkerReport:
    values: dict[str, Any] = dict(vars(status), worker=int(status.worker), rows=status.rows or 0)
    values["epochs"] = min(status.epoch, int(status.epochs_done))
    return WorkerReport(**{field.name: values[field.name] for field in fields(WorkerReport)})


def _facts(status: Status, restores: int) -> Iterator[str]:
    yield f"Pushes: {', '.join(summary.pushes(status))}."
    if restores:
        yield f"Restores: {restores:,}."
    if status.longest_round:
        yield f"Rounds: {summary.round_lengths(status.shortest_round, status.longest_round)}."
    if status.schedule_steps:
        yield f"The schedule counted the {status.schedule_steps}'s steps."


def _workers_table(status: Status) -> str:
    rows = [
        (
            *(one.worker, state, one.host, one.device, one.rows, one.rows_trained, one.rows_skipped),
            *(None if epochs is None else f"{epochs:,.1f}", one.rows_per_second),
            *(f"{seconds:,.1f} s" for seconds in (one.startup_seconds, one.train_seconds, one.exchange_seconds)),
        )
        for one, state, epochs in summary.workers(status)[:MAX_WORKERS]
    ]
    titles = ["Worker", "State", "Host", "Device", "Rows", "Trained", "Skipped", "Epoch", "Rows/s"]
    titles += ["Start-up", "Training", "Exchange"]
    return _html_table(titles, rows, len(status.workers) - len(rows), "workers")


def _events_table(events: Sequence[Event]) -> str:
    rows = [(f"{one.seconds:,.0f} s", one.kind, one.worker, one.message) for one in events[-MAX_EVENTS:]]
    return _html_table(("At", "Event", "Worker", "Reason"), rows, len(events) - len(rows), "events")


def _html_table(titles: Iterable[str], rows: Sequence[Iterable[Any]], more: int, what: str) -> str:
    def cell(value: Any) -> str:
        return f"{value:,.0f}" if isinstance(value, int | float) else escape(value or "")

    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell(value)}</td>' for value in row)}</tr>" for row in rows)
    rest = f"<p>{more:,} more {what} are in <code>report.to_html(uri)</code>.</p>" if more else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}" if rows else ""


def _charts(history: Mapping[str, Any], curve: Sequence[Sequence[float]], initial_epoch: int) -> list[str]:
    def points(name: str) -> Points:
        pairs = zip(history["epoch"], history["metrics"].get(name, ()), strict=False)
        return [(initial_epoch + epoch, value) for epoch, value in pairs if value is not None and math.isfinite(value)]

    names = list(dict.fromkeys(name.removeprefix("val_") for name in history["metrics"]))[:MAX_CHARTS]
    lines = {name: {"training": points(name), "validation": points(f"val_{name}")} for name in names}
    if len(history["epoch"]) <= FEW_EPOCHS and len(curve) > 2:
        lines["loss"] = {"live": [(initial_epoch + epoch, loss) for epoch, loss in curve], **lines.get("loss", {})}
    return [_chart(name, both) for name, both in lines.items() if any(both.values())]


def _chart(name: str, lines: Mapping[str, Points]) -> str:
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)

    def pixel(epoch: float, value: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * _share(epoch, xs), BOTTOM - (BOTTOM - TOP) * _share(value, ys)

    def text(x: float, y: float, words: str, more: str) -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" {more}>{escape(words)}</text>'

    parts = [text(LEFT, 16, name, 'font-size="13" font-weight="600"')]
    for value in sorted({min(ys), min(ys) / 2 + max(ys) / 2, max(ys)}):
        y = pixel(xs[0], value)[1]
        parts.append(f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="currentColor" opacity=".15"/>')
        parts.append(text(LEFT - 6, y + 4, f"{value:.3g}", 'text-anchor="end" opacity=".7"'))
    for epoch, anchor in {min(xs): "start", max(xs): "end"}.items():
        x = pixel(epoch, ys[0])[0]
        parts.append(text(x, BOTTOM + 16, f"epoch {round(epoch, 2):g}", f'text-anchor="{anchor}" opacity=".7"'))
    drawn = {label: line for label, line in lines.items() if line}
    for index, (label, line) in enumerate(drawn.items()):
        path = " ".join("{:.1f},{:.1f}".format(*pixel(*point)) for point in line)
        (x, y), colour = pixel(*line[-1]), COLOURS[label]
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>')
        left = LEFT + 130 * index if len(drawn) < 3 else 8 + 105 * index
        parts.append(text(left, HEIGHT - 6, f"{label} {line[-1][1]:.4g}", f'fill="{colour}"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'role="img" fill="currentColor" font-family="sans-serif" font-size="11">{"".join(parts)}</svg>'
    )


def _share(value: float, values: Sequence[float]) -> float:
    low, high = min(values), max(values)
    return (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5  # Halves cannot overflow.
