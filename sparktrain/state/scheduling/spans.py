"""Spans of rows. An epoch takes each shard's rows in an order that every worker can work out, so a span names rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    shard: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


Parts = dict[str, list[Span]]  # By worker.


def rows_in(spans: Iterable[Span]) -> int:
    return sum(stop - start for _, start, stop in spans)


def whole(sizes: Sequence[int], first: int = 0) -> list[Span]:
    """All rows of shards of these sizes, which are numbered from `first`."""
    return [Span(shard, 0, size) for shard, size in enumerate(sizes, first) if size]


def cut(spans: Sequence[Span], rows: int) -> tuple[list[Span], list[Span]]:
    """The first `rows` rows, and the others."""
    for at, (shard, start, stop) in enumerate(spans):
        if rows < stop - start:
            head = [Span(shard, start, start + rows)] if rows else []
            return [*spans[:at], *head], [Span(shard, start + rows, stop), *spans[at + 1 :]]
        rows -= stop - start
    return list(spans), []


def divide(spans: Iterable[Span], weights: Mapping[str, float]) -> Parts:
    """Each worker gets neighbouring shards, which Spark stores together, so it has few partitions to read."""
    rest, parts, weight_left = sorted(spans), {}, sum(weights.values())
    rows_left = rows_in(rest)
    for number, (name, weight) in enumerate(weights.items(), 1):
        rows = rows_left if number == len(weights) else round(rows_left * weight / weight_left)
        parts[name], rest = cut(rest, rows)
        rows_left, weight_left = rows_left - rows, weight_left - weight
    return parts


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same rows, in as few spans as they can be."""
    found: list[Span] = []
    for span in sorted(spans):
        if found and (found[-1].shard, found[-1].stop) == (span.shard, span.start):
            span = span._replace(start=found.pop().start)
        found.append(span)
    return found
