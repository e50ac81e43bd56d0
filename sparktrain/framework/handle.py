"""The driver's side of a model. `model.frameworks.handle_of` gives the `ModelHandle` of the user's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.embeddings.contents import Contents, Table
from sparktrain.errors import ModelError
from sparktrain.framework.callbacks import CallbackRunner, Callbacks
from sparktrain.framework.inference import Inference
from sparktrain.framework.training import PackedModel
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule, Training
from sparktrain.state.history import Logs
from sparktrain.state.workload import Workload
from sparktrain.storage import Location


class ModelHandle(Inference, Protocol):
    name: str
    backend: str  # The package that computes.
    suffix: str  # Of the model's files.

    def packages(self) -> list[str]:
        """The packages that executors need for this model."""

    def recipe(self) -> dict[str, str]:
        """How the model trains, in words, for a checkpoint to be compared with."""

    def description(self) -> dict[str, Any]:
        """The configs that nodes must agree on."""

    def summary(self) -> tuple[dict[str, Any], str]:
        """The main optimizer's options, and a table of the layers."""

    def metric_results(self) -> Callable[[Tensors], Tensors]:
        """A function from the sums that `Trainer.read_metrics` gives to an epoch's metrics."""

    def callback_runner(self, callbacks: Callbacks, schedule: Schedule) -> CallbackRunner: ...

    def history(self, schedule: Schedule, epochs: Mapping[int, Logs]) -> Any:
        """What a fit returns."""

    # Weights

    def layout(self) -> Layout: ...

    def starting_point(self) -> tuple[Layout, Tensors]:
        """The layout and all weights. Raises ModelError if they cannot be trained."""

    def read(self, weights: Iterable[Weight], /) -> Tensors: ...

    def write(self, tensors: Tensors, *, merged: bool = False) -> None:
        """Weights that are `merged` pass through their constraints, since a merged step can break those."""

    def restore(self, tensors: Tensors) -> None:
        """Write all weights, also the fixed ones, and whatever the model derives from those."""

    def take_published(self, tensors: Tensors) -> None:
        """Outside a run: restore the weights that a run would end on, given all tensors of its server."""

    def with_averages(self) -> AbstractContextManager[None]:
        """For a run: meanwhile any moving averages of the weights follow those in the layout."""

    def end_on_averages(self) -> None: ...

    def restart_averages(self) -> None: ...

    def read_tables(self) -> dict[str, Contents]:
        """With the state that the model's optimizer has for their vectors."""

    def write_tables(self, tables: Mapping[str, Contents], /) -> None: ...

    def withhold_tables(self, why: str) -> None:
        """The model's vectors are out of date. Until it gets others, using them raises, where it would mislead."""

    def find_table(self, layer: Any) -> tuple[Table, Contents]:
        """The table of a layer, which may be given by its name."""

    # The model's own optimizers, which run on the workers

    def optimizer_steps(self) -> list[int]:
        """Each optimizer's count of steps."""

    def read_optimizers(self) -> Tensors:
        """Their state, by names that begin with the optimizer's number and a slash."""

    def write_optimizers(self, state: Tensors, steps: Sequence[float]) -> None: ...

    def settle_optimizers(self) -> None:
        """Make the weights and the optimizers' state agree, after the two were merged apart."""

    def workload(self, training: Training, batch_size: int) -> Workload:
        """Raises SettingError if the server's optimizer cannot train the model."""

    def table_slots(self, *, local: bool) -> dict[str, float]:
        """The state that a `local` optimizer keeps for each value of a vector. Raises if it cannot train tables."""

    # Checks. Each raises ModelError or SettingError where workers would train otherwise than the framework does.

    def require_scorable(self) -> None: ...

    def require_trainable(self, training: Training | None = None) -> None: ...

    def settle_lengths(self, signature: Signature, extremes: np.ndarray) -> None:
        """Make later signatures fill rows up as far as the model needs, given the shortest and longest rows."""

    def try_training(self, signature: Signature, *, saves: bool) -> None:
        """Try the model on made-up rows, and its file too. The layout then has the roles that this has shown."""

    def try_as_node(self, signature: Signature, extremes: Callable[[], np.ndarray]) -> None:
        """Try the model and its copy, and refuse what the last two would settle: the ps has no rows for that."""

    def pack(self) -> PackedModel: ...

    def require_true_copy(self, packed: PackedModel, signature: Signature) -> None: ...

    def check_callbacks(self, callbacks: Any, training: Training, validation_freq: Any = 1) -> Callbacks: ...

    # Files

    def note_feeding(self, columns: dict[str, Any], *, transform: bool) -> None:
        """The model's files are to name these columns, and to say whether its rows pass through a transform."""

    def check_target(self, target: Location) -> None:
        """Before a fit. Raises unless the model can be saved under that name, and the store takes it."""

    def is_whole_model(self, target: Location) -> bool:
        """Whether a file of that name holds more than the weights."""

    def require_loadable(self, target: Location) -> None:
        """After `publish`. Raises ModelError if the file should give the model back, and will not."""

    def warn_if_unloadable(self) -> None: ...

    def write_file(self, path: Path) -> None: ...

    def publish(self, target: Location) -> None:
        """Replace the file atomically, unless a weight is not finite."""

    def load_weights(self, path: Path) -> None: ...

    def log_to_mlflow(self, option: Callable[[str], Any], step: int) -> None:
        """`option` gives those of autologging by name."""


class Plain(ModelHandle):
    """For a framework whose models are only their weights, are copied whole, and have no tables, averages or nodes."""

    def restore(self, tensors: Tensors) -> None:
        self.write(tensors)

    def with_averages(self) -> AbstractContextManager[None]:
        return nullcontext()

    def read_tables(self) -> dict[str, Contents]:
        return {}

    def table_slots(self, *, local: bool) -> dict[str, float]:
        return {}

    def is_whole_model(self, target: Location) -> bool:
        return False

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    def _only_keras(self, *_: Any, **__: Any) -> Any:
        raise ModelError("Embedding tables and nodes take only Keras models.")

    end_on_averages = restart_averages = write_tables = settle_optimizers = require_scorable = _nothing
    settle_lengths = require_true_copy = note_feeding = require_loadable = warn_if_unloadable = _nothing
    find_table = withhold_tables = take_published = try_as_node = load_weights = description = _only_keras
