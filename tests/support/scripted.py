"""A real fit and a real server, with a scripted job in place of Spark's."""

import threading
from dataclasses import dataclass

import numpy as np

from sparktrain import settings
from sparktrain.driver.callbacks import Callbacks
from sparktrain.driver.epoch_hooks import EpochHooks
from sparktrain.driver.fit import Fit
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Join, Push
from sparktrain.storage import locate
from tests.support import task
from tests.support.relay import PATIENCE, servers

STEP = 0.125  # Each push adds this to every weight, from zero, so the weights count the pushes.


@dataclass
class Job:
    """Its script takes one step at each wait."""

    script: object
    tasks: int = 0
    cancelled: bool = False

    def wait(self, seconds):
        return next(self.script, True) is True

    def cancel(self):
        self.cancelled = True

    def starting(self):
        return self.tasks


class Worker:
    def __init__(self, config):
        self.client = Client(config.address, PATIENCE)
        self.place = dict(vars(self.client.join(Join(worker="0", rows=10))))

    def delta(self):
        return {key: np.full_like(value, STEP) for key, value in self.client.weights().tensors.items()}

    def push(self, epoch=None):
        seq, generation = self.place["seq"], self.place["generation"]
        base = self.client.weights().version
        push = Push(worker="0", generation=generation, seq=seq, base=base, rows=10, epoch=epoch or seq)
        self.client.push(push, self.delta(), {"loss": 1 / push.epoch})
        self.place["seq"] += 1


class Run:
    def __init__(self, folder):
        self.model, self.jobs, self.folder, self.processes = task.classifier(), [], folder, []

    def __call__(self, script, epochs=3, checkpoints=False, tasks=0, callbacks=(), validate=None, verbose=False):
        def launch(config):
            self.processes += servers()
            self.jobs.append(Job(script(config), tasks))
            return self.jobs[-1]

        training, schedule = settings.training(optimizer="average"), settings.Schedule(epochs=epochs)
        folder = locate(self.folder / "run") if checkpoints else None
        self.fit = Fit(self.model, training, schedule, folder, resume=True, verbose=verbose)
        watching = Callbacks.checked(callbacks, self.model, training)
        review = EpochHooks(self.model, watching, validate, epochs, lockstep=True) if callbacks else None
        listen = settings.Listen(host="127.0.0.1")
        return self.fit.run(1, listen, launch, locate(self.output), scaled=False, review=review)

    @property
    def output(self):
        return self.folder / "m.keras"

    def wait_for_checkpoint(self):
        while not list(self.folder.glob("run/checkpoint-*")):
            yield


def pushes_in(model):
    (value,) = np.unique(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    return value / STEP


def forever(_config=None):
    while True:
        threading.Event().wait(0.02)
        yield


def in_lockstep(config):
    """One push an epoch, each after the review of the one before."""
    worker = Worker(config)
    for epoch in range(worker.place["epoch"] + 1, config.schedule.epochs + 1):
        if not servers() or worker.client.status().closed:
            return
        worker.push(epoch)
        yield
