"""What share of a plain Keras fit's throughput does a worker keep? It needs neither Spark nor TensorFlow.

KERAS_BACKEND=jax python -m benchmarks.worker --model cnn

The worker runs the product's loop, and pushes once an epoch. Its server is the real one where gunicorn, gevent
and Flask are installed; otherwise it is the server's state in this process, which leaves out HTTP.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import statistics
import time

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

from benchmarks.nodes import add_rows
from benchmarks.simulation import DirectClient
from sparktrain import settings
from sparktrain.driver.server_process import ServerProcess
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import inputs
from sparktrain.model.training.trainer import KerasTrainer
from sparktrain.model.variables import weights
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import Join
from sparktrain.protocol.status import ResumePosition
from sparktrain.settings import Deadlines, Listen, Schedule
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.state.workload import Workload
from sparktrain.worker import device
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop


def build(kind: str) -> keras.Model:
    layers = keras.layers
    if kind == "mlp":
        body = [keras.Input((784,)), layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    else:
        body = [keras.Input((32, 32, 3))]
        for filters in (64, 128, 256):
            body += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
            body += [layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu")]
        body.append(layers.GlobalAveragePooling2D())
    model = keras.Sequential([*body, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def worker_epochs(model: keras.Model, x: np.ndarray, y: np.ndarray, schedule: Schedule, stack: contextlib.ExitStack):
    """A generator that trains and pushes one more epoch each time it is advanced."""
    signature = inputs.for_arrays(model, x, y)
    training, start = settings.training(frequency="epoch"), Snapshot(*weights.starting_point(model))
    workload = Workload(schedule.batch_size, "epoch")
    plan, join = Plan("run", 1, training.optimizer, schedule.epochs, workload=workload), Join(worker="0")
    if all(importlib.util.find_spec(name) for name in ("gunicorn", "gevent", "flask")):
        server = ServerProcess(Listen(host="127.0.0.1", token=os.urandom(16).hex()), plan, start)
        stack.callback(server.stop)
        client = Client(server.address, 60)
        client.join(join)
    else:
        print("No gunicorn here: the server's state runs in this process.")
        client = DirectClient(RunState(plan, start, lambda: 0.0))
        client.state.join(join)

    rows = add_rows(client, 0, signature, x, y)
    config = WorkerConfig(Address("", 0, ""), "run", 0, keras.backend.backend(), training, schedule, Deadlines())
    trainer = KerasTrainer(SerializedModel.pack(model), signature, training, schedule.batch_size, 0)
    epoch_steps = -(-len(x) // schedule.batch_size)
    for steps in itertools.accumulate(
        Loop(0, config, client, trainer, rows, ResumePosition(generation=1, seq=1, epoch=0, offset=0)).run()
    ):
        if steps % epoch_steps == 0:
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=["mlp", "cnn"], default="mlp")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=5, help="timed ones, after one that compiles")
    options = parser.parse_args()

    model, rng = build(options.model), np.random.default_rng(0)
    x = rng.random((options.rows, *model.input_shape[1:]), np.float32)  # Only the speed matters here.
    y = rng.integers(0, 10, options.rows, np.int32)
    plain, ours = [], []
    with contextlib.ExitStack() as stack:
        epochs = worker_epochs(model, x, y, Schedule(epochs=options.epochs + 2, batch_size=options.batch_size), stack)
        next(epochs)

        class TakeTurns(keras.callbacks.Callback):
            """One of the worker's epochs after each of Keras's, so that a noisy moment hits both."""

            def on_epoch_begin(self, epoch, logs=None):
                self.began = time.perf_counter()

            def on_epoch_end(self, epoch, logs=None):
                if epoch:
                    plain.append((ended := time.perf_counter()) - self.began)
                    next(epochs)
                    ours.append(time.perf_counter() - ended)

        model.fit(x, y, batch_size=options.batch_size, epochs=options.epochs + 1, verbose=0, callbacks=[TakeTurns()])

    print(f"{options.model} on {keras.backend.backend()}, {device.start(device.Assignment('auto', None), 0)}")
    for name, seconds in (("Keras fit", plain), ("worker", ours)):
        print(f"{name:10} {options.rows / statistics.median(seconds):9.0f} rows/s")
    print(f"The worker keeps {statistics.median(plain) / statistics.median(ours):.0%} (target: 95%)")


if __name__ == "__main__":
    main()
