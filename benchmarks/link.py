"""Fits under each `compression`: their time, their accuracy, and all their bytes. It needs root, and iproute2.

The driver is in one network namespace and its workers are in another, joined by a link of the given speed.
"""

import argparse
import contextlib
import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np

from examples.fashion_mnist import load_data
from sparktrain import settings
from sparktrain.driver.job import Job

WORKERS, EPOCHS, BATCH, ROWS, HOST = 2, 6, 128, 20_000, "10.99.1.1"


class Processes(Job):
    def __init__(self, commands: list[list[str]]) -> None:
        self._processes = [subprocess.Popen(command) for command in commands]

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        if any(process.poll() for process in self._processes):
            raise SystemExit("A worker has failed.")
        return all(process.poll() == 0 for process in self._processes)

    def cancel(self) -> None:
        for process in self._processes:
            process.kill()


def drive(compression: str, width: int, namespace: str, folder: Path) -> None:
    import keras

    from sparktrain.driver.launcher import Launcher, Setup
    from sparktrain.driver.run import Run
    from sparktrain.model.frameworks import handle_of
    from sparktrain.model.packing.serialized import SerializedModel
    from sparktrain.model.signature import inputs

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    train, (x, y) = load_data()

    class Workers(Launcher):
        def prepare(self, *_) -> Setup:
            return Setup(WORKERS)

        def launch(self, config, _server) -> Job:
            (folder / "task").write_bytes(
                pickle.dumps((config, inputs.for_arrays(model, *train), SerializedModel.pack(model)))
            )
            return Processes([inside(namespace, "work", index, folder) for index in range(WORKERS)])

    def moved() -> np.ndarray:
        """Bytes on the link to the workers, and between the driver and its server."""
        lines = [line.split() for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]]
        counts = {fields[0]: (int(fields[1]), int(fields[9])) for fields in lines}
        return np.array([sum(counts["link0:"]), counts["lo:"][0]])

    training = settings.training(compression=None if compression == "None" else compression, seed=0, jit_compile=False)
    schedule, before = settings.Schedule(epochs=EPOCHS, batch_size=BATCH), moved()
    (run := Run(handle_of(model), Workers(), training, schedule, settings.Listen(host=HOST), verbose=0)).fit(None)
    report, size = run.report, 4 * model.count_params()
    worker, accuracy, pushes = report.workers[0], np.mean(np.argmax(model(x), 1) == y), report.pushes_applied
    link, local = (moved() - before) / pushes / size
    print(
        f"{compression:5} {'rounded' if worker.compressed else 'float':7} {report.seconds:5.1f} s, {accuracy:.2%}; "
        f"{pushes} pushes of {size / 1e6:.0f} MB, each with {link:.2f} model sizes on the link, "
        f"{local:.2f} to the driver, "
        f"and {1000 * worker.exchange_seconds * WORKERS / pushes:.0f} ms of exchanges"
    )


def work(index: int, folder: Path) -> None:
    from benchmarks.nodes import add_rows
    from sparktrain.protocol.client import Client
    from sparktrain.worker import device
    from sparktrain.worker.attempt import Attempt

    config, signature, serialized = pickle.loads((folder / "task").read_bytes())
    x, y = (array[index:ROWS:WORKERS] for array in load_data()[0])
    Attempt(index, 0, config, add_rows(Client(config.address, 60), index, signature, x, y)).run(
        device.Assignment("cpu", None), lambda: serialized, signature, time.monotonic()
    )


def inside(namespace: str, *role: object) -> list[str]:
    return [
        "ip",
        "netns",
        "exec",
        namespace,
        sys.executable,
        "-m",
        __spec__.name,
        "--role",
        json.dumps(role, default=str),
    ]


@contextlib.contextmanager
def namespaces(rate: str):
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    driver, workers = names = [f"sparktrain-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {driver} link add link0 type veth peer name link0 netns {workers}")
        for name, address in ((driver, HOST), (workers, "10.99.1.2")):
            run(f"ip -n {name} address add {address}/24 dev link0")
            run(f"ip -n {name} link set link0 up")
            run(f"ip -n {name} link set lo up")
            if rate != "unshaped":
                run(f"tc -n {name} qdisc add dev link0 root tbf rate {rate} burst 512kb latency 50ms")
        yield names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rates", nargs="+", default=["1gbit", "unshaped"], help="as tc takes them")
    parser.add_argument("--compression", nargs="+", default=["None", "int8", "int4", "auto"])
    parser.add_argument("--width", type=int, default=1024, help="of the model's two hidden layers")
    parser.add_argument("--role", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        role, *arguments, folder = options.role
        return {"drive": drive, "work": work}[role](*arguments, Path(folder))
    for rate in options.rates:
        print(f"== {rate}", flush=True)
        with namespaces(rate) as (driver, workers), tempfile.TemporaryDirectory() as folder:
            for compression in options.compression:
                subprocess.run(inside(driver, "drive", compression, options.width, workers, folder), check=True)


if __name__ == "__main__":
    main()
