"""The vectors that a worker holds of each table, as variables that the model's own optimizer trains."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from sparktrain.data.signature import Signature
from sparktrain.embeddings.contents import Table
from sparktrain.errors import ModelError
from sparktrain.model import batches, keras_private, tables, weights
from sparktrain.model.dtypes import held_as
from sparktrain.model.embedding import ServerEmbedding, described, flat_ids, holder_of
from sparktrain.model.training.local_optimizer import LocalOptimizer
from sparktrain.protocol.tensors import Tensors, prefixed, under

logger = logging.getLogger(__name__)

HEADROOM = 1.25  # Growing means tracing again, so it must be rare. But each step updates the spare vectors too.
FEWEST_VECTORS = 64

Fed = list[np.ndarray]  # Rows of data as the model is fed them: one array per field.


class VectorCache:
    """One window's vectors of a table, in order of id. The model finds them by a binary search inside its own graph."""

    def __init__(self, key: str, layer: ServerEmbedding) -> None:
        self.table, self._layer = described(layer, key), layer
        self.seen: list[Any] | None = None  # While it is a list, it gathers the ids that the layer is called on.
        self._variables: list[keras.Variable] = []
        self.count, self._id_type = 0, held_as("int64")
        self._allot(1)
        holder_of(layer).lookup, layer.supports_jit = self._look_up, True

    def make_room(self, count: int, share: float) -> bool:
        """`share` of a whole window's batches need `count` vectors. Returns whether `vectors` is a new variable."""
        if small := count > self.vectors.shape[0]:
            room = max(FEWEST_VECTORS, int(HEADROOM * count / share), int(1.5 * self.vectors.shape[0]))
            self._allot(min(room, self.table.input_dim or room))
        return small

    def load(
        self, ids: np.ndarray, fetched: Tensors, slots: dict[str, keras.Variable], blank: dict[str, float]
    ) -> None:
        """Spare vectors are zero, and their state is blank, so that they stay zero and add nothing to a penalty."""
        self.count = len(ids)
        self._ids.assign(_padded(ids.astype(self._id_type), self._ids.shape, np.iinfo(self._id_type).max))
        self.vectors.assign(_padded(fetched["vectors"], self.vectors.shape, 0.0))
        self.missed.assign(0.0)
        for name, variable in slots.items():
            variable.assign(_padded(fetched[f"slots/{name}"], variable.shape, blank[name]))

    def _allot(self, room: int) -> None:
        layer, table = self._layer, self.table
        fixed = {"initializer": "zeros", "trainable": False, "autocast": False}
        with keras_private.replacing_variables(layer, self._variables):
            self.vectors = layer.add_weight(
                shape=(room, table.output_dim),
                dtype="float32",
                name=f"embeddings_of_{table.key}",  # Muon knows an embedding by this word.
                regularizer=layer.embeddings_regularizer,
                **fixed | {"trainable": table.trainable},
            )
            self._ids = layer.add_weight(
                shape=(1 << (room - 1).bit_length(),), dtype=self._id_type, name="ids", **fixed
            )
            self.missed = layer.add_weight(shape=(), dtype="float32", name="missed", **fixed)
        self._variables = [self.vectors, self._ids, self.missed]
        weights.set_apart(self._variables)

    def _look_up(self, inputs: Any) -> Any:
        ops = keras.ops
        if self.seen is not None:
            self.seen.append(ops.convert_to_tensor(inputs))
        ids = ops.cast(inputs, self._id_type)
        # Not searchsorted, which XLA turns into a comparison of every id with every other.
        known, position = ops.convert_to_tensor(self._ids), ops.zeros_like(ids, "int32")
        stride = self._ids.shape[0] // 2
        while stride:
            position += stride * ops.cast(_take(known, position + (stride - 1)) < ids, "int32")
            stride //= 2
        self.missed.assign_add(ops.cast(ops.any(_take(known, position) != ids), "float32"))
        return _take(self.vectors, ops.minimum(position, self.vectors.shape[0] - 1))


class Caches(dict[str, VectorCache]):
    """A trainer's caches, by the key of their table. `framework.training.Caches` describes each method."""

    def __init__(
        self,
        model: keras.Model,
        signature: Signature,
        batch_size: int,
        optimizer: LocalOptimizer,
        rebuild_optimizer: Callable[[], None],
        undecayed: bool,
    ) -> None:
        super().__init__({key: VectorCache(key, layer) for key, layer in tables.layers_of(model).items()})
        self._model, self._signature, self._batch_size = model, signature, batch_size
        self._optimizer, self._rebuild_optimizer, self._undecayed = optimizer, rebuild_optimizer, undecayed
        self.tables: Sequence[Table] = [cache.table for cache in self.values()]
        self._blank_slots: dict[str, float] = {}
        if any(cache.table.trainable for cache in self.values()) and not optimizer.gradients:
            self._blank_slots = tables.slots_of(keras_private.unwrapped(self._model.optimizer))
        self._foresee: Callable[[Fed], dict[str, list[Any]]] | None = None
        self._exempt_from_decay()

    def load(self, ids: Tensors, fetched: Tensors, share: float) -> None:
        if [key for key, cache in self.items() if cache.make_room(len(ids[key]), share)]:
            self._exempt_from_decay()
            self._rebuild_optimizer()
        for key, cache in self.items():
            cache.load(ids[key], under(key, fetched), self._slots(cache), self._blank_slots)
            if self._optimizer.gradients and cache.table.trainable:
                self._optimizer.take_gradient(cache.vectors)  # A window that was not pushed has left other ids' there.

    def require_all_found(self) -> None:
        if names := [cache.table.name for cache in self.values() if cache.missed.numpy()]:
            raise ModelError(
                f"The ServerEmbedding {names[0]!r} met ids in training that could not be known beforehand, so "
                "their vectors were not fetched.\nIts ids must follow from the data alone. Draw random ones, such as "
                "negative samples, in a transform."
            )

    def read(self, key: str) -> Tensors:
        cache = self[key]
        if self._optimizer.gradients:
            return {"vectors": self._optimizer.take_gradient(cache.vectors)[: cache.count]}
        variables = {"vectors": cache.vectors, **prefixed("slots", self._slots(cache))}
        return {name: np.asarray(variable.numpy())[: cache.count] for name, variable in variables.items()}

    def metrics_restored(self) -> AbstractContextManager[Any]:
        return weights.restored(lambda: self._model.metrics_variables)

    def ids_in(self, chunks: Sequence[Fed]) -> Tensors:
        if self._foresee is None:
            self._foresee = self._traced() or self._by_calling
        tables.require_ids_fit(self._model, (array for chunk in chunks for array in chunk))
        seen = [self._foresee(chunk) for chunk in chunks]
        found = {}
        for key, cache in self.items():
            parts = [flat_ids(cache.table, keras.ops.convert_to_numpy(ids)) for one in seen for ids in one[key]]
            found[key] = np.concatenate([np.zeros(0, np.int64), *parts])
        return found

    def _exempt_from_decay(self) -> None:
        if self._undecayed:
            self._optimizer.undecayed.update({key: cache.vectors for key, cache in self.items()})

    def _slots(self, cache: VectorCache) -> dict[str, keras.Variable]:
        if self._optimizer.gradients:
            return {}
        return tables.slots_for(keras_private.unwrapped(self._model.optimizer), cache.vectors)

    def _seen_in(self, work: Callable[[], Any]) -> dict[str, list[Any]]:
        seen: dict[str, list[Any]] = {key: [] for key in self}
        try:
            for key, cache in self.items():
                cache.seen = seen[key]
            work()
            return seen
        finally:
            for cache in self.values():
                cache.seen = None

    def _by_calling(self, chunk: Fed) -> dict[str, list[Any]]:
        """It costs a forward pass, and misses ids that only the loss or a train_step of the user's looks up."""

        def call() -> None:
            for first in range(0, len(chunk[0]), self._batch_size):
                batch = [batches.to_tensor(array[first : first + self._batch_size]) for array in chunk]
                self._model(self._signature.batch(batch)[0])

        return self._seen_in(call)

    def _traced(self) -> Callable[[Fed], dict[str, list[Any]]] | None:
        """The part of the training step's graph that leads to the ids, and nothing else of it."""
        if keras.backend.backend() != "tensorflow" or self._model.run_eagerly:
            return None
        import tensorflow as tf

        from sparktrain.model.training.steps_tensorflow import specs_of

        seen: dict[str, list[Any]] = {}
        inputs: list[Any] = []

        def step(*tensors: Any) -> None:
            inputs[:] = tensors
            seen.update(self._seen_in(lambda: self._model.train_step(self._signature.data(tensors))))

        try:
            pruned = tf.compat.v1.wrap_function(step, specs_of(self._signature)).prune(inputs, seen)
        except Exception as error:  # As when a table is called inside a loop of the graph.
            logger.info("The ids cannot be traced, so the model is called to find them: %s", error)
            return None
        return lambda chunk: pruned(*map(tf.constant, chunk))


def _take(values: Any, positions: Any) -> Any:
    if keras.backend.backend() == "tensorflow":  # Keras's own take spends three more operations on negative positions.
        import tensorflow as tf

        return tf.gather(values.value if isinstance(values, keras.Variable) else values, positions)
    return keras.ops.take(values, positions, axis=0)


def _padded(values: np.ndarray, shape: Sequence[int], filler: float) -> np.ndarray:
    padded = np.full(tuple(shape), filler, values.dtype)
    padded[: len(values)] = values
    return padded
