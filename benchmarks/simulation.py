"""The product's worker loop and server state in one process, on a simulated clock.

Training is real. Only time is simulated: a step costs each worker its own fixed time, and the network is free.
All workers take turns on one Keras model, so 32 of them cost one compilation. On JAX that is several times as fast.
"""

import functools
import heapq
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from sparktrain.data import records, shards
from sparktrain.data.shards import Census, Manifest
from sparktrain.embeddings.server import pushes as vector_pushes
from sparktrain.model.frameworks import handle_of
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import inputs
from sparktrain.model.training.trainer import KerasTrainer
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Address, Pulled
from sparktrain.protocol.messages import Beat, EpochDecision, Join, Pull, Refusal
from sparktrain.settings import Deadlines, Schedule, Training
from sparktrain.state.plan import BarrierPlan, Plan
from sparktrain.state.run import RunState
from sparktrain.state.snapshot import Snapshot
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.loop import Loop
from sparktrain.worker.rows import Rows

STEP_SECONDS = 0.01  # What a step time of 1 looks like to a worker that measures its speed.
# And to the server. Groups go by ratios of times, and on this scale no worker seems silent, though none sends beats.
SERVER_SECONDS = 1e-7


class DirectClient:
    """What `sparktrain.protocol.client.Client` does, less the HTTP."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.fail, self.claim, self.set_shards = state.fail, state.claim, state.set_shards

    def pull(self, pull):
        self.state.close_group_if_due()
        version = self.state.pull(pull)
        if version is None:
            return None
        tensors, keyframe = {}, None
        if version.number != pull.base:
            tensors, keyframe = self.state.tensors_of(version, fixed=False, caller=pull)
        return Pulled(version.number, tensors, self.state.guidance(pull.worker), keyframe)

    def push(self, push, tensors, metrics):
        self.state.check_open()
        try:
            self.state.push(push, {key: value.copy() for key, value in tensors.items()}, metrics)
        except Refusal as refusal:
            self.state.reject(push.worker, refusal)
            raise
        fields = {name: getattr(push, name) for name in ("worker", "generation", "keyframe", "compression")}
        return self.pull(Pull(**fields))

    def local_state(self):
        return self.state.local_state.tensors

    def send_state(self, sent, tensors):
        self.state.take_local_state(sent, tensors)

    def prefetch(self, ids, *, slots):
        return self.state.tables.prefetch(ids, slots=slots)

    def push_rows(self, push, tensors):
        self.state.check_open()
        try:
            vector_pushes.apply(self.state, push, {key: value.copy() for key, value in tensors.items()})
        except Refusal as refusal:
            vector_pushes.reject(self.state, push.worker, refusal)
            raise


class InlineExchange:
    """An overlapped exchange with no thread. The push is applied at once, and the reply is there once it is merged."""

    def __init__(self, requests) -> None:
        self._requests, self._error = requests, None
        self._over = False
        self._look()

    def _look(self):
        try:
            self._over = self._over or next(self._requests, None) is None
        except Exception as error:
            self._over, self._error = True, error
        return self._over

    is_over = _look

    def wait(self):
        while not self._look():
            yield 0
        if self._error:
            raise self._error


class LateExchange(InlineExchange):
    """As on a slow link: the reply comes only when the worker may train no further."""

    def is_over(self):
        self._look()
        return False


class SharedTrainer(KerasTrainer):
    """One model and one compiled step, whose variables are swapped for each worker's turn."""

    blank = None
    started = property(lambda _: False, lambda *_: None)  # Each worker starts it for itself.

    def start(self, step, total_steps, state, *, steered=False):
        if self.blank is None:
            super().start(step, 10**9, {}, steered=True)
            self.blank = [variable.numpy() for variable in self.model.optimizer.variables]
        self._assign(self.model.optimizer.variables, self.blank)

    def suspend(self):
        return [variable.numpy() for variable in self._variables()]

    def resume(self, values):
        self._assign(self._variables(), values)

    def _variables(self):
        return [*self.model.weights, *self.model.optimizer.variables, *self.model.metrics_variables]

    def _assign(self, variables, values):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        for optimizer in self._optimizers:
            optimizer.forget_rate()


def _clock(trainer: KerasTrainer, pace: float) -> Callable[[], float]:
    return lambda: trainer.steps.done * pace * STEP_SECONDS


class Simulation:
    def __init__(self, build: Callable[[], keras.Model], x: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        self._build, self._batch_size = build, batch_size
        model = build()
        self._signature = inputs.for_arrays(model, x, y)
        self._serialized = SerializedModel.pack(model)
        parts = [[records.Part("", array.reshape(len(array), -1))] for array in (x, y)]
        self._pieces = [records.pack(self._signature, parts, skip=False)]
        self._compiled = {}

    def run(
        self,
        training: Training,
        throughputs: Sequence[float],
        epochs: int,
        seed: int,
        watch: Callable[[float, keras.Model], bool] | None = None,
        *,
        lockstep: bool = False,
        late: bool = False,
    ) -> tuple[keras.Model, RunState]:
        """`throughputs` is each worker's time for a step. `watch` sees each new version, and returns True to stop.

        With `lockstep`, workers wait for each epoch to close, as they do under a callback that steers. With `late`,
        replies are as late as they can be with no worker waiting.
        """
        handle, rng = handle_of(model := self._new_model(seed)), np.random.default_rng(seed)
        plan = Plan(
            "run",
            len(throughputs),
            training.optimizer,
            epochs,
            training.synchronous,
            training.max_staleness,
            BarrierPlan(True) if lockstep else None,
            workload=handle.workload(training, self._batch_size),
        )
        now = 0.0
        state = RunState(plan, Snapshot(*handle.starting_point(), seed=seed), lambda: now * SERVER_SECONDS)
        trainers = self._trainers(training, len(throughputs))
        workers = self._loops(state, trainers, training, seed, throughputs)
        for loop in workers:
            loop.exchange = LateExchange if late else InlineExchange
        loops = [loop.run() for loop in workers]

        events, suspended, seen = [(0.0, index) for index in range(len(throughputs))], {}, 0
        waiting, position = [], None
        while (events or waiting) and not state.closed:
            due = state.merger.deadline / SERVER_SECONDS
            if due < (events[0][0] if events else math.inf):
                now = max(now, due)
                state.close_group()
            # As on the server, workers that wait look again when the run has moved on.
            moved = position != (position := (state.weights.current.number, state.ledger.closed_epoch()))
            if moved or not events:
                for index in waiting:
                    heapq.heappush(events, (now, index))
                waiting = []
            now, index = heapq.heappop(events)
            if index in suspended:
                trainers[index].resume(suspended[index])
            try:
                steps = next(loops[index], None)
            except Refusal:
                if not state.closed:
                    raise
                break
            if lockstep:
                state.release_epoch(state.ledger.closed_epoch(), EpochDecision(), {})
            if steps:
                suspended[index] = trainers[index].suspend()
                heapq.heappush(events, (now + steps * throughputs[index] * rng.uniform(0.97, 1.03), index))
            elif steps is not None:  # It has trained nothing since it was last suspended.
                waiting.append(index)
            if watch and state.weights.current.number > seen:
                seen = state.weights.current.number
                handle.write(state.weights.current.tensors)
                if watch(now, model):
                    break
        for worker, loop in enumerate(workers):  # A real one says so in its last heartbeat.
            if loop.begun and loop.checks.shortfall:
                own, merged = loop.checks.shortfall
                state.beat(Beat(worker=str(worker), generation=1, loss=own, merged_loss=merged))
        state.close()
        handle.write(state.weights.current.tensors)
        return model, state

    def _new_model(self, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        return self._build()

    def _trainers(self, training: Training, workers: int) -> list:
        arguments = self._serialized, self._signature, training, self._batch_size, 0
        # Moving statistics are compiled for a number of workers.
        key = training.gradients, training.scale_learning_rate, self._serialized.layout.statistics and workers
        if keras.backend.backend() != "jax" or training.gradients:
            return [self._compiled.get(key) or self._compiled.setdefault(key, SharedTrainer(*arguments))] * workers
        from benchmarks.stateless import Compiled, StatelessTrainer

        if key not in self._compiled:
            self._compiled[key] = Compiled(KerasTrainer(*arguments), self._batch_size, workers)
        return [StatelessTrainer(self._compiled[key], index) for index in range(workers)]

    def _loops(
        self, state: RunState, trainers: list, training: Training, seed: int, throughputs: Sequence[float]
    ) -> list:
        schedule = Schedule(epochs=state.plan.epochs, batch_size=self._batch_size)
        config = WorkerConfig(Address("", 0, ""), "run", seed, keras.backend.backend(), training, schedule, Deadlines())
        rows, manifest = self._shards
        state.set_shards(ShardsReady(digest="", slots=len(throughputs), everywhere=True), manifest.sizes)
        loops = []
        for index, pace in enumerate(throughputs):
            state.scheduler.place(str(index))
            place = state.join(Join(worker=str(index))).resume_position()
            clock = _clock(trainer := trainers[index], pace)
            loops.append(Loop(index, config, DirectClient(state), trainer, rows, place, clock))
        return loops

    @functools.cached_property
    def _shards(self) -> tuple[Rows, Manifest]:
        census = Census()
        cells = [cell for _, cell in shards.cells(0, self._pieces, 1, census)]
        manifest = census.manifest()
        rows = Rows(self._signature, manifest, range(len(manifest.sizes)), 1 << 40)
        rows.receive(cells)
        return rows, manifest
