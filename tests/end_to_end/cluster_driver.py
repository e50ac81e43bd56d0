"""Several fits on one local cluster, which is slow to start. test_cluster.py judges what this writes down."""

import contextlib
import errno
import json
import logging
import os
import sys
import threading
import time
import urllib.request
from pathlib import Path

import keras
import psutil
from pyspark import TaskContext
from pyspark.sql import SparkSession

import sparktrain
from sparktrain import spark_private
from sparktrain.ml import KerasEstimator, KerasModel
from tests.support import task
from tests.support.relay import Relay, descendants, kill, servers, wait_until

FOLDER = Path.cwd()


class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")
        if context := TaskContext.get():
            (FOLDER / f"worker-{context.partitionId()}").write_text(str(os.getpid()))

    def call(self, x):
        return x * self.gain


def leaky(x):
    return keras.ops.maximum(x, 0.5 * x)


def failure(**options):
    try:
        sparktrain.SparkModel(task.classifier(), **options).fit(*task.data())
    except sparktrain.SparkTrainError as error:
        return f"{type(error).__name__}: {error}"


def lose_an_executor(spark, seen):
    def kill_an_executor():
        # Worker 1's. Spark then offers the one free slot to a second attempt at worker 0, which comes first.
        parents = psutil.Process(int((FOLDER / "worker-1").read_text())).parents()
        executors = descendants("org.apache.spark.executor.CoarseGrainedExecutorBackend", os.getppid())
        (executor,) = [one for one in executors if one in parents]
        seen["token"] = spark_model.token
        seen["processes"] = [[process.cmdline(), process.environ()] for process in [executor, *servers()]]
        kill([executor, *executor.children(recursive=True)])

    both = threading.Barrier(2, kill_an_executor, timeout=240)

    def hold(request):
        both.wait()
        return request.forward()

    with Relay() as relay:
        relay.at_push(0, 2, hold)
        relay.at_push(1, 2, hold)
        model = task.classifier(Gain(), keras.layers.Activation(leaky))
        spark_model = sparktrain.SparkModel(
            model, num_workers=2, device="cpu", mode="synchronous", frequency="epoch", **relay.options
        )
        history = spark_model.fit(task.frame(spark), epochs=4, output="out/m.keras", checkpoint_dir="out/run")

    loaded = sparktrain.load("out/m.keras", custom_objects={"Gain": Gain, "leaky": leaky}).model
    seen["learned"] = task.keeps_up_with_keras(loaded)
    seen["pushes"], seen["epochs"] = spark_model.report.pushes_applied, history.epoch
    seen["rows"] = [worker.rows for worker in spark_model.report.workers]
    seen["joins"] = sum(path.endswith("/join") for path in relay.paths)
    print(spark_model.report, vars(spark_model))


def give_up_an_executor(spark, seen):
    """The first executor to train a batch has a full disk, and the other waits until that one is given up."""
    wait_until(lambda: spark_private.task_slots(spark.sparkContext) == 2, "a new executor")
    sick, warnings = FOLDER / "sick", FOLDER / "warnings"

    def transform(x):
        if TaskContext.get():
            with contextlib.suppress(FileExistsError):
                sick.symlink_to(Path.cwd())
            if sick.readlink() == Path.cwd():
                raise OSError(errno.ENOSPC, "No space left on device")
            deadline = time.monotonic() + 120
            while "Giving up" not in warnings.read_text() and time.monotonic() < deadline:
                time.sleep(0.05)
        return x

    def broken(x):
        return x["no such column"] if TaskContext.get() else x

    logging.getLogger("sparktrain").addHandler(logging.FileHandler(warnings))
    spark_model = sparktrain.SparkModel(task.classifier(), num_workers=2, device="cpu", transform=transform)
    spark_model.fit(task.frame(spark), epochs=3)
    seen["sick"] = {
        "executor": sick.readlink().name,
        "warnings": warnings.read_text(),
        "learned": task.keeps_up_with_keras(spark_model.model),
        "rows": sorted(worker.rows_trained for worker in spark_model.report.workers),
        "everywhere": failure(num_workers=2, device="cpu", transform=broken),
        "slots": spark_private.task_slots(spark.sparkContext),
    }


def read_the_ui(context):
    api = f"api/v1/applications/{context.applicationId}"
    pages = ["jobs/", "stages/", "environment/", "SQL/", "SQL/execution/?id=0"]
    pages += [f"{api}/{part}" for part in ("jobs", "stages?details=true", "environment", "sql", "allexecutors")]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return "".join(direct.open(f"{context.uiWebUrl}/{page}", timeout=120).read().decode() for page in pages)


def stop_during_a_fit(spark):
    """Returns the errors of that fit, and of later calls on the stopped session's data."""

    def error_of(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def stop():
        wait_until(spark.sparkContext.statusTracker().getActiveJobsIds)
        spark.stop()

    spark_model, frame = sparktrain.SparkModel(task.classifier(), num_workers=1, device="cpu"), task.frame(spark)
    old = [frame, spark.sparkContext.parallelize(zip(*task.data(8), strict=True))]
    (stopper := threading.Thread(target=stop)).start()
    errors = [error_of(spark_model.fit, frame, epochs=10_000)]
    stopper.join()
    errors += [
        error_of(call, data) for call in (spark_model.fit, spark_model.predict, spark_model.evaluate) for data in old
    ]
    stages = KerasEstimator(model=spark_model.model).fit, KerasModel(model=spark_model.model).transform
    return errors + [error_of(call, frame) for call in stages]


def main():
    spark, seen = SparkSession.builder.getOrCreate(), {}
    context = spark.sparkContext
    context.setLogLevel("INFO")
    seen["unusable_gpu"] = failure(num_workers=2)
    Path("gpus").rename("gpus-at-start")
    lose_an_executor(spark, seen)
    give_up_an_executor(spark, seen)
    python, context.pythonExec = context.pythonExec, sys.argv[1]
    seen["no_tensorflow"] = failure(num_workers=1)
    seen["ui"] = read_the_ui(context)
    context.pythonExec = python
    seen["stopped"] = stop_during_a_fit(spark)
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
