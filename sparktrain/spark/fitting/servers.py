"""A run's further weight servers, as the tasks of one Spark job. Spark places them, and replaces one that is lost."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark import TaskContext

from sparktrain.advice import Argument, marked
from sparktrain.driver import followers
from sparktrain.errors import SettingError
from sparktrain.protocol.sliced_client import Following
from sparktrain.settings import Listen
from sparktrain.spark import failures
from sparktrain.spark.fitting.tasks import require_packages
from sparktrain.worker.attempt import check_reachable
from sparktrain.worker.config import WorkerConfig

_reserved: Counter[int] = Counter()  # By session, the task slots of the servers of this process's fits.
_released = threading.Condition()


def require_ports(ports: range, servers: int) -> None:
    if ports[0] and len(ports) < servers:
        raise SettingError(
            *marked("With `num_servers`, servers may share a host, so `port` must be a range"),
            f' with a port for each, such as "{ports[0]}-{ports[0] + servers - 1}".',
        )


@contextlib.contextmanager
def slots_reserved(session: Any, tasks: int, slots: int, check: Callable[[], None]) -> Iterator[None]:
    """Waits for other fits to end while their servers and these would leave no slot for any worker."""
    if tasks >= slots:
        raise SettingError(
            Argument("num_servers"),
            f"={tasks + 1} needs {tasks + 1} task slots: one for each server but the driver's, and one for a "
            f"worker. The cluster has {slots}.\nUse fewer servers, or add executors.",
        )
    with _released:
        while _reserved[id(session)] + tasks >= slots:
            _released.wait(0.5)
            check()
        _reserved[id(session)] += tasks
    try:
        yield
    finally:
        with _released:
            _reserved[id(session)] -= tasks
            _released.notify_all()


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
            require_packages(["flask", "gevent", "gunicorn", "msgspec", *["cryptography"] * bool(leader.certificate)])
            check_reachable(config)
            attempt, count = context.taskAttemptId() * followers.MOST_DEATHS, config.training.num_servers
            following = Following(leader, context.partitionId() + 1, count, attempt, config.deadlines.retry)
            followers.serve(following, Listen(ports=self.ports, tls=bool(leader.certificate)))
        return iter(())
