"""Workers that run the product's loop against the product's server state, in this process."""

from dataclasses import replace

import numpy as np

from benchmarks.simulation import DirectClient
from sparktrain import settings
from sparktrain.data import shards
from sparktrain.embeddings.driver import plan_for
from sparktrain.model import tables, weights
from sparktrain.model.frameworks import handle_of
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.schedules import workload_of
from sparktrain.model.signature import inputs
from sparktrain.model.training.trainer import KerasTrainer
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Address
from sparktrain.protocol.messages import Join
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.scoring.evaluate import all_rows
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.rows import Rows

COLUMNS = settings.columns(features="features", label="label", weight=None)


def blobs(count, seed=0):
    """Three classes in four dimensions, which a linear model tells apart."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count)
    return (3 * np.eye(4)[y] + rng.normal(0, 0.6, (count, 4))).astype("float32"), y


def accuracy(model, x, y):
    return float(np.mean(np.argmax(model(x), -1) == y))


class Bench:
    """A server's state, and what it takes to put workers on it."""

    def __init__(
        self,
        model,
        x,
        y,
        *,
        workers=1,
        epochs=1,
        batch_size=16,
        shuffle=True,
        budget=1 << 30,
        transform=None,
        class_weight=None,
        sample_weight=None,
        barrier_plan=None,
        pinned=False,
        slots=None,
        **options,
    ):
        self.model, self.budget, self.pinned, self.slots = model, budget, pinned, slots or workers
        source = ModelBundle(model, COLUMNS, transform, {}, False, "auto").source(x, y, sample_weight)
        self.signature = inputs.signature_of(model, source.samples, transform, class_weight)
        self.records = all_rows(source, self.signature, skip=False)
        self.serialized = SerializedModel.pack(model, None, transform)
        self.training = training = settings.training(**options)
        schedule = settings.schedule(epochs=epochs, batch_size=batch_size, shuffle=shuffle)
        self.config = WorkerConfig(Address("", 0, ""), "run", 0, "tensorflow", training, schedule, settings.Deadlines())
        self.start = Snapshot(*weights.starting_point(model), tables=tables.read(model))
        plan = Plan(
            "run", workers, training.optimizer, epochs, training.synchronous, training.max_staleness, barrier_plan
        )
        self.plan = replace(
            plan,
            tables=plan_for(handle_of(model), training, self.start),
            workload=workload_of(model, training, batch_size),
        )
        self.state = RunState(self.plan, self.start, lambda: 0.0)

    def trainer(self, seed=0):
        return KerasTrainer(self.serialized, self.signature, self.training, self.config.schedule.batch_size, seed)

    def cut(self):
        """Each worker's stream has every Nth row, unless they are a pool, as by default."""
        workers, shuffle, census = self.plan.workers, self.config.schedule.shuffle, shards.Census()
        streams = 0 if shuffle and not self.pinned else workers
        parts = dict(enumerate(self.records[first :: max(streams, 1)] for first in range(max(streams, 1))))
        arrangement = shards.Arrangement(streams, None if shuffle else {n: len(part) for n, part in parts.items()})
        cells = [cell for n, part in parts.items() for _, cell in shards.cells(n, [(part, 0)], 1, census, arrangement)]
        return census.manifest(streams), cells

    def rows(self):
        manifest, cells = self.cut()
        rows = Rows(self.signature, manifest, range(len(manifest.sizes)), self.budget)
        rows.receive(cells)
        return rows

    def loop(self, index=0, trainer=None):
        return self.worker(index, trainer).run()

    def worker(self, index=0, trainer=None):
        manifest, shuffle = self.cut()[0], self.config.schedule.shuffle
        ready = ShardsReady(digest="same", slots=self.slots, everywhere=True, streams=manifest.streams, shuffle=shuffle)
        self.state.set_shards(ready, manifest.sizes)
        self.state.scheduler.place(str(index))
        place, trainer = self.state.join(Join(worker=str(index))).resume_position(), trainer or self.trainer(index)
        # Every step takes as long, so no rows change hands by chance.
        clock = lambda: trainer.steps.done * 1e-3  # noqa: E731
        return Loop(index, self.config, DirectClient(self.state), trainer, self.rows(), place, clock)

    def merged(self):
        weights.write(self.model, self.state.weights.current.tensors)
        tables.write(self.model, self.state.snapshot().tables)
        return self.model

    def events(self, kind):
        return [event for event in self.state.events if event["kind"] == kind]


def take_turns(*loops):
    loops = list(loops)
    while loops:
        loops = [loop for loop in loops if next(loop, None) is not None]
