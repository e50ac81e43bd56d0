"""app.py OUTPUT [CHECKPOINTS GATE]: a user's script. After epochs 1, 3 and 5 it waits for the file GATE-EPOCH-open."""

import sys
import time
from pathlib import Path

import keras
import task
from pyspark.sql import SparkSession

from sparktrain import SparkModel
from sparktrain.errors import SettingError

output, *rest = sys.argv[1:]
checkpoints, gate = rest or (None, None)
spark = SparkSession.builder.getOrCreate()
print("Python is", sys.executable)


def wait_at_gate(epoch, logs):
    if gate and epoch % 2 and epoch < 6:
        (waiting := Path(f"{gate}-{epoch}")).touch()
        while not Path(f"{waiting}-open").exists():
            time.sleep(0.1)


spark_model = SparkModel(task.classifier(), tls=True)
callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=wait_at_gate)]
spark_model.fit(task.frame(spark), epochs=8, output=output, checkpoint_dir=checkpoints, callbacks=callbacks)
try:
    spark_model.save("local.keras")
except SettingError as error:
    print(error)
