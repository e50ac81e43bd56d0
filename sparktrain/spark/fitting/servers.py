"""A run's further weight servers, as the tasks of one Spark job. Spark places them, and replaces one that is lost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import TaskContext

from sparktrain.driver import followers
from sparktrain.protocol.sliced_client import Following
from sparktrain.settings import Listen
from sparktrain.spark import failures, python_worker
from sparktrain.worker.attempt import check_reachable
from sparktrain.worker.config import WorkerConfig


@dataclass(frozen=True)
class ServerTask:
    config: WorkerConfig
    ports: range

    def __call__(self, rows: Iterator[Any]) -> Iterator[Any]:
        """For an RDD or a DataFrame with a partition for each. It gives no rows."""
        config, context, leader = self.config, TaskContext.get(), self.config.address
        for _ in rows:  # Spark does not reuse a process that has left some of its input.
            pass
        with failures.reported():
            python_worker.forget_zip_files()
            check_reachable(config)
            attempt, count = context.taskAttemptId() * followers.MOST_DEATHS, config.training.num_servers
            following = Following(leader, context.partitionId() + 1, count, attempt, config.deadlines.retry)
            followers.serve(following, Listen(ports=self.ports, tls=bool(leader.certificate)))
        return iter(())
