"""A Keras model as a `ModelHandle`, which describes each method."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from sparktrain import quiet
from sparktrain.data.batching import needs_one_length
from sparktrain.data.feeding import Transform
from sparktrain.data.signature import Signature
from sparktrain.embeddings.contents import Contents, Table
from sparktrain.errors import ModelError
from sparktrain.framework.callbacks import CallbackRunner, Callbacks
from sparktrain.framework.handle import ModelHandle
from sparktrain.framework.training import PackedModel
from sparktrain.model import adapting, files, notes, own_optimizers, schedules, tables, trial, weights
from sparktrain.model.callbacks import KerasCallbackRunner, KerasCallbacks, give_history
from sparktrain.model.inference import KerasInference
from sparktrain.model.keras_private import all_layers, unwrapped
from sparktrain.model.metrics import Results
from sparktrain.model.packing import builders, compiling, copies
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import sequences
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule, Training
from sparktrain.state.history import Logs
from sparktrain.state.workload import Workload
from sparktrain.storage import Location


def load_model(source: Location, **options: Any) -> tuple[keras.Model, notes.Notes]:
    """The model in a file, and what the file says of how it is fed."""
    return (model := files.load(source, **options)), notes.of(model)


def load_to_serve(source: Location) -> ModelHandle:
    """A server needs the model's optimizer only to know what state the vectors of its tables have."""
    model = files.load(source, custom_objects=None, safe_mode=True, compile=False)
    if weights.layout_of(model).trains_tables:
        with contextlib.suppress(ModelError):  # As for a loss of the user's own, which only the workers need.
            model = files.load(source, custom_objects=None, safe_mode=True)
            for optimizer in own_optimizers.serialize(model)[0]:  # New ones: the state is twice the model's size.
                optimizer.install(model, {})
    return KerasHandle(model, {}, None, keeps_nan=False)


class KerasHandle(KerasInference, ModelHandle):
    suffix = ".keras"

    def __init__(
        self, model: keras.Model, custom_objects: Mapping[str, Any], transform: Transform | None, *, keeps_nan: bool
    ) -> None:
        super().__init__(model, transform, keeps_nan=keeps_nan)
        self._objects, self.name, self.backend = custom_objects, model.name, keras.backend.backend()

    # Weights

    def layout(self) -> Layout:
        return weights.layout_of(self.model)

    def starting_point(self) -> tuple[Layout, Tensors]:
        return weights.starting_point(self.model)

    def read(self, some: Iterable[Weight], /) -> Tensors:
        return weights.read(self.model, some)

    def write(self, tensors: Tensors, *, merged: bool = False) -> None:
        weights.write(self.model, tensors)
        if merged:
            weights.constrain(self.model)

    def restore(self, tensors: Tensors) -> None:
        weights.restore(self.model, tensors)

    def take_published(self, tensors: Tensors) -> None:
        weights.restore(self.model, weights.averages_in_place(self.model, tensors))
        weights.constrain(self.model)

    @contextlib.contextmanager
    def with_averages(self) -> Iterator[None]:
        """The averages start at the weights, where a fit leaves them."""
        if weights.keeps_averages(self.model):
            own_optimizers.built(self.model)
            weights.attach_averages(self.model)
            self.restart_averages()
        try:
            yield
        finally:
            notes.of(self.model).averages = []

    def end_on_averages(self) -> None:
        for weight, average in notes.of(self.model).averages:
            weight.assign(average.numpy())

    def restart_averages(self) -> None:
        for weight, average in notes.of(self.model).averages:
            average.assign(weight.numpy())

    def read_tables(self) -> dict[str, Contents]:
        return tables.read_with_state(self.model)

    def write_tables(self, contents: Mapping[str, Contents], /) -> None:
        tables.write(self.model, contents)

    def withhold_tables(self, why: str) -> None:
        for holder in tables.holders(self.model).values():
            holder.withheld = why

    def find_table(self, layer: Any) -> tuple[Table, Contents]:
        return tables.find(self.model, layer)

    # Optimizers

    def optimizer_steps(self) -> list[int]:
        return own_optimizers.steps_of(self.model)

    def read_optimizers(self) -> Tensors:
        return own_optimizers.read_state(self.model)

    def write_optimizers(self, state: Tensors, steps: Sequence[float]) -> None:
        own_optimizers.write_state(self.model, state)
        own_optimizers.set_steps(self.model, steps)

    def settle_optimizers(self) -> None:
        for optimizer in own_optimizers.of(self.model):
            own_optimizers.settle_ftrl(optimizer)

    def workload(self, training: Training, batch_size: int) -> Workload:
        return schedules.workload_of(self.model, training, batch_size)

    def table_slots(self, *, local: bool) -> dict[str, float]:
        tables.require_retraceable(self.model)
        optimizer = getattr(self.model, "optimizer", None)
        return tables.slots_of(unwrapped(optimizer)) if local and optimizer and self.layout().trains_tables else {}

    # Checks

    def require_scorable(self) -> None:
        trial.require_scorable(self.model)

    def require_trainable(self, training: Training | None = None) -> None:
        trial.require_trainable(self.model, training)
        if training:
            adapting.require_adapted(self.model)

    def settle_lengths(self, signature: Signature, extremes: np.ndarray) -> None:
        own = notes.of(self.model)
        own.lengths = sequences.lengths_needed(signature, self.transform, extremes) or own.lengths

    def try_training(self, signature: Signature, *, saves: bool) -> None:
        notes.of(self.model).roles |= trial.observe(self.model, signature)
        files.try_before_fit(self.model, self._objects, signature, saves=saves)

    def try_as_node(self, signature: Signature, extremes: Callable[[], np.ndarray]) -> None:
        if observed := trial.observe(self.model, signature):
            raise ModelError(
                f"Training changes {self.layout().weights[min(observed)].path} with no optimizer, which the ps cannot "
                "see, since it has no rows to try the model on.\nTrain this model with SparkModel."
            )
        if needs_one_length(signature) and sequences.lengths_needed(signature, None, extremes()):
            raise ModelError(
                "The rows vary in length, and the model does not mask the zeros that fill up a batch's shorter rows.\n"
                "Use mask_zero=True or a Masking layer, or pad the rows of all workers to one length."
            )
        trial.require_true_copy(self.model, copy := self.pack().unpack(), signature)
        if not self.layout().tables:  # Then the node saves the server's weights through the model, as the copy trains.
            builders.require_own_weights(self.model, copy)

    def pack(self) -> SerializedModel:
        return SerializedModel.pack(self.model, self._objects, self.transform)

    def require_true_copy(self, packed: PackedModel, signature: Signature) -> None:
        assert isinstance(packed, SerializedModel)
        trial.require_true_copy(self.model, copies.to_try(self.model, packed), signature)

    def check_callbacks(self, callbacks: Any, training: Training, validation_freq: Any = 1) -> Callbacks:
        return KerasCallbacks.checked(callbacks, self.model, training, validation_freq)

    # Files

    def note_feeding(self, columns: dict[str, Any], *, transform: bool) -> None:
        own = notes.of(self.model)
        own.columns, own.transform = columns, transform

    def check_target(self, target: Location) -> None:
        files.require_keras_name(target)
        target.check_writable()

    def is_whole_model(self, target: Location) -> bool:
        return not target.name.endswith(files.WEIGHTS_SUFFIX)

    def require_loadable(self, target: Location) -> None:
        if self.is_whole_model(target) and (fault := files.fault_of(self.model, self._objects)):
            raise ModelError(f"{target} holds the weights, but load_model will not open it. {fault}\n{files.REMEDY}")

    def warn_if_unloadable(self) -> None:
        files.warn_of(files.fault_of(self.model, self._objects))

    def write_file(self, path: Path) -> None:
        files.write(self.model, path)

    def publish(self, target: Location) -> None:
        files.publish(self.model, target)

    def load_weights(self, path: Path) -> None:
        with quiet.ignoring(quiet.NO_OPTIMIZER_STATE):
            self.model.load_weights(path)

    def log_to_mlflow(self, option: Callable[[str], Any], step: int) -> None:
        import mlflow
        from mlflow.keras.utils import get_model_signature

        signature = None
        with contextlib.suppress(Exception):  # As under Keras's fit, a model with a dict of inputs has none.
            signature = get_model_signature(self.model) if option("log_model_signatures") else None
        options = {name: option(name) for name in ("save_exported_model", "registered_model_name", "save_model_kwargs")}
        mlflow.keras.log_model(self.model, name="model", signature=signature, step=step, **options)

    # The rest

    def packages(self) -> list[str]:
        uses_hub = any(type(one).__module__.startswith("keras_hub.") for one in all_layers(self.model))
        return [self.backend, "keras", *(["keras_hub"] if uses_hub else [])]

    def recipe(self) -> dict[str, str]:
        return compiling.recipe(self.model) | builders.layer_options(self.model)

    def description(self) -> dict[str, Any]:
        """A model from a function may hold what has no config. That is not compared."""
        if not (model := self.model).built:
            raise ModelError("The model is not built. Start it with keras.Input, or call model.build(input_shape).")
        found: dict[str, Any] = {"input shapes": [tensor.shape for tensor in getattr(model, "inputs", None) or ()]}
        with contextlib.suppress(NotImplementedError):
            for number, optimizer in enumerate(own_optimizers.of(model)):
                found[f"optimizer {number}" if number else "optimizer"] = keras.optimizers.serialize(optimizer)
            found |= {name: one for name, one in (model.get_compile_config() or {}).items() if name.startswith("loss")}
        return found | {f"layer {index}": _config(layer) for index, layer in enumerate(all_layers(model)[1:])}

    def summary(self) -> tuple[dict[str, Any], str]:
        lines: list[str] = []
        with contextlib.suppress(ValueError):  # Some models have no summary.
            self.model.summary(print_fn=lambda line, **_: lines.append(line))
        return _config(own_optimizers.of(self.model)[0]) or {}, "\n".join(lines)

    def metric_results(self) -> Callable[[Tensors], Tensors]:
        return Results(self.model)

    def callback_runner(self, callbacks: Callbacks, schedule: Schedule) -> CallbackRunner:
        assert isinstance(callbacks, KerasCallbacks)
        return KerasCallbackRunner(self.model, callbacks, schedule)

    def history(self, schedule: Schedule, epochs: Mapping[int, Logs]) -> keras.callbacks.History:
        return give_history(self.model, schedule, epochs)


def _config(item: Any) -> dict[str, Any] | None:
    try:
        return item.get_config()
    except NotImplementedError:
        return None
