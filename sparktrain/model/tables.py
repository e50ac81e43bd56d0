"""A Keras model's embedding tables, as the descriptions and contents that the server works with."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np

from sparktrain import checks
from sparktrain.embeddings.contents import Contents, Table
from sparktrain.errors import DataError, ModelError, SettingError
from sparktrain.model.dtypes import held_as
from sparktrain.model.embedding import Holder, ServerEmbedding, described, holder_of
from sparktrain.model.keras_private import all_layers, listed_state, unwrapped


def layers_of(model: keras.Model) -> dict[str, ServerEmbedding]:
    """By key. A layer that is used twice is one table."""
    found = [layer for layer in all_layers(model) if isinstance(layer, ServerEmbedding)]
    return {str(position): layer for position, layer in enumerate(found)}


def describe(model: keras.Model) -> tuple[Table, ...]:
    return tuple(described(layer, key) for key, layer in layers_of(model).items())


def read(model: keras.Model) -> dict[str, Contents]:
    """Not copies: contents are replaced whole, and never written to."""
    return {key: holder.contents for key, holder in holders(model).items()}


def read_with_state(model: keras.Model) -> dict[str, Contents]:
    forget_stale_state(model)
    return {key: holder.contents.with_slots_of(holder.state) for key, holder in holders(model).items()}


def forget_stale_state(model: keras.Model) -> None:
    """An optimizer that has taken no step is a new one, so the tables' state is another's."""
    for holder in holders(model).values():
        if not ((optimizer := getattr(model, "optimizer", None)) and int(unwrapped(optimizer).iterations.numpy())):
            holder.state = Contents.empty(0, 0)


def holders(model: keras.Model) -> dict[str, Holder]:
    return {key: holder_of(layer) for key, layer in layers_of(model).items()}


def write(model: keras.Model, tables: Mapping[str, Contents]) -> None:
    found = holders(model)
    for key, contents in tables.items():
        found[key].contents = contents


def require_retraceable(model: keras.Model) -> None:
    """A worker replaces a cache's variables as it grows, and a trace of the user's own would hold on to the old."""
    for layer in all_layers(model):
        if hasattr(type(layer).call, "python_function") and layers_of(layer):
            raise ModelError(
                f"{type(layer).__name__}.call uses a ServerEmbedding, so it cannot be a tf.function. "
                "Remove the decorator: workers compile the whole step anyway."
            )


def slots_for(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> dict[str, keras.Variable]:
    """The state that a built optimizer has for `variable`, by name."""
    if not variable.trainable:
        return {}
    # Most of it is named after the variable. Some, as in older Keras's Adagrad, is only in a list for its kind.
    prefix, listed = f"{variable.path.replace('/', '_')}_", set(map(id, listed_state(optimizer, variable)))
    state = [one for one in optimizer.variables if one.name.startswith(prefix) or id(one) in listed]
    return {one.name.removeprefix(prefix): one for one in state}


def slots_of(optimizer: keras.optimizers.Optimizer) -> dict[str, float]:
    """The state that such an optimizer keeps for each value of a vector, with what it starts at."""
    name = type(optimizer).__name__
    for option in ("use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, option):
            raise ModelError(f"A ServerEmbedding's vectors come and go between steps. Compile without {option}.")
    copy = type(optimizer).from_config(optimizer.get_config() | {"learning_rate": 1.0})
    sample = keras.Variable(np.ones((3, 2), np.float32), name="embeddings")
    copy.build([sample])
    state = slots_for(copy, sample)
    if sum(len(one.shape) > 0 for one in copy.variables) != sum(tuple(one.shape) == (3, 2) for one in state.values()):
        raise ModelError(
            f"{name} shares its state among vectors, so it cannot train a ServerEmbedding. Use Adam or Adagrad."
        )
    return {name: float(one.numpy()[0, 0]) for name, one in state.items()}


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """A back end wraps what a layer raises in an error of its own, with pages of text around it."""
    try:
        yield
    except Exception as error:
        if match := re.search(r"The table '.*' was given the id [^\n\x1b]*\.", str(error)):
            raise DataError(match[0]) from None
        raise


def require_ids_fit(model: keras.Model, arrays: Iterable[np.ndarray]) -> None:
    """The back end may drop the upper half of a 64-bit id without a word, before the layer's own check could see it."""
    for ids in arrays if held_as("int64") == "int32" else ():
        if ids.dtype.kind in "iu" and (wide := ids[ids != ids.astype(np.int32)]).size and layers_of(model):
            on_jax = keras.backend.backend() == "jax"
            name, setting = ("JAX", "JAX_ENABLE_X64=1") if on_jax else ("Keras", "KERAS_X64_MODE=explicit_x64")
            raise DataError(f"The id {wide[0]} needs 64 bits, and {name} keeps 32. Set {setting}.")


def find(model: keras.Model, layer: str | keras.Layer) -> tuple[Table, Contents]:
    """The table of one of the model's ServerEmbedding layers."""
    layers = layers_of(model).values()
    chosen = [one for one in layers if one is layer or one.name == layer]
    what = f"ServerEmbedding named {getattr(layer, 'name', layer)!r}"
    if len(chosen) > 1:
        raise SettingError(f"The model has more than one {what}. Pass the layer.")
    if not chosen:
        names = [one.name for one in layers]
        has = f"It has {', '.join(names)}.{checks.nearest(layer, names)}" if names else "It has none."
        raise SettingError(f"The model has no {what}. {has}")
    return described(chosen[0]), holder_of(chosen[0]).contents
