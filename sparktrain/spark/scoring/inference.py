"""The driver's side of `predict`, `evaluate` and `table`."""

import functools
from typing import Any

from pyspark import RDD

from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature
from sparktrain.driver.following.epoch_hooks import is_in_callback
from sparktrain.embeddings import spark as tables
from sparktrain.errors import ClusterError, DataError, ModelError, SettingError
from sparktrain.framework.handle import ModelHandle
from sparktrain.framework.inference import Inference
from sparktrain.spark import broadcasts, devices, failures, sessions
from sparktrain.spark.bundle import ModelBundle, active_session, cluster_of, is_distributed, is_frame
from sparktrain.spark.cluster import Cluster
from sparktrain.spark.fitting.supervisor import retried
from sparktrain.spark.scoring import evaluate as evaluating
from sparktrain.spark.scoring import predict as predicting
from sparktrain.spark.scoring.model_cache import CachedModel
from sparktrain.spark.scoring.predict import OutputType, Predictor
from sparktrain.spark.shipping import PickledModel, ShippedModel
from sparktrain.spark.sources import pairs
from sparktrain.spark.sources.columns import Selection
from sparktrain.spark.sources.prepared import PreparedData
from sparktrain.spark.sources.source import Source


def predict(bundle: ModelBundle, data: Any, output_col: str, batch_size: int | None, *, scalar: bool) -> Any:
    model = bundle.handle

    def described(samples: list[Sample]) -> tuple[Predictor, list[str]]:
        signature, outputs = model.prediction_signature(samples)
        names = [output_col] if len(outputs.items) == 1 else [f"{output_col}_{name}" for name in outputs.names]
        types = tuple(OutputType.of(spec.shape, spec.dtype) for spec in outputs.items)
        if scalar:
            if wide := [
                one for one in outputs.items if any(length != 1 for length in one.shape) or one.dtype == "string"
            ]:
                raise SettingError(
                    f"scalar=True needs outputs of one number, and {wide[0].name!r} has shape {wide[0].shape}."
                )
            types = (OutputType(0, "float64"),) * len(types)
        draws = model.new_entropy() if is_distributed(data) else None
        return Predictor(signature, types, outputs.nest, batch_size, bundle.skip, model.read_states(), draws), names

    if scalar and not is_frame(data):
        raise SettingError("scalar=True sets the type of a column, so it needs a DataFrame.")
    if isinstance(data, PreparedData):
        raise DataError("Prepared rows are for fit and evaluate. Predict on the data that they were made from.")
    if not is_distributed(data):
        source = pairs.ArraySource([bundle.features_in(data)], model.several())
        return predicting.on_arrays(source, model, described(source.samples)[0])
    _prepare(data)
    if model.is_stateful:  # Each batch needs the state that the one before has left.
        data = data.coalesce(1)
    if is_frame(data):
        features = {key: names for key, names in bundle.columns_of(data).items() if key[0] == "features"}
        selection = Selection(data, features)
        predictor, names = described(selection.samples)
        return predicting.on_frame(
            data, selection, _cached(bundle, cluster_of(data), compiled=False)[0], predictor, names
        )
    assert isinstance(data, RDD)
    head = functools.cache(lambda: pairs.head_of(data))
    predictor, _ = described(pairs.rdd_samples("features", head, model.several()["features"]))
    return predicting.on_rdd(data, _cached(bundle, cluster_of(data), compiled=False)[0], predictor)


def evaluate(
    bundle: ModelBundle, data: Any, y: Any, sample_weight: Any, batch_size: int | None
) -> tuple[dict[str, Any], Inference]:
    """Also returns the model, or the copy of it, that has the metrics built."""
    bundle.handle.require_scorable()
    if is_distributed(data):
        _prepare(data)
    source = bundle.source(data, y, sample_weight)
    signature = bundle.signature(source.samples)
    if isinstance(source, pairs.ArraySource):
        rows = evaluating.all_rows(source, signature, skip=bundle.skip)
        return bundle.handle.scorer(signature, batch_size).whole_result(lambda: [rows]), bundle.handle
    if signature.stateful or (signature.batch_size or 1) > 1:
        need = f"whole batches of {signature.batch_size} rows"
        if signature.stateful:
            need = f"its rows in order, for the stateful layer {signature.stateful!r}"
        raise ModelError(f"The model needs {need}, so partitions cannot be scored apart.\nEvaluate on arrays.")
    results, copy, skipped = retried(lambda: on_executors(bundle, cluster_of(data), source, signature, batch_size))
    evaluating.check_counts(True, skipped, "The data")
    return results, copy


def on_executors(
    bundle: ModelBundle, cluster: Any, source: Source, signature: Signature, batch_size: int | None
) -> tuple[dict[str, Any], Inference, int]:
    """The metrics, the model's copy that has them built, and the number of invalid rows."""
    with failures.translated():
        cached, copy = _cached(bundle, cluster, compiled=True)
        results = source.scan(
            signature, functools.partial(evaluating.tally, signature, cached, batch_size), skip=bundle.skip
        )
    tallies, skipped = [one for one, _ in results if one], sum(skipped for _, skipped in results)
    if not tallies:
        evaluating.check_counts(False, skipped, "The data")
    return copy.scorer(signature).result(sum(tallies[1:], tallies[0])), copy, skipped


def table(model: ModelHandle, layer: Any) -> Any:
    table, contents = model.find_table(layer)
    session = active_session()
    cluster = cluster_of(session.range(0))
    cluster.prepare()
    with sessions.quietly():
        return tables.as_frame(session, cluster, table, contents)


def _prepare(data: Any) -> None:
    if is_in_callback():
        raise ClusterError(
            "A callback cannot predict or evaluate on Spark: the workers hold the task slots while they wait for it.\n"
            "Pass validation_data to fit, or give the callback arrays."
        )
    cluster_of(data).prepare()


def _cached(bundle: ModelBundle, cluster: Any, *, compiled: bool) -> tuple[CachedModel, Inference]:
    """The model for the executors, and a copy that is rebuilt as theirs will be, so that a fault shows before a job."""
    packed = bundle.handle.pack()
    pickled, copy = PickledModel.of(packed), packed.open(compiled=compiled)
    shipped: ShippedModel = pickled  # Spark Connect has no broadcasts, so there the model is in the plan.
    if isinstance(cluster, Cluster):
        shipped = broadcasts.while_used(cluster.context, pickled, bundle.model)
        devices.prepare(cluster.context, bundle.device)
    shipped = tables.attach(shipped, packed, cluster)
    return CachedModel(shipped, bundle.device, bundle.handle.backend, compiled), copy
