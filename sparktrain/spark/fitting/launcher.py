"""A run's workers as the tasks of a Spark job: how many there are, which rows each gets, and how they start."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

from sparktrain.advice import marked
from sparktrain.data import batching, ragged, shards
from sparktrain.data.fingerprint import Fingerprint
from sparktrain.data.signature import Signature
from sparktrain.driver.finishing.result import nothing_to_train
from sparktrain.driver.job import Job
from sparktrain.driver.launcher import Launcher, Setup
from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import SettingError
from sparktrain.framework.callbacks import Callbacks
from sparktrain.protocol.claims import MAX_SHARDS, ShardsReady
from sparktrain.settings import Schedule, Training
from sparktrain.spark import failures
from sparktrain.spark.bundle import ModelBundle
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.connect import ConnectCluster
from sparktrain.spark.fitting import servers, tasks
from sparktrain.spark.fitting.dispatcher import Dispatcher
from sparktrain.spark.fitting.store import Cutter, Store
from sparktrain.spark.fitting.supervisor import retried, supervised
from sparktrain.spark.fitting.tasks import WorkerTask
from sparktrain.spark.fitting.validation import Validation
from sparktrain.spark.sources.pairs import ArraySource
from sparktrain.spark.sources.prepared import StoredSource
from sparktrain.spark.sources.source import Source, fingerprint_of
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
    ports: range  # That a server may listen on.
    other_versions: str | None = None  # How the executors' packages differ from the driver's.

    def __post_init__(self) -> None:
        """A model that does not fit the rows is refused before the run touches its folder."""
        with failures.translated():
            self.cluster.prepare()
            self._signature: Signature = retried(self._settled_signature)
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
            return found if dense.fields == fields else self._fingerprint_of(self.source, dense)

    def prepare(self, start: Snapshot, undo: ExitStack) -> Setup:
        bundle, signature = self.bundle, self._signature
        self._supervisor = undo.enter_context(supervised())
        with failures.translated():
            self._shipped = self.cluster.ship(bundle.ship_to_train(signature), undo)
            if self.other_versions and (preflight := self.cluster.preflight()):
                preflight.check_model(self.other_versions, self._shipped.open, bundle.handle.backend, bundle.device)
            self._make_room_for_servers(undo)
            self._workers = workers = retried(lambda: self._count_workers(start))
            self._streams = self._count_streams(start)
            shuffled = self.repartition and workers > 1
            batching.check_partitioning(signature, self.schedule, shuffled=shuffled, random_split=self.random_split)
            yielding = None if self._takes_whole_batches else self.cluster  # Only the driver can cut such batches.
            self._rows, held, validate, needs_slots = retried(
                lambda: self.validation.prepare(bundle, self.source, self.schedule.batch_size, undo, yielding)
            )
            self._fingerprints = self.checkpoints and start.fingerprint is None
            self._held_out = self._fingerprint_of(held) if held and self._fingerprints else Fingerprint()
        if self.callbacks.items and not validate:
            bundle.handle.scorer(signature).build_metrics()
        if isinstance(self._rows, StoredSource) and self._rows.store and not self._streams:
            self._store: Store = self._rows.store
        else:
            self._store = self.cluster.store(signature)
            undo.callback(self._store.free)
        return Setup(
            workers,
            partial(self._supervisor.retried, validate) if validate and needs_slots else validate,
            slots=self._slots,
            may_shrink=self._may_shrink,
            spark_ui=self.cluster.ui_url(),
            starts_early=True,
            per_partition=not self.repartition,
            needs_slots=needs_slots,
            proxy_path=self.cluster.proxy_path(),
        )

    def launch_servers(self, config: WorkerConfig) -> Job:
        task, count = servers.ServerTask(config, self.ports), self._server_tasks
        description = f"sparktrain: {count} more weight servers for {config.address.url}"
        return self.cluster.start(
            lambda: self.cluster.run_apart(task, count), self.cluster.abort(), config, description
        )

    def launch(self, config: WorkerConfig, server: ServerProcess) -> Job:
        """Cut the rows into shards, unless that is done. Then workers claim them: see `WorkerTask`."""
        cluster, store, abort = self.cluster, self._store, self.cluster.abort()
        description = f"sparktrain: fit {self.bundle.handle.name} at {config.address.url}"

        def run() -> None:
            if not store.filled:
                self._supervisor.retried(lambda: self._cut(config, abort))
            ready, client = self._ready(store.manifest, config.seed), server.client(config.deadlines.retry)
            client.set_shards(ready, store.manifest.sizes)
            task = WorkerTask(config, self._signature, self._shipped, store.manifest)
            dispatcher = Dispatcher(
                store, task, client, lambda index: cluster.handle(f"{description}, worker {index}"), self._supervisor
            )
            dispatcher.run(min(ready.workers or 1, store.manifest.rows), ready.slots)

        return cluster.start(run, abort, config, description)

    def _cut(self, config: WorkerConfig, abort: failures.AbortSignal) -> None:
        rows, signature, skip, counts = self._rows, self._signature, self.bundle.skip, None
        if isinstance(rows, ArraySource) and not self.repartition:
            rows = rows.stretched(self._streams, signature)
        if not self.schedule.shuffle:
            counts = rows.count_by_partition(signature, skip=skip)
        cutter = Cutter(
            Cutter.parts_for(self._workers, rows.partitions()),
            abort,
            partial(tasks.check_executor, config, may_be_starting=True),
            shards.Arrangement(self._streams, counts, dealt=self.repartition),
            self._store.cell_bytes,
            self._workers,
        )
        self._store.fill(rows.shuffled(signature, cutter, skip=skip), cutter)

    def _ready(self, manifest: shards.Manifest, seed: int) -> ShardsReady:
        if not manifest.rows:
            raise nothing_to_train(manifest.skipped)
        for rows in manifest.stream_rows if manifest.streams else ():
            self._signature.require_whole_batches(rows, "a worker's share of the data")
        largest = max(manifest.sizes) * manifest.nbytes // manifest.rows  # A worker holds a few copies of one shard.
        if manifest.streams > 1 and largest > max(self.training.memory_budget // 4, 8 * shards.SHARD_BYTES):
            raise SettingError(
                f"The largest of the {manifest.streams:,} partitions is too large for a worker's memory.\n",
                *marked("Make the partitions fewer or more even, or raise `memory_budget`."),
            )
        workers = min(self._workers, self._useful_workers(manifest.rows)) if self._may_shrink else self._workers
        is_small = manifest.nbytes <= min(EVERYWHERE_BYTES, self.training.memory_budget // 4)
        return ShardsReady(
            digest=manifest.digest(seed, self.schedule),
            epoch_rows=self.schedule.epoch_rows,
            slots=min(workers, manifest.rows, max(1, self.cluster.slots_now() - self._server_tasks)),
            workers=workers,
            streams=manifest.streams,
            shuffle=self.schedule.shuffle,
            everywhere=is_small and not manifest.streams,  # A worker judges the merged model by the rows that it holds.
            rows_skipped=manifest.skipped,
            fingerprint=str(manifest.fingerprint + self._held_out) if self._fingerprints else None,
        )

    def _settled_signature(self) -> Signature:
        """For a model that sees the zeros which fill up its rows, it takes a pass over them to find the longest."""
        bundle, source = self.bundle, self.source
        if not batching.needs_one_length(signature := bundle.signature(source.samples, self.class_weight)):
            return signature
        found = source.scan(signature, partial(ragged.extremes, signature), skip=bundle.skip)
        bundle.handle.settle_lengths(signature, ragged.extremes(signature, 0, ((one, 0) for one in found)))
        return bundle.signature(source.samples, self.class_weight)

    def _fingerprint_of(self, source: Source, signature: Signature | None = None) -> Fingerprint:
        if isinstance(source, StoredSource) and source.store:
            return source.store.manifest.fingerprint
        return retried(lambda: fingerprint_of(source, signature or self._signature, skip=self.bundle.skip))

    @cached_property
    def _partitions(self) -> int | None:
        """The user's, if each is to stay together."""
        return None if self.repartition else self.source.partitions()

    @property
    def _in_streams(self) -> bool:
        """Whether rows must stay together, or in order."""
        return self._takes_whole_batches or not (self.repartition and self.schedule.shuffle)

    @property
    def _takes_whole_batches(self) -> bool:
        return bool(self._signature.stateful) or (self._signature.batch_size or 1) > 1

    def _count_streams(self, start: Snapshot) -> int:
        """A run that resumes in mid-epoch keeps its streams, whatever its workers."""
        had = start.shards.streams if start.shards and start.shards.open_epochs_done else 0
        if self.repartition and self._takes_whole_batches:  # Such rows cannot be dealt, so it has one worker.
            had = 0
        if (streams := (self._partitions or had or self._workers) if self._in_streams else 0) > MAX_SHARDS:
            raise SettingError(
                f"The rows must stay in {streams:,} parts, and the most is {MAX_SHARDS:,}.\n"
                "Call coalesce on the data, or use fewer workers."
            )
        return streams

    @property
    def _server_tasks(self) -> int:
        return self.training.num_servers - 1

    @cached_property
    def _free_slots(self) -> int:
        return self.cluster.slots(self.deadlines().idle) - self._server_tasks

    def _make_room_for_servers(self, undo: ExitStack) -> None:
        if tasks := self._server_tasks:
            servers.require_ports(self.ports, tasks + 1)
            if not self.cluster.is_dynamic:
                slots, check = self._free_slots + tasks, self._supervisor.cancellation.check
                undo.enter_context(servers.slots_reserved(self.cluster.session, tasks, slots, check))

    def _count_workers(self, start: Snapshot) -> int:
        partitions, had = self._partitions, start.workers if start.changes else 0
        if partitions and self.num_workers not in (None, partitions) and not had:
            raise SettingError(
                f"repartition=False gives each of the data's {partitions} partitions a worker, but num_workers is "
                f"{self.num_workers}. Leave num_workers out."
            )
        # A resumed run keeps its workers where its streams or the schedule depend on them. Else it may get more.
        keeps = self._in_streams or self.training.schedule_steps == "worker"
        given = self.num_workers or partitions or (had if keeps else 0)
        self._fewest = max(had, 1)
        self._slots = slots = None if given else max(1, self._free_slots)
        self._may_shrink = False
        if slots is None or slots <= self._fewest:
            return given or self._fewest
        if not (rows := self.schedule.epoch_rows) and not self._in_streams:
            self._may_shrink = True  # Cutting the shards counts the rows, which saves reading them twice.
            return slots
        return min(slots, self._useful_workers(rows or self.source.count_rows() * (1 - self.validation.share)))

    def _useful_workers(self, rows: float) -> int:
        schedule = self.schedule
        steps = math.ceil(rows / schedule.batch_size) * (schedule.epochs - schedule.initial_epoch)
        return min(max(useful_workers(steps), self._fewest), schedule.steps_per_epoch or steps or 1)
