"""The driver or a worker of test_network.py, each in its own network namespace. They meet in the working folder."""

import json
import pickle
import sys
import time
from pathlib import Path

from benchmarks.nodes import add_rows
from sparktrain import settings
from sparktrain.driver import job
from sparktrain.model.frameworks import handle_of
from sparktrain.protocol.client import Client
from sparktrain.worker import device
from sparktrain.worker.attempt import Attempt, check_reachable
from tests.support import task
from tests.support.relay import wait_until

WORKERS, EPOCHS = 2, 4


class Job(job.Job):
    def wait(self, seconds):
        time.sleep(seconds)
        return all(Path(f"done-{index}").exists() for index in range(WORKERS))

    def running_tasks(self):
        return WORKERS


def drive(host):
    from sparktrain.driver.run import Run
    from sparktrain.model.packing.serialized import SerializedModel
    from sparktrain.model.signature import inputs
    from tests.support.scripted import Scripted

    model = task.classifier()
    signature = inputs.for_arrays(model, *task.data())

    def launch(config, _server):
        Path("draft").write_bytes(pickle.dumps((config, signature, SerializedModel.pack(model))))
        Path("draft").rename("config")
        return Job()

    training, schedule = settings.training(frequency="epoch"), settings.Schedule(epochs=EPOCHS)
    fit = Run(handle_of(model), Scripted(launch, WORKERS), training, schedule, settings.Listen(host=host), verbose=True)
    fit.fit(None)
    waits = [worker.exchange_seconds for worker in fit.report.workers]
    seen = {"learned": task.keeps_up_with_keras(model), "pushes": fit.report.pushes_applied, "waits": waits}
    seen["tls"] = fit.certificate is not None
    Path("seen.json").write_text(json.dumps(seen))


def work(index):
    claim = device.claim("cpu", (), 1, "tensorflow")
    import keras  # noqa: F401  While the driver starts.

    wait_until(Path("config").exists, "the driver")
    config, signature, serialized = pickle.loads(Path("config").read_bytes())
    check_reachable(config)
    attempt = Attempt(index, 0, config, add_rows(Client(config.address, 30), index, signature, *task.data(seed=index)))
    push = attempt._client.push

    def push_into_the_partition(message, *arguments):
        if message.seq == 2:
            Path(f"ready-{index}").touch()
            wait_until(Path("cut").exists, "the partition")
            Path(f"pushing-{index}").touch()
        return push(message, *arguments)

    attempt._client.push = push_into_the_partition
    attempt.run(claim, lambda: serialized, signature, time.monotonic())
    Path(f"done-{index}").touch()


if __name__ == "__main__":
    drive(sys.argv[2]) if sys.argv[1] == "drive" else work(int(sys.argv[2]))
