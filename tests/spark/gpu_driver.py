"""Tasks that claim a GPU, on a real executor with stand-ins for its GPUs. Writes what each saw to seen.json."""

import json
import os
import time
from pathlib import Path

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession

from sparktrain.model import devices as frameworks
from sparktrain.spark import devices
from sparktrain.worker import device, gpus
from tests.support.gpus import Cuda

FOLDER = Path.cwd()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def claim(job, together, wanted="auto"):
    """Returns once that many tasks of the job have their device."""
    frameworks.FRAMEWORKS.setdefault("any", Cuda(3))
    name = device.start(devices.claim(TaskContext.get(), wanted, "any"))
    (FOLDER / f"{job}-{TaskContext.get().partitionId()}").touch()
    wait_for(lambda: len(list(FOLDER.glob(f"{job}-*"))) >= together)
    return name


def holders():
    """How many processes hold each GPU."""
    seats = gpus._seats()
    return [len(seats[uuid, "busy"]) + len(seats[uuid, "idle"]) for uuid in gpus.on_host().values()]


def main():
    spark, seen = SparkSession.builder.getOrCreate(), {}
    context = spark.sparkContext
    devices.prepare(context, "auto")
    word = context.broadcast("sent once")

    def on_rdd(job, tasks, together, wanted="auto"):
        def work(_):
            return [claim(job, together, wanted), os.getpid(), word.value]

        return context.parallelize(range(tasks), tasks).map(work).collect()

    def on_frame(batches):
        list(batches)
        yield pa.RecordBatch.from_pydict({"device": [claim("frame", 2)]})

    seen["two"] = on_rdd("two", 2, 2)
    seen["frame"] = [
        row.device for row in spark.range(2, numPartitions=2).mapInArrow(on_frame, "device string").collect()
    ]
    seen["holders"] = holders()
    seen["again"] = on_rdd("again", 2, 2)
    seen["many"] = on_rdd("many", 16, 4)
    wait_for(lambda: holders() == [0, 1, 1])
    devices.prepare(context, "cpu")
    seen["cpu"] = on_rdd("cpu", 1, 1, "cpu")
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
