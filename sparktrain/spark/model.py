"""`SparkModel`: wrap a compiled Keras model or a `TorchModel`, then fit it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparktrain import checks, settings
from sparktrain.driver.run import Run
from sparktrain.errors import DataError, SettingError, SparkTrainError
from sparktrain.framework.handle import ModelHandle
from sparktrain.model.frameworks import handle_of, model_from
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.report import Report
from sparktrain.settings import FIT, MODEL, OPTIONS, Uri
from sparktrain.spark import failures, keras_arguments
from sparktrain.spark.bundle import ModelBundle, cluster_of, is_distributed, is_frame
from sparktrain.spark.fitting.launcher import SparkLauncher
from sparktrain.spark.fitting.supervisor import retried, supervised
from sparktrain.spark.fitting.validation import Validation
from sparktrain.spark.scoring import inference
from sparktrain.spark.sources import mending, prepared
from sparktrain.spark.sources.pairs import ArraySource
from sparktrain.spark.sources.prepared import PreparedData
from sparktrain.state.history import scalars
from sparktrain.storage import locate, vanishing

if TYPE_CHECKING:
    import keras

    from sparktrain.model.pytorch.model import TorchModel

_SAVED_COLUMNS = ("features_col", "label_col", "sample_weight_col")
_CALLBACK_REMEDY = "Give file:///... for a shared mount, or call save with a URI from a callback of your own."
_TRACKED = ("validation_split", "validation_freq", "validation_batch_size", "class_weight")


class SparkModel:
    """Trains a model on Spark's executors, through a weight server on the driver.

    `model` is a compiled Keras model; or a function that returns one, which the driver and each worker then call;
    or a `TorchModel`. It is trained in place, and is `.model`. Different `SparkModel`s may fit at once, on threads.
    """

    @settings.shows(settings.taken_by(MODEL))
    def __init__(self, model: keras.Model | Callable[[], keras.Model] | TorchModel, **options: Any) -> None:
        self.model = model_from(model)
        self._options = options = settings.checked(options, MODEL)
        self._training, self._listen = settings.training(**options), settings.listen(**options)
        self._certificate = own.certificate if (own := self._listen.credentials) else None
        self._columns = settings.columns(
            features=options["features_col"], label=options["label_col"], weight=options["sample_weight_col"]
        )
        self._skip, self._keeps_nan = options["handle_invalid"] == "skip", options["handle_invalid"] == "keep"
        self._lacks_transform = False  # The model was saved with one, and has been loaded with none.
        self._custom_objects = settings.custom_objects(options["custom_objects"])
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
        """The last fit's `Report`, also if it failed. None if it failed before its server was up."""
        return self._report

    @supervised()
    def prepare(self, data: Any, y: Any = None) -> PreparedData:
        """Read, check, pack and shuffle the rows once. `fit` takes the result in place of `data`.

        It serves any model with the same inputs and labels, also once the source is gone. `unpersist()` frees it, as
        does the end of a `with` block.
        """
        if isinstance(data, PreparedData):
            raise DataError("These rows are prepared already. Give them to fit.")
        self._handle.require_trainable()
        bundle = self._bundle()
        if not is_frame(data):
            bundle.require_no_weight_column()
        with mending.explained(bundle, data), failures.translated():
            if is_distributed(data):
                bundle.check_executors(data)
            source, cluster = bundle.source(data, y), cluster_of(data)
            cluster.prepare()
            signature = retried(lambda: bundle.signature(source.samples))
            shuffle = self._options["repartition"] and not (signature.stateful or (signature.batch_size or 1) > 1)
            workers = self._options["num_workers"]
            return retried(
                lambda: prepared.prepare(source, signature, cluster, workers, shuffle=shuffle, skip=bundle.skip)
            )

    @keras_arguments.named
    @settings.shows(settings.taken_by(FIT))
    @supervised()
    def fit(
        self,
        data: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = (),
        **options: Any,
    ) -> keras.callbacks.History:
        """Train `self.model` from the weights that it has now, or from the newest checkpoint in `checkpoint_dir`.

        Returns a Keras `History`, whose metrics cover the rows of all workers. If it raises or is interrupted, the
        model holds the latest good weights.

        Args:
            data: a DataFrame, an RDD of (x, y), arrays, or what `prepare` has made of one
            y: the labels, with arrays
            sample_weight: each row's weight in the loss, with arrays
            callbacks: they run on the driver, once per epoch
        """
        options = settings.checked(options, FIT)
        schedule = settings.schedule(**options)
        output, checkpoint_dir, validation_data = (
            options["output"],
            options["checkpoint_dir"],
            options["validation_data"],
        )
        self._handle.require_trainable(self._training)
        bundle = self._bundle(data)
        hooks = bundle.handle.check_callbacks(callbacks, self._training, options["validation_freq"])
        if not (is_frame(data) or isinstance(data, PreparedData)):
            bundle.require_no_weight_column()
        progress = Progress(verbose=options["verbose"])
        with self._one_fit(), mending.explained(bundle, data, validation_data):
            with failures.translated():
                # Arrays are checked first, since that needs no Spark.
                source = None if is_distributed(data) else bundle.source(data, y, sample_weight)
                with progress.during("Waiting for executors"):
                    difference = bundle.check_executors(data)
                source, cluster = source or bundle.source(data, y, sample_weight), cluster_of(data)
                validation = Validation.checked(
                    bundle, validation_data, options["validation_split"], options["validation_batch_size"]
                )
                listen = cluster.listen(self._listen)
            target = None if output is None else cluster.lasting("output", output)
            folder = None if checkpoint_dir is None else cluster.lasting("checkpoint_dir", checkpoint_dir)
            for name, path in hooks.paths():
                vanishing.lasting(name, path, _CALLBACK_REMEDY)
            self._note_feeding()
            if target:
                bundle.handle.check_target(target)
            with progress.during("Trying the model on the first rows"):
                launcher = SparkLauncher(
                    bundle=bundle,
                    cluster=cluster,
                    source=source,
                    validation=validation,
                    random_split=bool(validation.share) and not isinstance(source, ArraySource),
                    class_weight=options["class_weight"],
                    training=self._training,
                    schedule=schedule,
                    callbacks=hooks,
                    num_workers=self._options["num_workers"],
                    repartition=self._options["repartition"],
                    checkpoints=folder is not None,
                    saves=target is not None and bundle.handle.is_whole_model(target),
                    ports=listen.ports,
                    other_versions=difference,
                )
            self._run = Run(
                self._handle,
                launcher,
                self._training,
                schedule,
                listen,
                callbacks=hooks,
                output=target,
                verbose=options["verbose"],
            )
            self._certificate = self._run.certificate
            history = self._run.fit(folder, resume=options["resume"], about={name: options[name] for name in _TRACKED})
        if target:
            self._handle.require_loadable(target)
        return history

    @keras_arguments.named
    def predict(self, data: Any, *, batch_size: int | None = None, verbose: int | str = 0, scalar: bool = False) -> Any:
        """The model's raw output, with the weights that it has now.

        A DataFrame gives a DataFrame with `output_col` added, and an RDD of x gives an RDD of outputs. Both are lazy,
        and computed on the executors. Arrays give arrays, computed here. With `scalar`, an output of one number makes
        a column of doubles, as Spark's evaluators take it, and not of arrays. A batch has up to 512 rows by default.
        Under `handle_invalid="skip"`, an invalid row stays, with a null, None or NaN for its output.
        """
        progress = Progress(verbose=OPTIONS["verbose"].checked(verbose))
        bundle, scalar = self._bundle(), checks.one_of("scalar", scalar, [True, False])
        with failures.translated(), mending.explained(bundle, data, labels=False):
            result = inference.predict(
                bundle, data, self._options["output_col"], _batch_size(batch_size), scalar=scalar
            )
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
        """The loss and the metrics on all of `data`, as Keras's evaluate gives them, but by default as a dict.

        A batch has 32 rows by default, as in Keras. More are faster, but change a loss that depends on its batch.
        """
        checks.one_of("return_dict", return_dict, [True, False])
        progress, bundle = Progress(verbose=OPTIONS["verbose"].checked(verbose)), self._bundle(data)
        with failures.translated(), mending.explained(bundle, data):
            results, scored = inference.evaluate(bundle, data, y, sample_weight, _batch_size(batch_size))
        progress.finished("Evaluated", scalars(results))
        return results if return_dict else scored.as_list(results)

    def table(self, layer: str | keras.Layer) -> Any:
        """A ServerEmbedding's vectors as they are now: a lazy DataFrame of `id` and `vector`. Give it or its name."""
        with failures.translated():
            return inference.table(self._handle, layer)

    def save(self, uri: Uri) -> None:
        """Write the model as a plain `.keras` file, or its weights as `.weights.h5`. It replaces a file atomically.

        A `TorchModel` goes to a `.safetensors` file, or by its `save_pretrained` to a folder.
        """
        self._note_feeding()
        self._handle.publish(target := vanishing.lasting("save", uri))
        self._handle.require_loadable(target)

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
        options = self._options
        named = {name: _as_json(options[name]) for name in _SAVED_COLUMNS if options[name] != OPTIONS[name].default}
        self._handle.note_feeding(named, transform=options["transform"] is not None or self._lacks_transform)

    @property
    def _handle(self) -> ModelHandle:
        """Made anew each time, since the user may replace `model`."""
        return handle_of(self.model, self._custom_objects, self._options["transform"])

    def _bundle(self, data: Any = None) -> ModelBundle:
        if self._lacks_transform:
            raise SettingError(
                "The model was saved with a transform, which its file cannot hold, so it takes no raw rows.\n"
                "Pass the same as load(uri, transform=...), or transform=None for rows that have been through it."
            )
        skip = data._skip if isinstance(data, PreparedData) else self._skip
        transform, device, keeps_nan = self._options["transform"], self._training.device, self._keeps_nan
        return ModelBundle(self.model, self._columns, transform, self._custom_objects, skip, device, keeps_nan)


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
    from sparktrain.model.handle import load_model

    model, stored = load_model(locate(uri), custom_objects=custom_objects, safe_mode=safe_mode)
    loaded = SparkModel(model, custom_objects=custom_objects, **stored.columns | settings)
    loaded._lacks_transform = stored.transform and "transform" not in settings
    return loaded
