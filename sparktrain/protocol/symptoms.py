"""What a server's status says about the health of its run."""

from __future__ import annotations

from typing import Any

from sparktrain.errors import DivergenceError, ServerError, SparkTrainError
from sparktrain.state.plan import Plan


def failure(status: dict[str, Any]) -> SparkTrainError:
    if status["failure_code"] == "tables_full":
        return ServerError(f"{status['failure']}.\nRaise table_memory, or hash the ids into fewer rows.")
    return DivergenceError(
        f"{status['failure']}.\nLower rates and rolling back did not help. Look for huge values in "
        "the data, a loss that takes the log of zero or divides by it, or too high a learning rate."
    )


def all_finished(status: dict[str, Any], plan: Plan) -> bool:
    return plan.epochs is not None and sum(one["state"] == "finished" for one in status["workers"]) >= plan.workers


def changes(status: dict[str, Any]) -> int:
    """What `Snapshot.changes` would be for a snapshot of this moment."""
    return status["version"] + status["table_version"]


def rows_suspect(status: dict[str, Any] | None) -> bool:
    """Rows have no last good version. While a worker fails on them, a copy could take the place of a sound one."""
    if not (status and any(table["trainable"] for table in status["tables"])):
        return False
    return status["failure_code"] == "diverged" or any(one["failing"] for one in status["workers"])


def is_waiting(status: dict[str, Any] | None) -> bool:
    return status is not None and any(one["state"] == "waiting" for one in status["workers"])


def preparing(status: dict[str, Any], tasks: int) -> bool:
    """Whether rows are on their way to workers. The task of a worker that has gone silent is no sign of that."""
    states = [one["state"] for one in status["workers"]]
    return "running" not in states and "waiting" not in states and tasks > states.count("silent")


def idle_message(status: dict[str, Any], workers: int, seconds: float) -> str:
    stuck = [f"{one['worker']} on {one['host']}" for one in status["workers"] if one["state"] in ("running", "silent")]
    joined = sum(one["state"] != "not_joined" for one in status["workers"])
    if stuck:
        cause = f"no step was trained by worker {', '.join(stuck[:5])}. Look at its executor's log"
    else:
        cause = f"{joined} of {workers} workers have started. Check that the cluster has room for the rest"
    return f"Nothing has moved for {seconds:g} s: {cause}.\nIf this much is normal, raise SPARKTRAIN_IDLE_SECONDS."
