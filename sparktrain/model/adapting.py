"""Keras's layers that learn from the rows before training: what each needs, and which have not had it."""

from __future__ import annotations

import logging

import keras
import numpy as np

from sparktrain.errors import ModelError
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
    _require_float_inputs(model)
    for layer in keras_private.all_layers(model):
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


def _require_float_inputs(model: keras.Model) -> None:
    """Before Keras 3.12, a Discretization has an integer dtype by default. Called eagerly, it still looks right."""
    for layer in keras_private.all_layers(model):
        if isinstance(layer, keras.layers.Discretization) and "int" in layer.compute_dtype:
            if "int" in getattr(getattr(layer, "input", None), "dtype", ""):
                continue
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
