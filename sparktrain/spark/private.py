"""The private parts of PySpark and of Spark's JVM that running jobs takes. Check these against each new Spark."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, cast

from pyspark import RDD
from pyspark.serializers import NoOpSerializer


def binary_column(frame: Any) -> RDD:
    """A DataFrame of one binary column as an RDD of its values, with no pickling. It runs the DataFrame's shuffles."""
    context = frame.sparkSession.sparkContext
    values = getattr(frame._jdf, "as")(context._jvm.org.apache.spark.sql.Encoders.BINARY())
    return RDD(values.javaRDD(), cast(Any, _SqlWorkers(context)), NoOpSerializer())


class _SqlWorkers:
    """A SparkContext whose tasks run in the Python processes that DataFrames' functions have started and warmed up.

    Spark keeps a pool of processes for each set of environment variables, and by default theirs differs in just one.
    """

    def __init__(self, context: Any) -> None:
        self._context, self.environment = context, {**context.environment, "SPARK_SIMPLIFIED_TRACEBACK": "1"}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def pruned(rdd: Any, partitions: Iterable[int]) -> RDD:
    jvm, whole = rdd.ctx._jvm, rdd._jrdd
    wanted = jvm.PythonUtils.toSeq(sorted(partitions)).toSet()
    java = whole.wrapRDD(jvm.org.apache.spark.rdd.PartitionPruningRDD.create(whole.rdd(), wanted))
    return RDD(java, rdd.ctx, rdd._jrdd_deserializer)


def in_each_partition(anchors: Any, rdd: Any, partitions: Collection[int]) -> RDD:
    """For each partition of `anchors`, all of these `partitions`. Its task prefers the executor that has the anchor."""
    one = pruned(rdd, partitions)._jrdd.coalesce(1) if partitions else rdd.ctx.parallelize([], 1)._jrdd
    # With ids added and dropped, it has no preferred host of its own, which would come before the anchor's.
    return RDD(anchors._jrdd.cartesian(one.zipWithUniqueId().keys()).values(), rdd.ctx, rdd._jrdd_deserializer)


def count_in_jvm(rdd: Any) -> int:
    """It computes every partition, and starts no Python for that."""
    return rdd._jrdd.count()


def remove_last_shuffle(rdd: Any) -> None:
    """PySpark's `cleanShuffleDependencies` would remove those of the user's data too."""
    scala = rdd._jrdd.rdd()
    while not (dependencies := scala.dependencies()).isEmpty():
        if (first := dependencies.head()).getClass().getSimpleName() == "ShuffleDependency":
            return scala.context().cleaner().get().doCleanupShuffle(first.shuffleId(), True)
        scala = first.rdd()
