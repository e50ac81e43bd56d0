"""All that reaches into PySpark's private attributes. Check this file against each new Spark.

It imports PySpark only where it must, since processes with no Spark ask it whether there is one.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from pyspark import RDD


def active_context() -> Any:
    """The SparkContext that is running, or None."""
    context = _of_context_class("_active_spark_context")
    return context if context is not None and java_context(context) is not None else None


def jvm() -> Any:
    """None if it has not been started."""
    return _of_context_class("_jvm")


def gateway() -> Any:
    """Py4J's. It starts the JVM if need be, with no SparkContext."""
    from pyspark import SparkContext

    SparkContext._ensure_initialized()
    return SparkContext._gateway


def _of_context_class(name: str) -> Any:
    return getattr(getattr(sys.modules.get("pyspark"), "SparkContext", None), name, None)


def java_context(context: Any) -> Any:
    """None once the context is stopped."""
    return context._jsc


def session_of(context: Any) -> Any:
    """Python's session on this context, or None. The JVM's active session may be another thread's."""
    from pyspark.sql import SparkSession

    session = SparkSession._activeSession or SparkSession._instantiatedSession
    return session if getattr(session, "_sc", None) is context else None


def hadoop_configuration(session: Any) -> Any:
    """With the session's settings, as Spark's own readers and writers have it. None under Spark Connect."""
    java = getattr(session, "__dict__", {}).get("_jsparkSession")
    return None if java is None else java.sessionState().newHadoopConf()


def served_folder(context: Any) -> Path:
    """A new folder for files that Spark serves to executors. Spark removes it when the context stops."""
    return Path(tempfile.mkdtemp(dir=context._temp_dir))


def parts_of(broadcast: Any) -> tuple[Path, Any]:
    """A broadcast's file on the driver, and its handle in the JVM."""
    return Path(broadcast._path), broadcast._jbroadcast


def binary_column(frame: Any) -> RDD:
    """A DataFrame of one binary column as an RDD of its values, with no pickling. It runs the DataFrame's shuffles."""
    from pyspark import RDD
    from pyspark.serializers import NoOpSerializer

    context: Any = _SqlWorkers(frame.sparkSession.sparkContext)
    values = getattr(frame._jdf, "as")(jvm().org.apache.spark.sql.Encoders.BINARY())
    return RDD(values.javaRDD(), context, NoOpSerializer())


class Scan(NamedTuple):
    partitions: int
    first_bytes: int  # Of the first partition, which has the largest files.
    first_file: str
    columns: dict[int, str]  # By position, the expressions that are just a column of Parquet files on a mounted disk.


def file_scan(frame: Any, expressions: list[Any]) -> Scan | None:
    """None unless the rows come from files, through no more than filters and projections."""
    query = frame.select(expressions)._jdf.queryExecution()
    top = scan = query.sparkPlan()
    while _kind(scan) in ("ProjectExec", "FilterExec"):
        scan = scan.child()
    if (_kind(top), _kind(scan)) != ("ProjectExec", "FileSourceScanExec") or scan.bucketedScan():
        return None
    if query.optimizedPlan().subqueriesAll().nonEmpty() or not (partitions := scan.inputRDD().partitions()):
        return None
    files = list(partitions[0].files())
    found = Scan(len(partitions), sum(one.length() for one in files), files[0].toPath().toUri().toString(), {})
    if not _is_plain_local_parquet(frame, scan):
        return found
    stored = {one.exprId().id(): one.name() for one in _items(scan.output().take(scan.requiredSchema().size()))}
    selected = [one.child() if _kind(one) == "Alias" else one for one in _items(top.projectList())]
    ids = {at: one.exprId().id() for at, one in enumerate(selected) if _kind(one) == "AttributeReference"}
    return found._replace(columns={at: stored[one] for at, one in ids.items() if one in stored})


def _is_plain_local_parquet(frame: Any, scan: Any) -> bool:
    relation, index, conf = scan.relation(), scan.relation().location(), frame.sparkSession.conf
    # With these or with a column's default, Spark gives other values than a file has under the column's name.
    settings = ["spark.sql.files.ignoreCorruptFiles", "spark.sql.parquet.fieldId.read.enabled"]
    return (
        (_kind(relation.fileFormat()), _kind(index)) == ("ParquetFileFormat", "InMemoryFileIndex")
        and all(root.startswith("file:") for root in index.rootPaths().mkString("\0").split("\0"))
        and not relation.options().contains("ignoreCorruptFiles")
        and all(conf.get(one).lower() == "false" for one in settings)
        and "EXISTS_DEFAULT" not in scan.requiredSchema().json()
        # A view hides the column that tells a row's file, as does one of the user's with its name.
        and frame._jdf.queryExecution().analyzed().metadataOutput().mkString().startswith("_metadata#")
        and "_metadata" not in map(str.lower, frame.columns)
    )


def _kind(java: Any) -> str:
    return java.getClass().getSimpleName()


def _items(sequence: Any) -> list[Any]:
    return list(map(sequence.apply, range(sequence.size())))


class _SqlWorkers:
    """A SparkContext whose tasks run in the Python processes that DataFrames' functions have started and warmed up.

    Spark keeps a pool of processes for each set of environment variables, and by default theirs differs in just one.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def environment(self) -> dict[str, str]:
        return {**self._context.environment, "SPARK_SIMPLIFIED_TRACEBACK": "1"}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def pruned(rdd: Any, partitions: Iterable[int]) -> RDD:
    whole, wanted = rdd._jrdd, jvm().PythonUtils.toSeq(sorted(partitions)).toSet()
    return _like(rdd, whole.wrapRDD(jvm().org.apache.spark.rdd.PartitionPruningRDD.create(whole.rdd(), wanted)))


def in_each_partition(anchors: Any, rdd: Any, partitions: Collection[int]) -> RDD:
    """For each partition of `anchors`, all of these `partitions`. Its task prefers the executor that has the anchor."""
    one = pruned(rdd, partitions)._jrdd.coalesce(1) if partitions else rdd.ctx.parallelize([], 1)._jrdd
    # With ids added and dropped, it has no preferred host of its own, which would come before the anchor's.
    return _like(rdd, anchors._jrdd.cartesian(one.zipWithUniqueId().keys()).values())


def on_hosts(context: Any, hosts: Iterable[str]) -> RDD:
    """An RDD with a partition for each host, whose task prefers to run there."""
    java = jvm()
    to_seq = java.PythonUtils.toSeq
    items = to_seq([java.scala.Tuple2(host.encode(), to_seq([host])) for host in hosts])
    return _like(context.emptyRDD(), context._jsc.sc().makeRDD(items, java.scala.reflect.ClassTag.AnyRef()).toJavaRDD())


def _like(rdd: Any, java: Any) -> RDD:
    from pyspark import RDD

    return RDD(java, rdd.ctx, rdd._jrdd_deserializer)


def last_records(
    rdd: Any, partitions: Sequence[int], task: Callable[[Iterator[Any]], Iterator[Any]], serializer: Any
) -> list[bytes]:
    """Run `task` on some partitions, and return for each the last record that `serializer` has written for it."""
    mapped, wanted = rdd.mapPartitions(task), gateway().new_array(jvm().int, len(partitions))
    mapped._jrdd_deserializer, wanted[:] = serializer, partitions
    return [bytes(records[-1]) for records in mapped._jrdd.collectPartitions(wanted)]


def idle_seconds(context: Any) -> int:
    """After which Spark takes a silent Python for idle; 0 if it never does."""
    return context._jsc.sc().conf().getTimeAsSeconds("spark.python.worker.idleTimeoutSeconds", "0")


def count_in_jvm(rdd: Any) -> int:
    """It computes every partition, and starts no Python for that."""
    return rdd._jrdd.count()


def remove_last_shuffle(rdd: Any) -> None:
    """PySpark's `cleanShuffleDependencies` would remove those of the user's data too.

    It does not wait for the executors, since one that has lost power never answers.
    """
    scala = rdd._jrdd.rdd()
    while not (dependencies := scala.dependencies()).isEmpty():
        if _kind(first := dependencies.head()) == "ShuffleDependency":
            return scala.context().cleaner().get().doCleanupShuffle(first.shuffleId(), False)
        scala = first.rdd()


def task_slots(context: Any) -> int:
    """Of the executors that get tasks. It allows for spark.task.cpus and for GPUs."""
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().resourceProfileFromId(0)))


class Executors:
    """Which of the running context's executors get tasks. Local mode has none, and neither has a Spark Connect client.

    One that is excluded stays alive, and still serves its shuffle files and cached rows.
    """

    def __init__(self) -> None:
        self._excluded: list[tuple[Any, str]] = []

    def usable(self) -> set[str]:
        if not (context := active_context()) or context._jsc.isLocal():
            return set()
        backend = context._jsc.sc().schedulerBackend()
        return set(filter(backend.isExecutorActive, backend.getExecutorIds().mkString(" ").split()))

    def is_excluded(self, executor: str) -> bool:
        return _decommissioning().contains(executor)

    def exclude(self, executor: str) -> None:
        """Spark offers no task to an executor that is listed for decommissioning. The listing does nothing else."""
        scheduler, listed = jvm().org.apache.spark.scheduler, _decommissioning()
        self._excluded.append((listed, executor))
        listed.update(
            executor, scheduler.ExecutorDecommissionInfo("excluded by sparktrain", jvm().scala.Option.empty())
        )

    def readmit(self) -> None:
        """Undo every `exclude` of this object."""
        while self._excluded:
            listed, executor = self._excluded.pop()
            with contextlib.suppress(Exception):  # The JVM may be gone.
                listed.remove(executor)


def _decommissioning() -> Any:
    return active_context()._jsc.sc().schedulerBackend().executorsPendingDecommission()


def send_no_replicas_to(context: Any, executor: str) -> None:
    """This cannot be undone."""
    scheduler = context._jsc.sc().dagScheduler()  # Py4J can call no method of SparkEnv, which has the same master.
    (field := scheduler.getClass().getDeclaredField("blockManagerMaster")).setAccessible(True)
    field.get(scheduler).decommissionBlockManagers(jvm().PythonUtils.toSeq([executor]))


def most_tries(context: Any) -> int:
    return context._jsc.sc().taskScheduler().maxTaskFailures()


class Task(NamedTuple):
    partition: int
    tries: int  # With this one.
    place: tuple[str, str]  # Its host and its executor.
    error: str


def tasks_of(context: Any, tag: str, state: Literal["FAILED", "SUCCESS"], most: int) -> list[Task]:
    """Of each stage of the last few jobs with this tag, the tasks in that state that have had the most tries."""
    scala, tracker, found = context._jsc.sc(), context.statusTracker(), []
    scala.listenerBus().waitUntilEmpty(60_000)  # The status lags behind the scheduler.
    jobs = filter(None, map(tracker.getJobInfo, sorted(scala.statusTracker().getJobIdsForTag(tag))[-8:]))
    stages = {stage for job in jobs for stage in job.stageIds}
    by_attempt, states = jvm().scala.Some("att"), [jvm().org.apache.spark.status.api.v1.TaskStatus.valueOf(state)]
    for stage in filter(None, map(tracker.getStageInfo, stages)):
        tasks = scala.statusStore().taskList(stage.stageId, stage.currentAttemptId, 0, most, by_attempt, False, states)
        for task in _items(tasks):
            error = task.errorMessage().get() if task.errorMessage().isDefined() else ""
            found.append(Task(task.index(), task.attempt() + 1, (task.host(), task.executorId()), error))
    return found
