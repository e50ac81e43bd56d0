"""The rows that a worker holds of each table, as variables that the model's own optimizer trains."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.embeddings import model as tables
from sparktrain.embeddings.contents import prefixed
from sparktrain.embeddings.layer import ServerEmbedding, described, flat_ids, holder_of, id_dtype
from sparktrain.errors import ModelError
from sparktrain.model import keras_private, scoring, weights
from sparktrain.protocol.tensors import Tensors

logger = logging.getLogger(__name__)

HEADROOM = 1.25  # Growing means tracing again, so it must be rare. But each step updates the spare rows too.
FEWEST_ROWS = 64

Fed = list[np.ndarray]  # Rows of data as the model is fed them: one array per field.


class Window:
    """Some rows of one table, in order of id. The model finds them by a binary search inside its own graph."""

    def __init__(self, key: str, layer: ServerEmbedding) -> None:
        self.table, self._layer = described(layer, key), layer
        self.met: list[Any] | None = None  # While it is a list, it gathers the ids that the layer is called on.
        self._variables: list[keras.Variable] = []
        self._count = 0
        self._allot(1)
        holder_of(layer).window, layer.supports_jit = self._look_up, True

    def make_room(self, count: int, share: float) -> bool:
        """`count` rows are needed by `share` of a whole window's batches. Returns whether `rows` is a new variable."""
        if small := count > self.rows.shape[0]:
            room = max(FEWEST_ROWS, int(HEADROOM * count / share), int(1.5 * self.rows.shape[0]))
            self._allot(min(room, self.table.input_dim or room))
        return small

    def load(self, ids: np.ndarray, rows: Tensors, slots: dict[str, keras.Variable], blank: dict[str, float]) -> None:
        """Spare rows are zero, and their state is blank, so that they stay zero and add nothing to a penalty."""
        self._count = len(ids)
        self._ids.assign(_padded(ids.astype(id_dtype()), self._ids.shape, np.iinfo(id_dtype()).max))
        self.rows.assign(_padded(rows["vectors"], self.rows.shape, 0.0))
        self._missed.assign(0.0)
        for name, variable in slots.items():
            variable.assign(_padded(rows[f"slots/{name}"], variable.shape, blank[name]))

    def read(self, slots: dict[str, keras.Variable]) -> Tensors:
        variables = {"vectors": self.rows, **prefixed("slots", slots)}
        return {name: np.asarray(variable.numpy())[: self._count] for name, variable in variables.items()}

    def require_all_found(self) -> None:
        if self._missed.numpy():
            raise ModelError(
                f"The ServerEmbedding {self.table.name!r} met ids in training that could not be known beforehand, so "
                "their rows were not fetched.\nIts ids must follow from the data alone. Draw random ones, such as "
                "negative samples, in a transform."
            )

    def _allot(self, room: int) -> None:
        layer, table = self._layer, self.table
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        with keras_private.replacing_variables(layer, self._variables):
            self.rows = layer.add_weight(
                shape=(room, table.output_dim),
                dtype="float32",
                name=f"embeddings_of_{table.key}",  # Muon knows an embedding by this word.
                regularizer=layer.embeddings_regularizer,
                **fixed | {"trainable": table.trainable},
            )
            self._ids = layer.add_weight(shape=(1 << (room - 1).bit_length(),), dtype=id_dtype(), name="ids", **fixed)
            self._missed = layer.add_weight(shape=(), dtype="float32", name="missed", **fixed)
        self._variables = [self.rows, self._ids, self._missed]
        weights.set_apart(self._variables)

    def _look_up(self, inputs: Any) -> Any:
        ops = keras.ops
        if self.met is not None:
            self.met.append(ops.convert_to_tensor(inputs))
        ids = ops.cast(inputs, id_dtype())
        # Not searchsorted, which XLA turns into a comparison of every id with every other.
        known, place, stride = ops.convert_to_tensor(self._ids), ops.zeros_like(ids, "int32"), self._ids.shape[0] // 2
        while stride:
            place += stride * ops.cast(_take(known, place + (stride - 1)) < ids, "int32")
            stride //= 2
        self._missed.assign_add(ops.cast(ops.any(_take(known, place) != ids), "float32"))
        return _take(self.rows, ops.minimum(place, self.rows.shape[0] - 1))


class Windows(dict[str, Window]):
    """A model's windows, by the key of their table."""

    def __init__(self, model: keras.Model, signature: Signature, batch_size: int) -> None:
        super().__init__({key: Window(key, layer) for key, layer in tables.layers_of(model).items()})
        self._model, self._signature, self._batch_size = model, signature, batch_size
        self._check_ids = tables.check_of(model)
        self._foresee: Callable[[Fed], dict[str, list[Any]]] | None = None

    def ids_in(self, chunks: Sequence[Fed]) -> Tensors:
        """For each table, every id that the model will look up in it, with repeats."""
        if self._foresee is None:
            self._foresee = self._traced() or self._by_calling
        self._check_ids(array for chunk in chunks for array in chunk)
        met = [self._foresee(chunk) for chunk in chunks]
        found = {}
        for key, window in self.items():
            parts = [flat_ids(window.table, keras.ops.convert_to_numpy(ids)) for one in met for ids in one[key]]
            found[key] = np.concatenate([np.zeros(0, np.int64), *parts])
        return found

    def _met_in(self, work: Callable[[], Any]) -> dict[str, list[Any]]:
        met: dict[str, list[Any]] = {key: [] for key in self}
        try:
            for key, window in self.items():
                window.met = met[key]
            work()
            return met
        finally:
            for window in self.values():
                window.met = None

    def _by_calling(self, chunk: Fed) -> dict[str, list[Any]]:
        """It costs a forward pass, and misses ids that only the loss or a train_step of the user's looks up."""

        def call() -> None:
            for first in range(0, len(chunk[0]), self._batch_size):
                batch = [scoring.to_tensor(array[first : first + self._batch_size]) for array in chunk]
                self._model(self._signature.batch(batch)[0])

        return self._met_in(call)

    def _traced(self) -> Callable[[Fed], dict[str, list[Any]]] | None:
        """The part of the training step's graph that leads to the ids, and nothing else of it."""
        if keras.backend.backend() != "tensorflow" or self._model.run_eagerly:
            return None
        import tensorflow as tf

        from sparktrain.worker.steps_tensorflow import specs_of

        met: dict[str, list[Any]] = {}
        inputs: list[Any] = []

        def step(*tensors: Any) -> None:
            inputs[:] = tensors
            met.update(self._met_in(lambda: self._model.train_step(self._signature.data(tensors))))

        try:
            pruned = tf.compat.v1.wrap_function(step, specs_of(self._signature)).prune(inputs, met)
        except Exception as error:  # As when a table is called inside a loop of the graph.
            logger.info("The ids cannot be traced, so the model is called to find them: %s", error)
            return None
        return lambda chunk: pruned(*map(tf.constant, chunk))


def _take(values: Any, places: Any) -> Any:
    if keras.backend.backend() == "tensorflow":  # Keras's own take spends three more operations on negative places.
        import tensorflow as tf

        return tf.gather(values.value if isinstance(values, keras.Variable) else values, places)
    return keras.ops.take(values, places, axis=0)


def _padded(values: np.ndarray, shape: Sequence[int], filler: float) -> np.ndarray:
    padded = np.full(tuple(shape), filler, values.dtype)
    padded[: len(values)] = values
    return padded
