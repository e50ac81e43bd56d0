"""Brings the state in a checkpoint of any earlier format up to today's. See docs/reference/formats.md."""

from __future__ import annotations

from typing import Any

_ADDED_SINCE_FORMAT_1: dict[str, Any] = {
    "table_seeds": {},
    "table_version": 0,
    "fingerprint": None,
    "finished": None,
    "shards": None,
    "frozen": None,
    "initial_epoch": 0,
    "origin": None,
}


def migrated(state: dict[str, Any], version: int) -> dict[str, Any]:
    state = _ADDED_SINCE_FORMAT_1 | state
    if version < 9:
        for progress in state["progress"].values():
            progress.pop("order_digest", None)
        state["shards"] = state["shards"] or _as_shards(list(state["progress"].values()), state["epoch"])
    return state


def _as_shards(workers: list[dict[str, Any]], closed: int) -> dict[str, Any] | None:
    """Workers could once have rows of their own, each in an order that no shards have.

    This account says how far they had come. Its digest is that of no shards, so their open epochs start again.
    """
    if not (workers := [one for one in workers if one["rows"]]):
        return None
    untrained = {}
    for epoch in range(closed + 1, max(one["epoch"] + bool(one["offset"]) for one in workers) + 1):
        behind = [(number, one) for number, one in enumerate(workers) if one["epoch"] < epoch]
        untrained[epoch] = [[n, one["offset"] * (one["epoch"] == epoch - 1), one["rows"]] for n, one in behind]
    return {"digest": "", "rows": sum(one["rows"] for one in workers), "untrained": untrained}
