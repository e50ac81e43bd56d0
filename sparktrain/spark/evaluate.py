"""Compute metrics on the executors, and collect validation rows on the driver."""

from __future__ import annotations

import functools
import logging
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.errors import DataError
from sparktrain.spark.model_cache import CachedModel
from sparktrain.spark.partitioning import Pieces
from sparktrain.spark.sources import Source

if TYPE_CHECKING:
    from sparktrain.model.scoring import Tally

logger = logging.getLogger(__name__)

VALIDATION_ROWS = 100_000
VALIDATION_BYTES = 256 << 20


def tally(source: Source, signature: Signature, cached: CachedModel, batch_size: int | None, *, skip: bool) -> Tally:
    """Each partition sends back the state of the metrics. Those add up, where their results, such as AUC, do not."""
    work = functools.partial(_tally, signature, cached, batch_size)
    results = source.scan(signature, work, skip=skip)
    tallies = [one for one, _ in results if one]
    _check_counts(bool(tallies), sum(skipped for _, skipped in results), "The data")
    return functools.reduce(operator.add, tallies)


def all_rows(source: Source, signature: Signature, *, skip: bool) -> np.ndarray:
    """The packed rows of an ArraySource."""
    ((pieces, skipped),) = source.scan(signature, functools.partial(_take, 1.0, 0), skip=skip)
    _check_counts(any(map(len, pieces)), skipped, "The data")
    signature.require_whole_batches(sum(map(len, pieces)), "the data")
    return np.concatenate(pieces, dtype=pieces[0].dtype)


def validation_rows(source: Source, signature: Signature, seed: int, *, skip: bool) -> np.ndarray:
    """Training holds every task slot, so the driver validates: on all rows, or a random part of many."""
    partitions = source.partitions() or 1
    results = source.scan(
        signature, functools.partial(_measure, VALIDATION_ROWS / partitions, VALIDATION_BYTES / partitions), skip=skip
    )
    kept, rows, size, skipped = zip(*results, strict=True) if results else [()] * 4
    _check_counts(bool(sum(rows)), sum(skipped), "The validation data")
    signature.require_whole_batches(sum(rows), "the validation data")
    if any(pieces is None for pieces in kept):
        share = min(1.0, VALIDATION_ROWS / sum(rows), VALIDATION_BYTES / sum(size))
        if share < 1 and signature.stateful:
            raise DataError(
                f"The driver validates on {int(share * sum(rows))} of these rows at most, and the stateful layer "
                f"{signature.stateful!r} cannot take a random part of the {sum(rows)}.\nPass fewer validation rows."
            )
        kept = tuple(pieces for pieces, _ in source.scan(signature, functools.partial(_take, share, seed), skip=skip))
    pieces = [piece for some in kept for piece in some]
    records = np.concatenate(pieces, dtype=pieces[0].dtype)
    records = records[: len(records) - len(records) % (signature.batch_size or 1)]
    if len(records) < sum(rows):
        logger.warning(
            "Validating on a random %d of the %d validation rows; evaluate takes all.", len(records), sum(rows)
        )
    return records


def _check_counts(any_valid: bool, skipped: int, name: str) -> None:
    if not any_valid:
        raise DataError(f"{name} has no valid rows: all {skipped} were skipped." if skipped else f"{name} has no rows.")
    if skipped:
        logger.warning("%s has %d invalid %s, skipped.", name, skipped, "rows" if skipped > 1 else "row")


def _tally(
    signature: Signature, cached: CachedModel, batch_size: int | None, _: int, pieces: Pieces
) -> tuple[Any, int]:
    total, skipped = None, 0
    for records, invalid in pieces:
        skipped += invalid
        if len(records):
            opened, name = cached.open(), f"{signature} {batch_size}"
            from sparktrain.model.scoring import Scorer  # It imports Keras, which must wait for the device.

            if name not in opened.scorers:
                scorer = Scorer(opened.model, opened.feeder(signature), batch_size)
                scorer.require_additive(records)
                opened.scorers[name] = scorer
            one = opened.scorers[name].tally(records)
            total = total + one if total else one
    return total, skipped


def _measure(
    most_rows: float, most_bytes: float, _: int, pieces: Pieces
) -> tuple[list[np.ndarray] | None, int, int, int]:
    """(records, rows, bytes, rows skipped). The records, which save a second pass, are None if over the limits."""
    kept: list[np.ndarray] | None = []
    rows = size = skipped = 0
    for records, invalid in pieces:
        rows, skipped = rows + len(records), skipped + invalid
        size += sum(map(len, records)) if records.dtype == object else records.nbytes
        within = rows <= most_rows and size <= most_bytes
        kept = [*kept, records] if within and kept is not None else None
    return kept, rows, size, skipped


def _take(share: float, seed: int, partition: int, pieces: Pieces) -> tuple[list[np.ndarray], int]:
    rng, kept, skipped = np.random.default_rng((seed, partition)), [], 0
    for records, invalid in pieces:
        kept.append(records if share == 1 else records[rng.random(len(records)) < share])
        skipped += invalid
    return kept, skipped
