"""Keras's layers that learn from the rows before training: what each needs, and which have not had it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from sparktrain import checks
from sparktrain.errors import ModelError, SettingError
from sparktrain.model import keras_private

logger = logging.getLogger(__name__)

LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization)
ADAPTABLE = (keras.layers.Normalization, keras.layers.Discretization, *LOOKUPS)


def fixed_by(layer: keras.Layer) -> str | None:
    """The argument that has given the layer its state, if one has. Keras then refuses to adapt it."""
    if isinstance(layer, keras.layers.Normalization):
        return None if layer.input_mean is None else "mean"
    if isinstance(layer, keras.layers.Discretization):
        return "bin_boundaries" if layer.num_bins is None else None
    return "vocabulary" if isinstance(layer, LOOKUPS) and keras_private.has_fixed_vocabulary(layer) else None


def require_adapted(model: keras.Model) -> None:
    """A Normalization that is not adapted does nothing, which Keras allows, and some of its own models rely on."""
    for layer in keras_private.all_layers(model):
        _require_float_input(layer)
        if not _needs_adapting(layer):
            continue
        column = "" if isinstance(layer, keras.utils.FeatureSpace) else ", column"
        fault = f"The {type(layer).__name__} {layer.name!r} has not been adapted"
        remedy = f"Call sparktrain.adapt(layer, df{column}) first."
        if not isinstance(layer, keras.layers.Normalization):
            raise ModelError(f"{fault}.\n{remedy}")
        logger.warning("%s, so it leaves its input as it is. %s", fault, remedy)


def require_storable_vocabularies(model: keras.Model) -> None:
    """Keras saves an adapted vocabulary as lines of text. A token that breaks those shifts all later ones."""
    for layer in keras_private.all_layers(model):
        if isinstance(layer, keras.layers.StringLookup) and not keras_private.has_fixed_vocabulary(layer):
            tokens = list(map(str, layer.get_vocabulary(include_special_tokens=False)))
            broken = [token for token in tokens if token and token.splitlines() != [token]]
            if broken or tokens[-1:] == [""]:
                what = f"{broken[0][:40]!r}, with a line break" if broken else "the empty string as its last token"
                raise ModelError(
                    f"The vocabulary of {layer.name!r} has {what}, which Keras does not load as it was saved.\n"
                    "Replace such values first, or make the layer anew with vocabulary=layer.get_vocabulary()."
                )


def _require_float_input(layer: keras.Layer) -> None:
    """Before Keras 3.12, a Discretization has an integer dtype by default. Called eagerly, it still looks right."""
    cuts = isinstance(layer, keras.layers.Discretization) and "int" in layer.compute_dtype
    if cuts and "int" not in getattr(getattr(layer, "input", None), "dtype", ""):
        raise ModelError(
            f"The Discretization {layer.name!r} has the dtype {layer.compute_dtype}, so Keras may cut its input to "
            'whole numbers before it finds the bins.\nGive it dtype="float32", or use Keras 3.12 or later, as a '
            "FeatureSpace has to."
        )


def _needs_adapting(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.utils.FeatureSpace):
        return any(
            not isinstance(one, keras.layers.Normalization) and _needs_adapting(one)
            for one in layer.preprocessors.values()
        )
    if not isinstance(layer, ADAPTABLE) or fixed_by(layer):
        return False
    if isinstance(layer, keras.layers.Normalization):
        return not layer.built or not (np.any(layer.adapt_mean.numpy()) or np.any(layer.adapt_variance.numpy() != 1))
    if isinstance(layer, keras.layers.Discretization):
        return not layer.bin_boundaries and layer.num_bins > 1
    return not int(keras_private.lookup_of(layer).lookup_table.size())


class Learner:
    """A layer that is to be adapted: what it needs to know of the rows, and how it is given that."""

    def __init__(self, layer: Any, name: str, columns: Sequence[str]) -> None:
        """`name` is the layer's in messages."""
        if not isinstance(layer, ADAPTABLE):
            kinds = ", ".join(kind.__name__ for kind in ADAPTABLE)
            raise ModelError(f"adapt takes a FeatureSpace or one of {kinds}, not a {type(layer).__name__}.")
        if argument := fixed_by(layer):
            raise SettingError(f"{name} was given its {argument}, so it has nothing to adapt.")
        self._layer, self.name, self.columns, self.backend = layer, name, columns, keras.backend.backend()
        self.counts_tokens = isinstance(layer, LOOKUPS)
        self.takes_text = isinstance(layer, keras.layers.StringLookup | keras.layers.TextVectorization)
        self.max_tokens: int | None = keras_private.lookup_of(layer).max_tokens if self.counts_tokens else None
        # A Discretization's number of bins, and the error that it allows in their quantiles.
        self.bins = (layer.num_bins, layer.epsilon) if isinstance(layer, keras.layers.Discretization) else None
        # A Normalization's axes, and the shape of its rows if it is built.
        self.axes: Sequence[int] = getattr(layer, "axis", ())
        built = isinstance(layer, keras.layers.Normalization) and layer.built and layer.get_build_config()
        self.shape = tuple(built["input_shape"])[1:] if built else None

    def splitter(self) -> Callable[[], Any] | None:
        """For a TextVectorization: a function that can be pickled, and that makes one which splits texts."""
        if not isinstance(self._layer, keras.layers.TextVectorization):
            return None
        return functools.partial(keras_private.splitter, type(self._layer), self._layer.get_config())

    def learn_tokens(self, counted: Sequence[tuple[Any, int, int]], rows: int) -> None:
        """Each token comes with how often and in how many rows it occurs."""
        tokens, counts, documents = zip(*counted, strict=True)
        keras_private.learn_vocabulary(self._layer, tokens, counts, documents, rows)

    def learn_boundaries(self, boundaries: Any) -> None:
        self._layer.bin_boundaries = np.asarray(boundaries, "float32").tolist()

    def learn_moments(self, shape: Sequence[Any], mean: Any, variance: Any) -> None:
        if not self._layer.built:
            self._layer.build((None, *shape))
        self._layer.adapt_mean.assign(mean)
        self._layer.adapt_variance.assign(variance)
        self._layer.finalize_state()


@contextlib.contextmanager
def learning(layer: Any, column: Any) -> Iterator[list[Learner]]:
    """Gives the layers that `sparktrain.adapt(layer, data, column)` is to adapt meanwhile."""
    if not isinstance(layer, keras.utils.FeatureSpace):
        names = [column] if isinstance(column, str) else column
        learner = Learner(layer, f"The {type(layer).__name__} {getattr(layer, 'name', '')!r}", names)
        if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
            raise checks.refuse("column", column, "a column's name, or a list of names")
        yield [learner]
        return
    column = {} if column is None else column
    if not (isinstance(column, Mapping) and all(isinstance(name, str) for name in column.values())):
        raise checks.refuse("For a FeatureSpace, column", column, "None, or a dict from features to columns")
    for name in column:
        checks.one_of("A key of column", name, list(layer.features))
    yield [
        Learner(one, f"The feature {name!r}", [column.get(name, name)])
        for name, one in layer.preprocessors.items()
        if hasattr(one, "adapt") and not fixed_by(one)
    ]
    keras_private.finish_adapting(layer)
