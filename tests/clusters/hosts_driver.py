"""hosts_driver.py MASTER FOLDER SETTINGS: one Spark application, which runs each fit that test_hosts.py asks for.

A fit goes on until its folder has the file "stop".
"""

import json
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

import keras
from pyspark.sql import SparkSession

import sparktrain
from sparktrain import spark_private
from sparktrain.spark.fitting import validation
from tests.support import counting, task
from tests.support.relay import wait_until


def write(path, value):
    (new := path.with_suffix(".new")).write_text(json.dumps(value))
    new.rename(path)


def executors():
    """As Spark's UI lists them."""
    listed = spark_private.java_context(context).sc().statusStore().executorList(True)
    found = [one for one in map(listed.apply, range(listed.size())) if one.id() != "driver"]
    return [{"host": one.hostPort().partition(":")[0], "blocks": one.diskUsed() > 0} for one in found]


def fit(folder, workers=2, servers=1, shuffled=False, killed_in_training=None, killed_in_validation=None):
    count = counting.counting(folder / "rows", [0.02] * workers)

    def transform(x, training):
        if socket.gethostname() == (killed_in_training if training else killed_in_validation):
            os.kill(os.getpid(), signal.SIGKILL)
        return count(x, training)

    def on_epoch_end(epoch, _logs):
        hosts = [one.host for one in spark_model._run.status.servers]
        write(folder / "progress.json", {"epochs": epoch + 1, "executors": executors(), "servers": hosts})
        model.stop_training = (folder / "stop").exists()

    logging.getLogger("sparktrain").addHandler(warnings := logging.FileHandler(folder / "warnings"))
    warnings.setLevel(logging.WARNING)
    frame = task.frame(spark, *counting.numbered(), partitions=8)
    frame = frame.repartition(8) if shuffled else frame
    model = task.classifier()
    spark_model = sparktrain.SparkModel(model, num_workers=workers, num_servers=servers, transform=transform)
    try:
        history = spark_model.fit(
            frame,
            epochs=1000,
            validation_data=frame if killed_in_validation else None,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)],
        )
    finally:
        logging.getLogger("sparktrain").removeHandler(warnings)
    return {
        "executors": executors(),
        "slots": spark_private.task_slots(context),
        "history": history.history,
        "rows": {one.host: one.rows_trained for one in spark_model.report.workers},
        "pushed": sum(one.rows_trained for one in spark_model.report.workers),
        "learned": task.keeps_up_with_keras(model, steps=100),
    }


master, root, settings = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
context, validation.DRIVER_ROWS = spark.sparkContext, 0
wait_until(lambda: len(executors()) >= settings["spark.cores.max"], "the executors")
write(root / "ready.json", executors())
while not (root / "end").exists():
    for request in root.glob("*/request.json"):
        options = json.loads(request.read_text())
        request.unlink()
        try:
            write(request.with_name("result.json"), fit(request.parent, **options))
        except sparktrain.SparkTrainError as error:
            write(request.with_name("result.json"), {"error": repr(error)})
    time.sleep(0.1)
spark.stop()
