"""Workers that run the product's loop against the product's server state, in this process."""

from dataclasses import replace

import numpy as np

from benchmarks.simulation import DirectClient
from sparktrain import settings
from sparktrain.embeddings.driver import plan_for
from sparktrain.model.handle import handle_of
from sparktrain.model.optimizers.schedules import workload_of
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import inputs
from sparktrain.model.training.trainer import KerasTrainer
from sparktrain.model.variables import weights
from sparktrain.model.vectors import tables
from sparktrain.protocol.client import Address
from sparktrain.protocol.messages import Join
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.evaluate import all_rows
from sparktrain.spark.partitioning import Portion
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.ragged_rows import rows_for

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
        **options,
    ):
        self.model, self.budget = model, budget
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

    def rows(self, index=0):
        rows, portion = (
            rows_for(self.signature, self.budget),
            Portion.of(0, 0, self.records[index :: self.plan.workers]),
        )
        rows.add(0, portion.packed, portion.sizes)
        return rows

    def loop(self, index=0, trainer=None):
        rows = self.rows(index)
        record = self.state.join(Join(worker=str(index), rows=rows.count))
        place = record.resume_position()
        return Loop(index, self.config, DirectClient(self.state), trainer or self.trainer(index), rows, place).run()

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
