"""The driver's side of `predict`, `evaluate` and `table`."""

from __future__ import annotations

import functools
from typing import Any

import keras
from pyspark import RDD

from sparktrain.data.samples import SAMPLE_ROWS, Sample
from sparktrain.data.signature import Signature
from sparktrain.driver.epoch_hooks import is_in_callback
from sparktrain.embeddings import spark as tables
from sparktrain.errors import ClusterError, DataError, ModelError, SettingError
from sparktrain.model import batches, inputs, notes, support, tasks
from sparktrain.model.keras_private import seed_states
from sparktrain.model.scoring import Scorer
from sparktrain.spark import evaluate as evaluating
from sparktrain.spark import failures, pairs
from sparktrain.spark import predict as predicting
from sparktrain.spark.bundle import ModelBundle, active_session, cluster_of, is_distributed, is_frame
from sparktrain.spark.columns import Selection
from sparktrain.spark.model_cache import CachedModel, OpenModel
from sparktrain.spark.predict import OutputType, Predictor
from sparktrain.spark.prepared import PreparedData
from sparktrain.spark.sources import Source


def predict(bundle: ModelBundle, data: Any, output_col: str, batch_size: int | None, *, scalar: bool) -> Any:
    def described(samples: list[Sample]) -> tuple[Predictor, list[str]]:
        signature, outputs = inputs.for_prediction(bundle.model, samples, bundle.transform)
        signature = signature.keeping_nan() if bundle.keeps_nan else signature
        names = [output_col] if len(outputs.items) == 1 else [f"{output_col}_{name}" for name in outputs.names]
        states = batches.read_states(bundle.model)
        types = tuple(OutputType.of(spec.shape, spec.dtype) for spec in outputs.items)
        if scalar:
            if wide := [
                one for one in outputs.items if any(length != 1 for length in one.shape) or one.dtype == "string"
            ]:
                raise SettingError(
                    f"scalar=True needs outputs of one number, and {wide[0].name!r} has shape {wide[0].shape}."
                )
            types = (OutputType(0, "float64"),) * len(types)
        draws = _draws(bundle.model) if is_distributed(data) else None
        return Predictor(signature, types, outputs.nest, batch_size, bundle.skip, states, draws), names

    if scalar and not is_frame(data):
        raise SettingError("scalar=True sets the type of a column, so it needs a DataFrame.")
    if isinstance(data, PreparedData):
        raise DataError("Prepared rows are for fit and evaluate. Predict on the data that they were made from.")
    if not is_distributed(data):
        source = pairs.ArraySource([bundle.features_in(data)], bundle.several)
        return predicting.on_arrays(source, OpenModel(bundle.model, bundle.transform), described(source.samples)[0])
    _prepare(data)
    if batches.stateful_layer(bundle.model):  # Each batch needs the state that the one before has left.
        data = data.coalesce(1)
    if is_frame(data):
        features = {key: names for key, names in bundle.columns_of(data).items() if key[0] == "features"}
        selection = Selection(data, features)
        predictor, names = described(selection.samples)
        return predicting.on_frame(
            data, selection, _cached(bundle, cluster_of(data), compiled=False)[0], predictor, names
        )
    assert isinstance(data, RDD)
    head = functools.cache(lambda: data.take(SAMPLE_ROWS))
    predictor, _ = described(pairs.rdd_samples("features", head, bundle.several["features"]))
    return predicting.on_rdd(data, _cached(bundle, cluster_of(data), compiled=False)[0], predictor)


def evaluate(
    bundle: ModelBundle, data: Any, y: Any, sample_weight: Any, batch_size: int | None
) -> tuple[dict[str, Any], keras.Model]:
    """Also returns the model, or the copy of it, that has the metrics built."""
    support.require_scorable(bundle.model)
    if is_distributed(data):
        _prepare(data)
    source = bundle.source(data, y, sample_weight)
    signature = bundle.signature(source.samples)
    feeder = tasks.feeder_for(bundle.model, signature, bundle.transform)
    if isinstance(source, pairs.ArraySource):
        rows = evaluating.all_rows(source, signature, skip=bundle.skip)
        return Scorer(bundle.model, feeder, signature.batch_size or batch_size).whole_result(
            lambda: [rows]
        ), bundle.model
    if signature.stateful or (signature.batch_size or 1) > 1:
        need = f"whole batches of {signature.batch_size} rows"
        if signature.stateful:
            need = f"its rows in order, for the stateful layer {signature.stateful!r}"
        raise ModelError(f"The model needs {need}, so partitions cannot be scored apart.\nEvaluate on arrays.")
    results, copy, skipped = on_executors(
        bundle, cluster_of(data), source, signature, signature.batch_size or batch_size
    )
    evaluating.check_counts(True, skipped, "The data")
    return results, copy


def on_executors(
    bundle: ModelBundle, cluster: Any, source: Source, signature: Signature, batch_size: int | None
) -> tuple[dict[str, Any], keras.Model, int]:
    """The metrics, the model's copy that has them built, and the number of invalid rows."""
    with failures.translated():
        cached, copy = _cached(bundle, cluster, compiled=True)
        tally, skipped = evaluating.tally(source, signature, cached, batch_size, skip=bundle.skip)
    return Scorer(copy, tasks.feeder_for(bundle.model, signature, bundle.transform)).result(tally), copy, skipped


def table(model: keras.Model, layer: Any) -> Any:
    table, contents = tables.find(model, layer)
    session = active_session()
    cluster = cluster_of(session.range(0))
    cluster.prepare()
    with failures.quietly():
        return tables.as_frame(session, cluster, table, contents)


def _prepare(data: Any) -> None:
    if is_in_callback():
        raise ClusterError(
            "A callback cannot predict or evaluate on Spark: the workers hold the task slots while they wait for it.\n"
            "Pass validation_data to fit, or give the callback arrays."
        )
    cluster_of(data).prepare()


def _draws(model: keras.Model) -> list[int] | None:
    """What sets this call's random numbers apart from any other's, as when dropout is on in prediction."""
    own = notes.of(model)
    own.predictions += 1
    return [own.predictions, *(int(one.numpy()[0]) % 2**32 for one in seeds)] if (seeds := seed_states(model)) else None


def _cached(bundle: ModelBundle, cluster: Any, *, compiled: bool) -> tuple[CachedModel, keras.Model]:
    serialized, pickled, copy = bundle.ship(compiled=compiled)
    shipped = tables.attach(cluster.share(pickled, bundle.model), serialized, cluster)
    return CachedModel(shipped, bundle.device, keras.backend.backend(), compiled), copy
