"""Compute metrics on the executors, and find out how many rows there are to score."""

import functools
import logging
import math
from typing import NamedTuple

import numpy as np

from sparktrain.data.shards import Pieces
from sparktrain.data.signature import Signature
from sparktrain.data.splitting import Split
from sparktrain.errors import DataError
from sparktrain.framework.inference import Tally
from sparktrain.spark.scoring.model_cache import CachedModel
from sparktrain.spark.sources.source import Source

logger = logging.getLogger(__name__)


class Measure(NamedTuple):
    rows: int
    nbytes: int
    skipped: int
    others: int  # The rows that a split leaves to train on.
    pieces: list[np.ndarray] | None  # The rows themselves if they are few, which saves a second pass.


def measure(
    source: Source, signature: Signature, most_bytes: float, *, skip: bool, split: Split | None = None
) -> Measure:
    """Of the valid rows, or of those that `split` holds out."""
    results = source.scan(
        signature, functools.partial(_measure, most_bytes / (source.partitions() or 1), split), skip=skip
    )
    rows, nbytes, skipped, others = (sum(one[at] for one in results) for at in range(4))
    whole = all(one.pieces is not None for one in results)
    return Measure(rows, nbytes, skipped, others, [piece for one in results for piece in one.pieces] if whole else None)


def all_rows(source: Source, signature: Signature, *, skip: bool) -> np.ndarray:
    """The packed rows of an ArraySource."""
    found = measure(source, signature, math.inf, skip=skip)
    check_counts(bool(found.rows), found.skipped, "The data")
    signature.require_whole_batches(found.rows, "the data")
    assert found.pieces
    return np.concatenate(found.pieces, dtype=found.pieces[0].dtype)


def check_counts(any_valid: bool, skipped: int, name: str) -> None:
    if not any_valid:
        raise DataError(f"{name} has no valid rows: all {skipped} were skipped." if skipped else f"{name} has no rows.")
    if skipped:
        logger.warning("%s has %d invalid %s, skipped.", name, skipped, "rows" if skipped > 1 else "row")


def tally(
    signature: Signature, cached: CachedModel, batch_size: int | None, _: int, pieces: Pieces
) -> tuple[Tally | None, int]:
    """One partition's state of the metrics, and its invalid rows. States add up, while results such as AUC do not."""
    total, skipped = None, 0
    for records, invalid in pieces:
        skipped += invalid
        if len(records):
            opened, name = cached.open(), f"{signature} {batch_size}"
            if name not in opened.scorers:
                scorer = opened.model.scorer(signature, batch_size)
                scorer.require_additive(records)
                opened.scorers[name] = scorer
            one = opened.scorers[name].tally(records)
            total = total + one if total else one
    return total, skipped


def _measure(most_bytes: float, split: Split | None, partition: int, pieces: Pieces) -> Measure:
    kept: list[np.ndarray] = []
    rows = nbytes = skipped = others = 0
    for piece, held, invalid in split.flags(partition, pieces) if split else ((one, None, bad) for one, bad in pieces):
        records = piece if held is None else piece[held]
        rows, others, skipped = rows + len(records), others + len(piece) - len(records), skipped + invalid * (not split)
        nbytes += sum(map(len, records)) if records.dtype == object else records.nbytes
        kept = [*kept, records] if nbytes <= most_bytes else []
    return Measure(rows, nbytes, skipped, others, kept if nbytes <= most_bytes else None)
