"""`ServerEmbedding`: an Embedding whose vectors are no Keras weight. See docs/how-to/recommenders.md.

Saved `.keras` files name this module as the layer's home, and Keras imports it to open them. So it must not move.
"""

import contextlib
import contextvars
import math
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import initializers

from sparktrain import checks
from sparktrain.embeddings.contents import Contents, Distribution, Table
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model import keras_private
from sparktrain.model.keras_private import without_copies

FORMAT_VERSION = 2
_SLOT = "slots."  # Before the name of each kind of optimizer state in a file.

_without_vectors = contextvars.ContextVar("without_vectors", default=False)

TRUNCATED_DEVIATION = 0.87962566103423978  # Of a standard normal that is cut off at 2.


@contextlib.contextmanager
def without_vectors() -> Iterator[None]:
    """A model that this thread saves meanwhile is saved without its tables' vectors."""
    token = _without_vectors.set(True)
    try:
        yield
    finally:
        _without_vectors.reset(token)


class Holder:
    """Where a layer's vectors are. It is no Keras object, so Keras neither tracks nor saves what it holds."""

    def __init__(self, seed: int, width: int, start: Distribution, initial: Callable[[], np.ndarray] | None) -> None:
        """`initial` gives the whole matrix at first use, where the initializer cannot give vectors one by one."""
        self.start, self._initial = start, initial
        self._contents = Contents.empty(seed, width)
        self.state = self._contents  # Its slots are the optimizer's. As in Keras, to set the vectors leaves those.
        self.withheld: str | None = None  # Why `contents` must not be read until they are set again.
        self.lookup: Callable[[Any], Any] | None = None  # On a worker, its cache's, in place of `contents`.

    @property
    def contents(self) -> Contents:
        if not _without_vectors.get():
            if self.withheld:
                raise ModelError(self.withheld)
            if self._initial:
                self.fill(self._initial())
        return self._contents

    @contents.setter
    def contents(self, contents: Contents) -> None:
        self._contents, self._initial, self.withheld = contents.without_slots(), None, None
        self.state = contents if contents.slots else self.state

    def fill(self, matrix: np.ndarray) -> None:
        self.contents = Contents(self._contents.seed, np.arange(len(matrix)), matrix)


@keras.saving.register_keras_serializable("sparktrain")
class ServerEmbedding(keras.Layer):
    """Turns ids into vectors, as `keras.layers.Embedding` does, from a table that lives on the weight server.

    Outside `SparkModel.fit`, the layer holds the trained vectors and can predict, but not train. They are saved with
    the model, and are not among its `weights`. A vector takes memory only once it has been trained.

    Args:
        input_dim: ids run from 0 to one less. None takes any 64-bit id.
        output_dim: the values in a vector, which are stored as float32
        embeddings_initializer: gives each id its first vector, as a function of its seed and the id. With
            `input_dim=None`, only a constant, `RandomUniform`, `RandomNormal` or `TruncatedNormal`.
        embeddings_regularizer: penalizes a vector only while it is in use, and only in training
        embeddings_constraint: is refused, since it needs the whole table
        mask_zero: as in Keras
        weights: `[matrix]`, such as pretrained vectors, for a fixed `input_dim`
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: None = None,
        mask_zero: bool = False,
        weights: Any = None,
        **kwargs: Any,
    ) -> None:
        for name in ("input_length", "lora_alpha", "quantization_config"):  # Without effect in an Embedding too.
            kwargs.pop(name, None)
        if embeddings_constraint is not None or kwargs.pop("lora_rank", None):
            raise SettingError(
                "A ServerEmbedding takes no embeddings_constraint or lora_rank: both need the whole table.\n"
                "To bound its vectors, follow it with a layer such as UnitNormalization."
            )
        super().__init__(**kwargs)
        self.input_dim = None if input_dim is None else checks.whole("input_dim", input_dim, 1, 2**63 - 1)
        self.output_dim = checks.whole("output_dim", output_dim, 1)
        self.embeddings_initializer = initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.mask_zero = self.supports_masking = bool(mask_zero)
        self.autocast = False
        self.supports_jit = False  # XLA cannot call back into NumPy. Workers, which do not, turn it on.

        start = distribution_of(initializer, self.input_dim, self.output_dim)
        seed = getattr(initializer, "seed", None)
        seed = seed % 2**63 if isinstance(seed, int) else random.getrandbits(63)
        whole = None if start else lambda: self._checked(initializer((self.input_dim, self.output_dim), "float32"))
        self._holder = Holder(seed, self.output_dim, start or Distribution("constant"), whole)
        if weights is not None:
            self.set_weights(weights if isinstance(weights, list) and len(weights) == 1 else [weights])

    def build(self, input_shape: Any = None) -> None:
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if self._holder.lookup:
            return keras.ops.cast(self._holder.lookup(inputs), self.compute_dtype)
        if training and self.trainable:
            raise ModelError(
                f"The ServerEmbedding {self.name!r} trains only on a weight server, as in SparkModel.fit. "
                "Here, set its trainable to False, or use its to_embedding()."
            )
        if keras_private.is_exporting():
            self._refuse_format("An exported model")
        vectors = _through_numpy(self._vectors, keras.ops.convert_to_tensor(inputs), self.output_dim)
        return keras.ops.cast(vectors, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape, self.output_dim)

    @property
    def embeddings(self) -> None:
        raise AttributeError("A ServerEmbedding has no variable of all vectors. Call it on ids, or get_weights().")

    def get_weights(self) -> list[np.ndarray]:
        """The whole table as one matrix, as from an Embedding. It needs a fixed `input_dim`."""
        return [self._vectors(np.arange(self._fixed_size()))]

    def set_weights(self, weights: list[Any]) -> None:
        """Replace the whole table with one matrix, such as pretrained vectors. It needs a fixed `input_dim`."""
        if len(weights) != 1:
            raise SettingError(f"The ServerEmbedding {self.name!r} takes a list of one matrix, not of {len(weights)}.")
        self._holder.fill(self._checked(weights[0]))

    def to_embedding(self) -> keras.layers.Embedding:
        """A plain Embedding with this one's name, options and vectors. It needs a fixed `input_dim`."""
        config = self.get_config() | {"input_dim": self._fixed_size(), "embeddings_initializer": "zeros"}
        layer = keras.layers.Embedding.from_config(config)
        layer.build(None)
        layer.set_weights(self.get_weights())
        return layer

    def get_config(self) -> dict[str, Any]:
        if keras_private.is_saving_h5():
            self._refuse_format("A legacy .h5 file")
        # A Constant initializer holds its whole matrix, which must not travel to the workers.
        initializer = self.embeddings_initializer
        omit = _without_vectors.get() and not distribution_of(initializer, self.input_dim, self.output_dim)
        return super().get_config() | {
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": "zeros" if omit else keras.initializers.serialize(initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "mask_zero": self.mask_zero,
        }

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        contents = self._holder.contents
        contents = Contents.empty(contents.seed, self.output_dim) if _without_vectors.get() else contents
        store["format_version"], store["seed"] = np.int64(FORMAT_VERSION), np.int64(contents.seed)
        store = without_copies(store)  # The table may be mapped from a file that is larger than the memory.
        for name, values in contents.with_slots_of(self._holder.state).slots.items() if len(contents.ids) else ():
            store[_SLOT + name] = values
        store["ids"], store["vectors"] = contents.ids, contents.vectors

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        if "format_version" not in store.keys():  # noqa: SIM118
            raise ModelError(f"The file has no table for {self.name!r}. Give an Embedding's matrix to set_weights.")
        if (version := int(np.asarray(store["format_version"]))) > FORMAT_VERSION:
            raise ModelError(f"The table {self.name!r} has format version {version}. Upgrade sparktrain to read it.")
        ids, vectors = np.asarray(store["ids"]), np.asarray(store["vectors"])
        if vectors.shape != (len(ids), self.output_dim):
            raise ModelError(
                f"The table {self.name!r} has width {self.output_dim}, and the saved one {vectors.shape[-1]}."
            )
        if problem := described(self).out_of_range(ids):
            raise ModelError(f"{problem}.")
        slots = {key.removeprefix(_SLOT): np.asarray(store[key]) for key in store.keys() if key.startswith(_SLOT)}  # noqa: SIM118
        self._holder.contents = Contents(int(np.asarray(store["seed"])), ids, vectors, slots)

    def _vectors(self, ids: Any) -> np.ndarray:
        table = described(self)
        return self._holder.contents.look_up(table, flat_ids(table, ids)).reshape(*np.shape(ids), self.output_dim)

    def _refuse_format(self, what: str) -> None:
        """Keras would leave the vectors out without a word."""
        raise ModelError(
            f"{what} cannot hold the table {self.name!r}. Save a .keras file, or swap in its to_embedding()."
        )

    def _fixed_size(self) -> int:
        if self.input_dim is None:
            raise ModelError(
                f"The ServerEmbedding {self.name!r} takes any id, so its table is no matrix.\n"
                "Call the layer on ids for their vectors, or use SparkModel.table for a DataFrame of all."
            )
        return self.input_dim

    def _checked(self, matrix: Any) -> np.ndarray:
        values = keras.ops.convert_to_numpy(matrix) if keras.ops.is_tensor(matrix) else matrix
        with np.errstate(over="ignore"):
            vectors, shape = np.array(values, np.float32), (self._fixed_size(), self.output_dim)
        if vectors.shape != shape:
            raise SettingError(
                f"The ServerEmbedding {self.name!r} takes a matrix of shape {shape}, not {vectors.shape}."
            )
        if not np.isfinite(vectors).all():
            raise SettingError(f"The matrix for the ServerEmbedding {self.name!r} holds NaN or infinity.")
        return vectors


def holder_of(layer: ServerEmbedding) -> Holder:
    return layer._holder


def described(layer: ServerEmbedding, key: str = "") -> Table:
    return Table(key, layer.name, layer.input_dim, layer.output_dim, holder_of(layer).start, bool(layer.trainable))


def flat_ids(table: Table, values: Any) -> np.ndarray:
    """What a layer was called on, as int64. Raises DataError for a value that cannot be one of the table's ids."""
    flat = np.asarray(values).reshape(-1)
    if flat.dtype.kind not in "biu":
        # Rounding has happened by now, and would make neighbouring ids share a vector.
        exact, wide = 2 ** (ml_dtypes.finfo(flat.dtype).nmant + 1), flat.astype(np.float64)
        if (doubtful := wide[~(np.abs(wide) < exact)]).size:
            raise DataError(
                f"The table {table.name!r} was given the id {doubtful[0]:.0f} as {flat.dtype}, which rounds ids from "
                f'{exact} on. Start the model, and any Sequential inside it, with keras.Input(..., dtype="int64").'
            )
    if problem := table.out_of_range(ids := flat.astype(np.int64)):
        raise DataError(f"{problem}.")
    return ids


def _through_numpy(vectors_for: Callable[[Any], np.ndarray], ids: Any, width: int) -> Any:
    """A traced function calls `vectors_for` each time that it runs, and so sees vectors that have been replaced."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            return tf.ensure_shape(tf.numpy_function(vectors_for, [ids], tf.float32), ids.shape.concatenate([width]))
    elif backend == "jax":
        import jax

        if isinstance(ids, jax.core.Tracer):
            shape = jax.ShapeDtypeStruct((*ids.shape, width), np.float32)
            return jax.pure_callback(vectors_for, shape, ids, vmap_method="expand_dims")
    return keras.ops.convert_to_tensor(vectors_for(keras.ops.convert_to_numpy(ids)))


# Keras's initializers as distributions, from which one vector can be drawn without the others.


def distribution_of(initializer: Any, input_dim: int | None, output_dim: int) -> Distribution | None:
    """None for an initializer that must be called for the whole table."""
    start = _known(initializer, input_dim, output_dim) if type(initializer).__module__.startswith("keras.") else None
    if start is None and input_dim is None:
        name = getattr(initializer, "__name__", type(initializer).__name__)
        raise SettingError(
            f"The initializer {name} needs the number of vectors, and input_dim is None.\n"
            "Use RandomUniform, RandomNormal, TruncatedNormal, or a constant."
        )
    return start


def _known(one: Any, count: int | None, width: int) -> Distribution | None:
    if isinstance(one, initializers.Zeros | initializers.Ones):
        return Distribution("constant", float(isinstance(one, initializers.Ones)))
    if isinstance(one, initializers.Constant):
        return Distribution("constant", float(one.value)) if np.ndim(one.value) == 0 else None
    if isinstance(one, initializers.RandomUniform):
        return Distribution("uniform", float(one.minval + one.maxval) / 2, float(one.maxval - one.minval) / 2)
    if isinstance(one, initializers.TruncatedNormal):
        return Distribution("truncated_normal", float(one.mean), float(one.stddev))
    if isinstance(one, initializers.RandomNormal):
        return Distribution("normal", float(one.mean), float(one.stddev))
    if not isinstance(one, initializers.VarianceScaling) or (count is None and one.mode != "fan_out"):
        return None
    fan = {"fan_in": count or 1, "fan_out": width}.get(one.mode, ((count or 1) + width) / 2)
    deviation = math.sqrt(one.scale / fan)
    if one.distribution == "truncated_normal":
        return Distribution("truncated_normal", 0.0, deviation / TRUNCATED_DEVIATION)
    if one.distribution == "uniform":
        return Distribution("uniform", 0.0, math.sqrt(3) * deviation)
    return Distribution("normal", 0.0, deviation)
