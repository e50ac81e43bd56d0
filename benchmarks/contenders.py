"""One cold fit of Fashion-MNIST from Parquet, by one contender, in this process. `benchmarks.fit` runs these.

Two clocks stop at the end of fit. One starts with the process, so it includes imports and starting Spark. The
other starts at `ready()`, when both are done, as in a notebook; nothing has been read and no worker is up.
This file also runs in Elephas's environment, and so imports each library only where it is used.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

from examples.fashion_mnist import build_model, load_data

MARKS = {}


def ready() -> None:
    MARKS["ready"] = time.time()


def session(workers: int):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master(f"local[{workers}]").config("spark.driver.memory", "4g")
    return builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false").getOrCreate()


def with_keras(path: str, epochs: int, tuned: bool = False, **_):
    import pyarrow.parquet

    ready()
    table = pyarrow.parquet.read_table(path)
    x = table["features"].combine_chunks().flatten().to_numpy().reshape(-1, 784)
    model = build_model()
    if tuned:
        model.jit_compile, model.steps_per_execution = True, 32
    model.fit(x, table["label"].to_numpy(), epochs=epochs, batch_size=64, verbose=0)
    return model, {}


def with_sparktrain(path: str, epochs: int, workers: int, seed: int, options: dict):
    from sparktrain import SparkModel

    spark = session(workers)
    ready()
    frame = spark.read.parquet(path)
    spark_model = SparkModel(build_model(), seed=seed, **options)
    spark_model.fit(frame, epochs=epochs, batch_size=64, verbose=0)
    report, first = spark_model.report, spark_model.report.workers[0]
    return spark_model.model, {
        "pushes": report.pushes_applied,
        "fit": round(report.seconds, 1),
        **{name: round(getattr(first, f"{name}_seconds"), 1) for name in ("startup", "train", "exchange")},
    }


def with_elephas(path: str, epochs: int, workers: int, **_):
    import numpy as np
    from elephas.spark_model import AsynchronousSparkModel

    with socket.create_server(("127.0.0.1", 0)) as probe:  # Elephas listens at SPARK_LOCAL_IP.
        port = probe.getsockname()[1]
    spark = session(workers)
    ready()
    rdd = spark.read.parquet(path).rdd.map(lambda row: (np.array(row.features, "float32"), row.label))
    spark_model = AsynchronousSparkModel(build_model(), num_workers=workers, port=port)
    spark_model.fit(rdd, epochs=epochs, batch_size=64, verbose=0, validation_split=0.0)
    return spark_model.master_network, {}


def torch_network():
    from torch import nn

    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def with_torch_model(path: str, epochs: int, workers: int, **_):
    import torch

    from sparktrain import SparkModel, TorchModel

    spark = session(workers)
    ready()
    model = TorchModel(
        torch_network(), loss=torch.nn.CrossEntropyLoss(), optimizer=lambda net: torch.optim.Adam(net.parameters())
    )
    SparkModel(model).fit(spark.read.parquet(path), epochs=epochs, batch_size=64, verbose=0)
    return model.module, {}


def with_torch_distributor(path: str, epochs: int, workers: int, **_):
    """Each process reads its files with Arrow and holds them as tensors, which is the quickest that a user can do."""
    import torch
    from pyspark.ml.torch.distributor import TorchDistributor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    session(workers)
    ready()

    def train():
        import pyarrow.parquet

        torch.distributed.init_process_group("gloo")
        files = sorted(Path(path).glob("*.parquet"))[torch.distributed.get_rank() :: workers]
        table = pyarrow.parquet.read_table(files)
        x = torch.tensor(table["features"].combine_chunks().flatten().to_numpy().reshape(-1, 784))
        y = torch.tensor(table["label"].to_numpy()).long()
        net = torch.nn.parallel.DistributedDataParallel(torch_network())
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(epochs):
            for chosen in torch.randperm(len(x)).split(64):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(x[chosen]), y[chosen]).backward()
                optimizer.step()
        torch.distributed.destroy_process_group()
        return net.module.state_dict()

    net = torch_network()
    net.load_state_dict(TorchDistributor(num_processes=workers, local_mode=False, use_gpu=False).run(train))
    return net, {}


def main() -> None:
    job = json.loads(sys.argv[1])
    started, contender = job.pop("started"), job.pop("contender")
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")
    if is_torch := contender.startswith("torch"):
        import torch

        torch.manual_seed(job["seed"])
    else:
        import keras

        keras.utils.set_random_seed(job["seed"])
    model, facts = globals()[f"with_{contender}"](**job)
    times = {"process": time.time() - started, "call": time.time() - MARKS["ready"]}
    x, y = load_data()[1]
    outputs = model(torch.tensor(x)).detach() if is_torch else model(x)
    accuracy = 100 * float((outputs.numpy().argmax(1) == y).mean())
    print("RESULT", json.dumps({**times, "accuracy": accuracy, "facts": facts}), flush=True)


if __name__ == "__main__":
    main()
