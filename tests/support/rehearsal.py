"""A whole fit in this process: the product's workers, server state, epoch hooks and history, without Spark or HTTP."""

import io
from dataclasses import replace

from benchmarks.simulation import DirectClient, SharedTrainer
from sparktrain.data.feeding import Feeder
from sparktrain.driver.following.epoch_hooks import EpochHooks
from sparktrain.driver.following.epochs import Epochs, history_of
from sparktrain.model.callbacks import KerasCallbacks
from sparktrain.model.frameworks import handle_of
from sparktrain.model.metrics import KerasScorer, Results
from sparktrain.model.signature import inputs
from sparktrain.model.trial import observe
from sparktrain.monitoring.progress import Progress
from sparktrain.protocol.client import Pulled
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.replies import EpochMetrics
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.scoring.evaluate import all_rows
from sparktrain.state.run import RunState
from tests.support.server import status_of
from tests.support.worker import Bench


class DriverClient(DirectClient):
    def status(self):
        return status_of(self.state)

    def snapshot(self, decode, *, slots, fixed):
        data = bytes(self.state.snapshot(slots=slots, fixed=fixed).encode(checksum=False))
        return decode(io.BytesIO(data), len(data))

    def history(self, after):
        return [EpochMetrics(**one) for one in self.state.history.between(after, self.state.ledger.closed_epoch())]

    def epoch_weights(self, epoch):
        version = self.state.epoch_barrier.weights(epoch)
        return Pulled(version.number, {one.key: version.tensors[one.key] for one in self.state.changing}, None)

    def release_epoch(self, *parts):
        self.state.release_epoch(*parts)

    def metric_state(self, epoch):
        state = self.state.history.states.get(epoch)
        return state.tensors if state else {}

    def set_metrics(self, epoch, results):
        self.state.history.set_results(epoch, results)


class Rehearsal(Bench):
    """The workers take turns on one copy of the model, so that it is compiled once."""

    def __init__(self, model, x, y, *, callbacks=(), validation=None, **options):
        super().__init__(
            model, x, y, **{"shuffle": False, "scale_learning_rate": False, "jit_compile": False} | options
        )
        observe(model, self.signature)
        self._trainer, self._validation = None, validation
        self.begin(self.start, callbacks)

    def begin(self, start, callbacks=(), saved=None):
        """Again for a resume, with a checkpoint's snapshot and the state of its callbacks."""
        watching, validate = KerasCallbacks.checked(callbacks, self.model, self.training), None
        if self._validation:
            source = ModelBundle(self.model, {}, None, {}, False, "auto").source(*self._validation)
            signature = inputs.signature_of(self.model, source.samples, None)
            rows = all_rows(source, signature, skip=False)
            validate = (
                handle_of(self.model).scorer(signature, self.config.schedule.batch_size).validator(lambda: [rows])
            )
        elif watching.items:
            KerasScorer(self.model, Feeder(self.signature)).build_metrics()
        self.hooks = None
        if watching.items or validate:
            self.hooks = EpochHooks(
                handle_of(self.model), watching, validate, self.config.schedule, lockstep=watching.may_steer
            )
            self.hooks.begin(history_of(start), start.epoch, saved)
        self.epochs = Epochs(start, self.plan.epochs, Progress(verbose=0), self.hooks, Results(self.model))
        self._serve(start)

    def restore(self, start):
        """As after the death of the server."""
        self.epochs.rewind(start)
        self._serve(start)

    def _serve(self, start):
        self.state = RunState(replace(self.plan, barrier_plan=self.epochs.barrier_plan()), start, lambda: 0.0)

    def train(self, until=lambda: False):
        """With new attempts for all workers. If `until` cuts them off, their rounds under way are lost."""
        batch = self.config.schedule.batch_size
        trainer = self._trainer = self._trainer or SharedTrainer(
            self.serialized, self.signature, self.training, batch, 0
        )
        loops, suspended = [self.loop(index, trainer) for index in range(self.plan.workers)], {}
        while loops and not until():
            loop = loops.pop(0)
            if loop in suspended:
                trainer.resume(suspended[loop])
            try:
                if next(loop, None) is not None:
                    suspended[loop] = trainer.suspend()
                    loops.append(loop)
            except Refusal:
                assert self.epochs.stopped
            if not until():
                self.epochs.catch_up(DriverClient(self.state), self.state.ledger.closed_epoch())

    def fit(self):
        """Returns what Keras has in `History.history`."""
        self.train()
        if not self.epochs.stopped:
            self.merged()
        if self.hooks:
            self.hooks.runner.end()
        epochs = [logs for _, logs in sorted(self.epochs.history.items())]
        return {name: [logs[name] for logs in epochs] for name in epochs[0]}
