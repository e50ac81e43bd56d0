"""Slow, killed and late executors, as real processes. Rows are counted in the transform, which sleeps for each batch.

python -m benchmarks.uneven
python -m benchmarks.uneven --padding 1024    # Too large for every worker to hold, so shards must move.
python -m benchmarks.uneven --run connect     # Or tables, synchronous, ordered.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

FEATURES, CLASSES, EPOCHS, BATCH = 16, 4, 3, 32
SLOWNESS, LATE = 4, "slow, killed and late"
CONNECT_PORT = "connect.grpc.binding.port"
# Two executors at first. A third comes once a task has waited for a slot, and so does one for any that is killed.
DYNAMIC = {
    "enabled": "true",
    "shuffleTracking.enabled": "true",
    "initialExecutors": 2,
    "minExecutors": 2,
    "schedulerBacklogTimeout": "8s",
}


def executor_of(pid: int) -> psutil.Process:
    return next(parent for parent in psutil.Process(pid).parents() if parent.name() == "java")


def executor_number(pid: int, known: dict[int, str] = {}) -> str:  # noqa: B006  functools.cache cannot be pickled.
    if pid not in known:
        words = executor_of(pid).cmdline()
        known[pid] = words[words.index("--executor-id") + 1]
    return known[pid]


@dataclass(frozen=True)
class Counting:
    """A transform. The first column is the row's id. The slow executor is the one that Spark numbers 0."""

    folder: Path
    seconds: float
    slow: bool

    def __call__(self, x, training):
        if training:
            executor = executor_number(os.getpid())
            time.sleep(self.seconds * (SLOWNESS if self.slow and executor == "0" else 1))
            with (self.folder / f"{executor}-{os.getpid()}").open("ab") as log:
                log.write(x[:, 0].astype("int32").tobytes())
        return x[:, 1 : 1 + FEATURES]

    def seen(self) -> dict[str, np.ndarray]:
        """The ids that each process has been given to train."""
        logs = {path.name: path.read_bytes() for path in self.folder.iterdir()}
        return {name: np.frombuffer(data, "int32", len(data) // 4) for name, data in logs.items()}


def task(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    teacher = np.random.default_rng(0)
    x = np.random.default_rng(seed).normal(size=(rows, FEATURES)).astype("float32")
    return x, np.argmax(np.tanh(x @ teacher.normal(size=(FEATURES, 8)) / 2) @ teacher.normal(size=(8, CLASSES)), 1)


def classifier(*, tables: bool = False):
    import keras

    from sparktrain.layers import ServerEmbedding

    keras.utils.set_random_seed(0)
    x = features = keras.Input((FEATURES,))
    if tables:
        vectors = ServerEmbedding(None, 2)(keras.ops.cast(4 * x + 100, "int64"))
        x = keras.layers.Concatenate()([x, keras.layers.Flatten()(vectors)])
    model = keras.Model(features, keras.layers.Dense(CLASSES, "softmax")(keras.layers.Dense(64, "relu")(x)))
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    return model


def accuracy(model) -> float:
    x, y = task(20_000, 2)
    return 100 * float(np.mean(np.argmax(model(x), 1) == y))


def joined(spark, rows: int, padding: int):
    import pandas as pd
    from pyspark.sql import functions as sql

    x, y = task(rows, 1)
    values = np.column_stack([np.arange(rows, dtype="float32"), x])
    features = spark.createDataFrame(pd.DataFrame({"id": np.arange(rows), "values": list(values)}))
    labels = spark.createDataFrame(pd.DataFrame({"id": np.arange(rows), "label": y}))
    padded = sql.concat("values", sql.array_repeat(sql.lit(0.5).cast("float"), padding)).alias("features")
    return features.join(labels, "id").repartition(5).select(padded, "label")


def kill_an_executor(counting: Counting, after_rows: int, done: threading.Event) -> str | None:
    """The one that has trained most. Returns its number."""
    while sum(map(len, (seen := counting.seen()).values())) < after_rows:
        if done.wait(0.02):
            return None
    number, _, pid = max(seen, key=lambda name: len(seen[name])).partition("-")
    executor = executor_of(int(pid))
    for process in [executor, *executor.children(recursive=True)]:
        process.kill()
    return number


def fit(spark, options: argparse.Namespace, workers: int, *, slow: bool = False, kill_at: float | None = None) -> dict:
    """`kill_at` is in epochs."""
    import keras

    import sparktrain

    model, mode = (
        classifier(tables=options.run == "tables"),
        "synchronous" if options.run == "synchronous" else "asynchronous",
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        (logs := Path(folder, "logs")).mkdir()
        counting, done = Counting(logs, options.batch_seconds, slow), threading.Event()
        killed = pool.submit(kill_an_executor, counting, (kill_at or np.inf) * options.rows, done)
        spark_model = sparktrain.SparkModel(
            model, num_workers=workers, transform=counting, frequency=options.frequency, mode=mode
        )
        try:
            data = joined(spark, options.rows, options.padding)
            spark_model.fit(
                data,
                epochs=EPOCHS,
                batch_size=BATCH,
                shuffle=options.run != "ordered",
                output=f"{folder}/m.keras",
                verbose=0,
            )
        finally:
            done.set()
        seen, written = counting.seen(), keras.saving.load_model(f"{folder}/m.keras", compile=False)
    times = np.bincount(np.concatenate(list(seen.values())), minlength=options.rows)
    return {
        "least": int(times.min()),
        "mean": float(times.mean()),
        "shares": {name: len(ids) / int(times.sum()) for name, ids in sorted(seen.items())},
        "reported": [worker.rows_trained for worker in spark_model.report.workers],
        "accuracy": accuracy(written),
        "killed": killed.result(),
        "seconds": spark_model.report.seconds,
    }


def drive(options: argparse.Namespace) -> None:
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.getOrCreate()
    if options.run == "connect":
        from pyspark.sql.connect.session import SparkSession as ConnectSession

        port = spark.conf.get(f"spark.{CONNECT_PORT}")
        os.environ["SPARK_CONNECT_MODE_ENABLED"] = "1"  # So that pyspark.sql.functions make Connect's columns.
        spark = ConnectSession(f"sc://127.0.0.1:{port}")
    cases = {
        "undisturbed": lambda: fit(spark, options, 2),
        "slow": lambda: fit(spark, options, 2, slow=True),
        "killed": lambda: fit(spark, options, 2, kill_at=EPOCHS - 0.6),
        LATE: lambda: fit(spark, options, 3, slow=True, kill_at=EPOCHS - 0.6),
    }
    options.results.write_text(json.dumps({case: cases[case]() for case in options.cases}))
    if options.run == "connect":  # With a SparkContext and a Connect client in it, the process hangs as it exits.
        os._exit(0)


def submit(cases: list[str], arguments: list[str], *, dynamic: bool) -> dict:
    """Run the cases on one new cluster."""
    settings = {"ui.enabled": "false", "log.level": "ERROR", "sql.autoBroadcastJoinThreshold": -1}
    settings |= {"sql.shuffle.partitions": 6, "executor.cores": 1, "executor.memory": "512m"}
    settings |= {f"dynamicAllocation.{name}": value for name, value in DYNAMIC.items() if dynamic}
    if "connect" in arguments:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings |= {CONNECT_PORT: probe.getsockname()[1], "connect.grpc.binding.address": "127.0.0.1"}
        settings["plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(__file__).parents[1] / "scripts" / "submit", "--master", f"local-cluster[{2 + dynamic},1,1024]"]
        command += [word for name, value in settings.items() for word in ("--conf", f"spark.{name}={value}")]
        command += [__file__, *arguments, "--results", results := Path(folder, "results.json"), "--cases", *cases]
        variables = os.environ | {"PYSPARK_DRIVER_PYTHON": sys.executable, "PYSPARK_PYTHON": sys.executable}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
        if done.returncode:
            raise RuntimeError(f"{done.stdout[-6000:]}\n{done.stderr[-6000:]}")
        return json.loads(results.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--padding", type=int, default=0, help="more values for each row, which the transform drops")
    parser.add_argument("--batch-seconds", type=float, default=0.02, help="the sleep on an executor that is not slow")
    parser.add_argument("--frequency", default="auto", choices=["auto", "epoch"])
    parser.add_argument("--run", default="plain", choices=["plain", "connect", "tables", "synchronous", "ordered"])
    parser.add_argument("--cases", nargs="+", default=["undisturbed", "slow", "killed", LATE])
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).results:
        return drive(options)

    early = [case for case in options.cases if case != LATE]
    results = submit(early, sys.argv[1:], dynamic=False) if early else {}
    if LATE in options.cases:  # Longer, so that there is time for an executor to start.
        results |= submit([LATE], [*sys.argv[1:], "--batch-seconds", str(3 * options.batch_seconds)], dynamic=True)
    for case, result in results.items():
        shares = ", ".join(f"{name.partition('-')[0]}: {share:.1%}" for name, share in result["shares"].items())
        print(
            f"{case:22} {result['seconds']:5.1f} s, {result['accuracy']:.2f}%. A row is trained {result['least']} "
            f"times at least, and {result['mean']:.3f} in the mean. By process, on executor {shares}"
        )


if __name__ == "__main__":
    main()
