"""A real fit and a real server, with a scripted job in place of Spark's."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

from sparktrain import settings
from sparktrain.driver import job
from sparktrain.driver import run as driver
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.frameworks import handle_of
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Join, Push
from sparktrain.storage import locate
from tests.support import task
from tests.support.relay import PATIENCE, is_gone, servers, wait_until

STEP = 0.125  # Each push adds this to every weight, from zero, so the weights count the pushes.


@dataclass
class Job(job.Job):
    """Its script takes one step at each wait."""

    script: object
    tasks: int = 0
    cancelled: bool = False

    def wait(self, seconds):
        return next(self.script, True) is True

    def cancel(self):
        self.cancelled = True

    def running_tasks(self):
        return self.tasks


class Scripted(Launcher):
    def __init__(self, launch, workers=1, **setup):
        self.launch, self.setup = launch, Setup(workers, **setup)

    def prepare(self, start, undo):
        return self.setup


class Worker:
    def __init__(self, config):
        self.client = Client(config.address, PATIENCE)
        self.place = dict(vars(self.client.join(Join(worker="0", rows=10))))

    def delta(self):
        return {key: np.full_like(value, STEP) for key, value in self.client.weights().tensors.items()}

    def push(self, epoch=None):
        seq, generation = self.place["seq"], self.place["generation"]
        base, epoch = self.client.weights().version, epoch or self.place["epoch"] + 1
        push = Push(worker="0", generation=generation, seq=seq, base=base, rows=10, epoch=epoch)
        self.client.push(push, self.delta(), {"loss": 1 / push.epoch})
        self.place |= {"seq": seq + 1, "epoch": epoch}


class Run:
    def __init__(self, folder):
        self.model, self.jobs, self.folder, self.processes = task.classifier(), [], folder, []

    def __call__(self, script, epochs=3, checkpoints=False, tasks=0, callbacks=(), validate=None, verbose=False):
        def launch(config, _server):
            self.processes += servers()
            self.jobs.append(Job(script(config), tasks))
            return self.jobs[-1]

        training, schedule = settings.training(optimizer="average"), settings.Schedule(epochs=epochs)
        folder = locate(self.folder / "run") if checkpoints else None
        launcher, listen = Scripted(launch, validate=validate), settings.Listen(host="127.0.0.1")
        hooks = KerasCallbacks.checked(callbacks, self.model, training)
        options = {"callbacks": hooks, "output": locate(self.output), "verbose": verbose}
        self.fit = driver.Run(handle_of(self.model), launcher, training, schedule, listen, **options)
        return self.fit.fit(folder)

    @property
    def output(self):
        return self.folder / "m.keras"

    def wait_for_checkpoint(self):
        while not list(self.folder.glob("run/checkpoint-*")):
            yield


@pytest.fixture
def run(tmp_path, private_tmp):
    yield (run := Run(tmp_path))
    assert run.processes
    wait_until(lambda: all(map(is_gone, run.processes)), "the server to be gone", 5)


def pushes_in(model):
    (value,) = np.unique(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    return value / STEP


def forever(_config=None):
    while True:
        threading.Event().wait(0.02)
        yield


def in_lockstep(config):
    """One push an epoch, each after the hooks of the one before."""
    worker = Worker(config)
    for epoch in range(worker.place["epoch"] + 1, config.schedule.epochs + 1):
        if not servers() or worker.client.status().closed:
            return
        worker.push(epoch)
        yield
