"""A run's workers as the tasks of a Spark job: how many there are, which rows each gets, and how they start."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

from sparktrain.data import batching, ragged
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.signature import Signature
from sparktrain.driver import resuming
from sparktrain.driver.finishing.result import nothing_to_train
from sparktrain.driver.job import Job
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import ClusterError, SettingError
from sparktrain.framework.callbacks import Callbacks
from sparktrain.protocol.shards import ShardsReady
from sparktrain.settings import Schedule, Training
from sparktrain.spark import failures, slots, sources, tasks
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.dispatcher import Dispatcher
from sparktrain.spark.partitioning import Partitioner
from sparktrain.spark.prepared import StoredSource
from sparktrain.spark.shards import Cutter, ShardStore
from sparktrain.spark.sources import Source
from sparktrain.spark.tasks import ShardTask, Task
from sparktrain.spark.validation import Validation
from sparktrain.state.snapshot import Snapshot
from sparktrain.state.workload import useful_workers
from sparktrain.worker.config import WorkerConfig

# Every worker reads all of data this small. Then none has to end its task to take over rows, which would take longer.
EVERYWHERE_BYTES = 32 << 20


@dataclass(kw_only=True)
class SparkLauncher(Launcher):
    bundle: ModelBundle
    cluster: Cluster | ConnectCluster
    source: Source
    validation: Validation
    random_split: bool  # Whether the validation rows are drawn at random from the others.
    class_weight: Mapping[int, float] | None
    training: Training
    schedule: Schedule
    callbacks: Callbacks
    num_workers: int | None
    repartition: bool
    checkpoints: bool
    saves: bool  # The fit has an output.
    other_versions: str | None = None  # How the executors' packages differ from the driver's.

    def __post_init__(self) -> None:
        """A model that does not fit the rows is refused before the run touches its folder."""
        with failures.translated():
            self.cluster.prepare()
            self._signature: Signature = self._settled_signature()
            self.bundle.handle.try_training(self._signature, saves=self.saves)
        if isinstance(self.source, StoredSource):
            self.source.require_match(self._signature)
            self.repartition = True  # They have no partitions of the user's to keep.

    def fingerprint(self, stored: Fingerprint) -> Fingerprint:
        with failures.translated():
            found, fields = self._fingerprint_of(self.source), self._signature.fields
            if found == stored or found.rows != stored.rows or isinstance(self.source, StoredSource):
                return found
            # The run that wrote it may have held sparse vectors dense, as all did up to checkpoint format 4.
            dense = replace(self._signature, fields=tuple(replace(one, sparse=False) for one in fields))
            return found if dense.fields == fields else sources.fingerprint(self.source, dense, skip=self.bundle.skip)

    def prepare(self, start: Snapshot, undo: ExitStack) -> Setup:
        bundle, signature = self.bundle, self._signature
        with failures.translated():
            self._shipped = self.cluster.ship(bundle.ship_to_train(signature), undo)
            if self.other_versions and (preflight := self.cluster.preflight()):
                preflight.check_model(self.other_versions, self._shipped.open, bundle.handle.backend, bundle.device)
            self._sharded = self._can_shard(start)
            self._workers = workers = self._count_workers(start)
            shuffled = self.repartition and workers > 1
            batching.check_partitioning(signature, self.schedule, shuffled=shuffled, random_split=self.random_split)
            self._can_wait = self._sharded or self._run_at_once()
            yielding = self.cluster if self._sharded and isinstance(self.cluster, Cluster) else None
            self._rows, held, validate, needs_slots = self.validation.prepare(
                bundle, self.source, self.schedule.batch_size, undo, yielding
            )
            self._fingerprints = self.checkpoints and start.fingerprint is None
            self._held_out = self._fingerprint_of(held) if held and self._fingerprints else Fingerprint()
        if self.callbacks.items and not validate:
            bundle.handle.scorer(signature).build_metrics()
        if self._sharded:
            self._store = self._rows.store if isinstance(self._rows, StoredSource) else None
            if not self._store:
                self._store = ShardStore(signature, self.cluster.session)
                undo.callback(self._store.free)
        ui, proxy = self.cluster.ui_url(), self.cluster.proxy_path()
        setup = Setup(workers, validate, self._can_wait, self._slots, self._may_shrink, ui, sharded=self._sharded)
        return replace(setup, proxy_path=proxy, per_partition=not self.repartition, needs_slots=needs_slots)

    def launch(self, config: WorkerConfig, server: ServerProcess) -> Job:
        description = f"sparktrain: fit {self.bundle.model.name} at {config.address.url}"
        return (self._launch_on_shards if self._sharded else self._launch_on_own_rows)(config, server, description)

    def _launch_on_shards(self, config: WorkerConfig, server: ServerProcess, description: str) -> Job:
        """Cut the rows into shards, unless that is done. Then workers claim them: see `ShardTask`."""
        cluster, store, abort = self.cluster, self._store, self.cluster.abort()
        assert isinstance(cluster, Cluster)
        assert store
        fill = None
        if not store.filled:
            with failures.translated():
                check = partial(tasks.check_executor, config, may_be_starting=True)
                cutter = Cutter.for_job(self._workers, self._rows.partitions() or 1, abort, check)
                fill = partial(store.fill, self._rows.shuffled(self._signature, cutter, skip=self.bundle.skip), cutter)

        def run() -> None:
            if fill:
                fill()
            if not (manifest := store.manifest).rows:
                raise nothing_to_train(manifest.skipped)
            planned = min(self._workers, self._useful_workers(manifest.rows)) if self._may_shrink else self._workers
            workers, client = min(planned, manifest.rows), server.client(config.deadlines.retry)
            window = self.schedule.epoch_rows
            ready = ShardsReady(
                digest=manifest.digest(config.seed) + (f"-{window}" if window else ""),
                epoch_rows=window,
                slots=min(workers, cluster.slots_now()),
                workers=planned,
                everywhere=manifest.nbytes <= min(EVERYWHERE_BYTES, self.training.memory_budget // 4),
                rows_skipped=manifest.skipped,
                fingerprint=str(manifest.fingerprint + self._held_out) if self._fingerprints else None,
            )
            client.set_shards(ready, manifest.sizes)
            share = math.ceil((window or manifest.rows) / ready.slots)
            task = ShardTask(config, self._signature, self._shipped, manifest, share)
            Dispatcher(store, task, client, description).run(workers, ready.slots)

        return cluster.start(run, abort, config, description)

    def _launch_on_own_rows(self, config: WorkerConfig, server: ServerProcess, description: str) -> Job:
        """One stage checks, packs and shuffles the rows. In the next, each task is a worker: see `Task.train`."""
        partitioner = Partitioner(
            self._workers, config.seed, keep_partitions=not self.repartition, fingerprints=self._fingerprints
        )
        task = Task(config, self._signature, self._shipped, self.cluster.abort(), self._held_out)
        with failures.translated():
            action = self._rows.action(task, partitioner, skip=self.bundle.skip)
        job = self.cluster.start(action, task.abort, config, description)
        if not self._can_wait:
            return job
        return slots.SlotWatch(job, server.client(slots.PATIENCE_SECONDS), self._needy, config.deadlines.retry)

    def _settled_signature(self) -> Signature:
        """For a model that sees the zeros which fill up its rows, it takes a pass over them to find the longest."""
        bundle, source = self.bundle, self.source
        if not batching.needs_one_length(signature := bundle.signature(source.samples, self.class_weight)):
            return signature
        found = source.scan(signature, partial(ragged.extremes, signature), skip=bundle.skip)
        bundle.handle.settle_lengths(signature, ragged.extremes(signature, 0, ((one, 0) for one in found)))
        return bundle.signature(source.samples, self.class_weight)

    def _fingerprint_of(self, source: Source) -> Fingerprint:
        if isinstance(source, StoredSource) and source.store:
            return source.store.manifest.fingerprint
        return sources.fingerprint(source, signature=self._signature, skip=self.bundle.skip)

    def _can_shard(self, start: Snapshot) -> bool:
        """docs/shards.md says why each of the others needs workers that have rows of their own."""
        signature = self._signature
        keeps_order = not (self.repartition and self.schedule.shuffle) or signature.stateful
        counts_own_rows = self.training.synchronous or start.layout.tables or (signature.batch_size or 1) > 1
        mid_epoch = resuming.needs_own_rows(start) and self.num_workers in (None, start.workers)
        return isinstance(self.cluster, Cluster) and not (keeps_order or counts_own_rows or mid_epoch)

    def _count_workers(self, start: Snapshot) -> int:
        partitions = None if self.repartition else self.source.partitions()
        if partitions and self.num_workers not in (None, partitions):
            raise SettingError(
                f"repartition=False gives each of the data's {partitions} partitions a worker, but num_workers is "
                f"{self.num_workers}. Leave num_workers out."
            )
        had = start.workers if start.changes else 0
        # A resumed run keeps its workers where rows of their own or the schedule depend on them. Else it may get more.
        keeps = not self._sharded or self.training.schedule_steps == "worker"
        given = partitions or self.num_workers or (had if keeps else 0)
        self._fewest = max(had, 1)
        self._slots = slots = None if given else self.cluster.slots(self.deadlines().idle)
        self._may_shrink = False
        if slots is None or slots <= self._fewest:
            return given or self._fewest
        if not (rows := self.schedule.epoch_rows) and self._sharded:
            self._may_shrink = True  # Cutting the shards counts the rows, which saves reading them twice.
            return slots
        return min(slots, self._useful_workers(rows or self.source.count_rows() * (1 - self.validation.share)))

    def _useful_workers(self, rows: float) -> int:
        schedule = self.schedule
        steps = math.ceil(rows / schedule.batch_size) * (schedule.epochs - schedule.initial_epoch)
        return min(max(useful_workers(steps), self._fewest), schedule.steps_per_epoch or steps or 1)

    def _run_at_once(self) -> bool:
        """Whether workers are to wait for each other. Where they must and cannot, it raises."""
        if not (self.training.synchronous or self.callbacks.may_steer):
            return False
        most = self.cluster.most_slots(self.deadlines().idle) or self._workers
        if self._workers > most and self._needy:
            raise ClusterError(slots.too_few(self._needy, self._workers, f"the cluster has {most} task slots"))
        return self._workers <= most

    @cached_property
    def _needy(self) -> str | None:
        """The name of what needs all workers to run at once."""
        return "Synchronous mode" if self.training.synchronous else self.callbacks.steering
