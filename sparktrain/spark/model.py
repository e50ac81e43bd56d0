"""`SparkModel`: wrap a compiled Keras model, then fit it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras

from sparktrain import checks, settings
from sparktrain.data.feeding import Transform
from sparktrain.driver import export
from sparktrain.driver.callbacks import Callbacks
from sparktrain.driver.run import Run
from sparktrain.errors import DataError, SettingError, SparkTrainError
from sparktrain.model import adapting, batches, builders, files, keras_private, notes, support
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.report import Report
from sparktrain.optimizers import Optimizer
from sparktrain.spark import failures, inference, keras_arguments, mending, prepared
from sparktrain.spark.bundle import ModelBundle, cluster_of, is_distributed, is_frame
from sparktrain.spark.launcher import SparkLauncher
from sparktrain.spark.pairs import ArraySource
from sparktrain.spark.prepared import PreparedData
from sparktrain.spark.validation import Validation
from sparktrain.state.history import scalars
from sparktrain.storage import locate, vanishing

Uri = str | os.PathLike[str]
ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]]
_DEFAULT_COLUMNS = {"features_col": "features", "label_col": "label", "sample_weight_col": None}


class SparkModel:
    """Trains a Keras model on Spark's executors, through a weight server on the driver.

    `model` is a compiled model, or a function that returns one, which the driver and each worker then call.
    docs/api.md describes each argument. `optimizer` is the server's; the model's own runs on the workers.
    """

    def __init__(
        self,
        model: keras.Model | Callable[[], keras.Model],
        *,
        optimizer: str | Optimizer = "adam",
        mode: str = "asynchronous",
        frequency: str | int = "auto",
        max_staleness: int | None = None,
        num_workers: int | None = None,
        scale_learning_rate: bool | str = "auto",
        schedule_steps: str = "auto",
        repartition: bool = True,
        features_col: ColumnNames = "features",
        label_col: ColumnNames | None = "label",
        sample_weight_col: str | Sequence[str | None] | Mapping[str, str | None] | None = None,
        output_col: str = "prediction",
        transform: Transform | None = None,
        handle_invalid: str = "error",
        custom_objects: Mapping[str, Any] | None = None,
        device: str = "auto",
        jit_compile: bool | str = "auto",
        compression: str | None = "auto",
        memory_budget: str | int = "2g",
        table_memory: str | int = "4g",
        host: str | None = None,
        bind_host: str | None = None,
        port: int | range | tuple[int, int] | str | None = None,
        token: str | None = None,
        tls: bool | tuple[Uri, Uri] = False,
        seed: int | None = None,
    ) -> None:
        self.model = builders.model_from(model, "SparkModel")
        self._training = settings.training(
            optimizer=optimizer,
            mode=mode,
            frequency=frequency,
            max_staleness=max_staleness,
            scale_learning_rate=scale_learning_rate,
            schedule_steps=schedule_steps,
            jit_compile=jit_compile,
            compression=compression,
            device=device,
            memory_budget=memory_budget,
            table_memory=table_memory,
            seed=seed,
        )
        self._listen = settings.listen(host=host, bind_host=bind_host, port=port, token=token, tls=tls)
        self._certificate = None if isinstance(own := self._listen.tls, bool) else own.certificate
        self._columns = settings.columns(features=features_col, label=label_col, weight=sample_weight_col)
        if not (isinstance(output_col, str) and output_col):
            raise checks.refuse("output_col", output_col, "a column's name")
        if not (transform is None or callable(transform)):
            raise checks.refuse("transform", transform, "a function of a batch of features")
        self._output_col, self._transform = output_col, transform
        self._workers = None if num_workers is None else checks.whole("num_workers", num_workers, 1)
        self._repartition = checks.one_of("repartition", repartition, [True, False])
        self._invalid = checks.one_of("handle_invalid", handle_invalid, settings.HANDLE_INVALID)
        given = {"features_col": features_col, "label_col": label_col, "sample_weight_col": sample_weight_col}
        self._named = {name: _as_json(value) for name, value in given.items() if value != _DEFAULT_COLUMNS[name]}
        self._lacks_transform = False  # The model was saved with one, and has been loaded with none.
        self._custom_objects = settings.custom_objects(custom_objects)
        self._fitting = threading.Lock()
        self._run: Run | None = None
        self._report: Report | None = None

    @property
    def url(self) -> str | None:
        """The weight server's address, while a fit is running."""
        server = run.server if (run := self._run) else None
        return server.address.url if server else None

    @property
    def token(self) -> str | None:
        """What the server wants as `Authorization: Bearer TOKEN`, while a fit is running."""
        server = run.server if (run := self._run) else None
        return server.address.token if server else None

    @property
    def certificate(self) -> str | None:
        """Under TLS, the server's certificate as PEM: one's own, or the one that was made for the latest fit."""
        return self._certificate

    @property
    def report(self) -> Report | None:
        """The last fit, also if it failed."""
        return self._report

    def prepare(self, data: Any, y: Any = None) -> PreparedData:
        """Read, check, pack and shuffle the rows once. `fit` takes the result in place of `data`.

        It serves any model with the same inputs and labels, also once the source is gone. `unpersist()` frees it, as
        does the end of a `with` block.
        """
        if isinstance(data, PreparedData):
            raise DataError("These rows are prepared already. Give them to fit.")
        support.require_trainable(self.model)
        bundle = self._bundle()
        if not is_frame(data):
            bundle.require_no_weight_column()
        with mending.explained(bundle, data), failures.translated():
            if is_distributed(data):
                bundle.check_executors(data)
            source, cluster = bundle.source(data, y), cluster_of(data)
            cluster.prepare()
            signature = bundle.signature(source.samples)
            shuffle = self._repartition and not (signature.stateful or (signature.batch_size or 1) > 1)
            return prepared.prepare(source, signature, cluster, self._workers, shuffle=shuffle, skip=bundle.skip)

    @keras_arguments.named
    def fit(
        self,
        data: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = 32,
        validation_data: Any = None,
        validation_split: float = 0.0,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        shuffle: bool = True,
        callbacks: Sequence[keras.callbacks.Callback] | None = (),
        output: Uri | None = None,
        checkpoint_dir: Uri | None = None,
        resume: bool = True,
        verbose: int | str = "auto",
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_freq: int | Collection[int] = 1,
        validation_batch_size: int | None = None,
    ) -> keras.callbacks.History:
        """Train `self.model` from the weights that it has now, or from the newest checkpoint in `checkpoint_dir`.

        `data` is a DataFrame, an RDD of (x, y), an array with labels `y`, or what `prepare` has made of one.
        `batch_size` is per worker, and `steps_per_epoch` counts the batches of all workers together.
        `output` is where to write the `.keras` file; it is tried before training starts.
        If fit raises or is interrupted, the model holds the latest good weights.
        """
        schedule = settings.schedule(
            epochs=epochs,
            batch_size=32 if batch_size is None else batch_size,
            shuffle=shuffle,
            steps_per_epoch=steps_per_epoch,
            initial_epoch=initial_epoch,
        )
        checks.one_of("resume", resume, [True, False])
        settings.verbose(verbose)
        support.require_trainable(self.model, self._training)
        adapting.require_adapted(self.model)
        bundle, class_weight = self._bundle(data), settings.class_weight(class_weight)
        hooks = Callbacks.checked(callbacks, self.model, self._training, validation_freq)
        batches.check_callbacks(self.model, hooks.items)
        if not (is_frame(data) or isinstance(data, PreparedData)):
            bundle.require_no_weight_column()
        with self._one_fit(), mending.explained(bundle, data, validation_data):
            with failures.translated():
                # Arrays are checked first, since that needs no Spark.
                source = None if is_distributed(data) else bundle.source(data, y, sample_weight)
                difference = bundle.check_executors(data)
                source, cluster = source or bundle.source(data, y, sample_weight), cluster_of(data)
                validation = Validation.checked(bundle, validation_data, validation_split, validation_batch_size)
                listen = cluster.listen(self._listen)
            target = None if output is None else cluster.lasting("output", output)
            folder = None if checkpoint_dir is None else cluster.lasting("checkpoint_dir", checkpoint_dir)
            for name, path in hooks.paths():
                vanishing.warn_of(name, path)
            self._note_feeding()
            if target:
                export.check_target(self.model, target, self._custom_objects)
            launcher = SparkLauncher(
                bundle=bundle,
                cluster=cluster,
                source=source,
                validation=validation,
                random_split=bool(validation.share) and not isinstance(source, ArraySource),
                class_weight=class_weight,
                training=self._training,
                schedule=schedule,
                callbacks=hooks,
                num_workers=self._workers,
                repartition=self._repartition,
                checkpoints=folder is not None,
                saves=target is not None,
                other_versions=difference,
            )
            self._run = Run(
                self.model, launcher, self._training, schedule, listen, callbacks=hooks, output=target, verbose=verbose
            )
            self._certificate = self._run.certificate
            about: dict[str, Any] = {"validation_split": validation_split, "validation_freq": validation_freq}
            about |= {"validation_batch_size": validation_batch_size, "class_weight": class_weight}
            return self._run.fit(folder, resume=resume, about=about)

    @keras_arguments.named
    def predict(self, data: Any, *, batch_size: int | None = None, verbose: int | str = 0, scalar: bool = False) -> Any:
        """The model's raw output, with the weights that it has now.

        A DataFrame gives a DataFrame with `output_col` added, and an RDD of x gives an RDD of outputs. Both are lazy,
        and computed on the executors. Arrays give arrays, computed here. With `scalar`, an output of one number makes
        a column of doubles, as Spark's evaluators take it, and not of arrays.
        """
        progress = Progress(verbose=settings.verbose(verbose))
        bundle, scalar = self._bundle(), checks.one_of("scalar", scalar, [True, False])
        with failures.translated(), mending.explained(bundle, data, labels=False):
            result = inference.predict(bundle, data, self._output_col, _batch_size(batch_size), scalar=scalar)
        if not is_distributed(data):
            progress.finished("Predicted", {})
        return result

    @keras_arguments.named
    def evaluate(
        self,
        data: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        sample_weight: Any = None,
        verbose: int | str = 0,
        return_dict: bool = True,
    ) -> Any:
        """The loss and the metrics on all of `data`, as Keras's evaluate gives them, but by default as a dict."""
        checks.one_of("return_dict", return_dict, [True, False])
        progress, bundle = Progress(verbose=settings.verbose(verbose)), self._bundle(data)
        with failures.translated(), mending.explained(bundle, data):
            results, scored = inference.evaluate(bundle, data, y, sample_weight, _batch_size(batch_size))
        progress.finished("Evaluated", scalars(results))
        return results if return_dict else keras_private.as_list(scored, results)

    def table(self, layer: str | keras.Layer) -> Any:
        """A ServerEmbedding's vectors as they are now: a lazy DataFrame of `id` and `vector`. Give it or its name."""
        with failures.translated():
            return inference.table(self.model, layer)

    def save(self, uri: Uri) -> None:
        """Write the model as a plain `.keras` file. A file that is there is replaced atomically."""
        self._note_feeding()
        export.publish(self.model, locate(uri))
        vanishing.warn_of("save", uri)
        export.warn_if_unloadable(self.model, self._custom_objects)

    @contextlib.contextmanager
    def _one_fit(self) -> Iterator[None]:
        if not self._fitting.acquire(blocking=False):
            raise SparkTrainError("This SparkModel is already being fitted. Give each concurrent fit its own model.")
        try:
            self._report = None
            yield
        finally:
            self._report, self._run = self._run.report if self._run else None, None
            self._fitting.release()

    def _matches(self, data: PreparedData) -> bool:
        try:
            source = data._open()
            if isinstance(source, prepared.StoredSource):
                source.require_match(self._bundle().signature(source.samples))
        except DataError:
            return False
        return True

    def _note_feeding(self) -> None:
        own = notes.of(self.model)
        own.columns, own.transform = self._named, self._transform is not None or self._lacks_transform

    def _bundle(self, data: Any = None) -> ModelBundle:
        if self._lacks_transform:
            raise SettingError(
                "The model was saved with a transform, which its file cannot hold, so it takes no raw rows.\n"
                "Pass the same as load(uri, transform=...), or transform=None for rows that have been through it."
            )
        skip = data._skip if isinstance(data, PreparedData) else self._invalid == "skip"
        device, keeps_nan = self._training.device, self._invalid == "keep"
        return ModelBundle(self.model, self._columns, self._transform, self._custom_objects, skip, device, keeps_nan)


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def _batch_size(value: Any) -> int | None:
    return settings.optional_count("batch_size", value)


def load(
    uri: Uri, *, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True, **settings: Any
) -> SparkModel:
    """Open a `.keras` file from local disk, HDFS or any store that Hadoop reaches. `.model` is the Keras model.

    `settings` are `SparkModel`'s arguments. The columns default to those that the model was saved with.
    """
    model = files.load(locate(uri), custom_objects=custom_objects, safe_mode=safe_mode)
    stored = notes.of(model)
    loaded = SparkModel(model, custom_objects=custom_objects, **stored.columns | settings)
    loaded._lacks_transform = stored.transform and "transform" not in settings
    return loaded
