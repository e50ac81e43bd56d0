"""Every use of Keras's private parts. When a release of Keras moves one of them, only this file changes."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

# The private attributes that say what a loss, metric or optimizer computes. `get_config` cannot be compared in their
# place, since a faulty `get_config` is what the comparison looks for.
OPTION_ATTRIBUTES = ("_fn", "_fn_kwargs", "_learning_rate")


def attributes_of(item: Any) -> dict[str, Any]:
    """The object's own dict. Keras lists only the attributes that `get_config` names."""
    return getattr(item, "__dict__", {})


def assigned_attributes(layer: keras.Layer) -> dict[str, Any]:
    """Without the lists in which TensorFlow's tracking holds them all a second time."""
    return {name: value for name, value in attributes_of(layer).items() if not name.startswith("_self_")}


@contextlib.contextmanager
def overridden(item: Any, name: str, value: Any) -> Iterator[None]:
    """Meanwhile the attribute has `value`. `setattr` would go through the tracking of a layer's state."""
    attributes = vars(item)
    with contextlib.ExitStack() as undo:
        if name in attributes:
            undo.callback(attributes.update, {name: attributes[name]})
        else:
            undo.callback(attributes.pop, name, None)
        attributes[name] = value
        yield


def is_stock_loss(function: Any) -> bool:
    """`keras.losses` only re-exports its functions, so they bear the name of a private module."""
    return function.__globals__.get("__name__", "").startswith("keras.src.losses")


def is_exporting() -> bool:
    """Whether `model.export` is among the callers. Keras does not tell a layer that it is being exported."""
    return _called_from("keras.src.export")


def is_saving_h5() -> bool:
    """Whether a legacy `.h5` file is being written. That format calls none of a layer's saving hooks."""
    return _called_from("keras.src.legacy.saving.legacy_h5_format")


def _called_from(module: str) -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__", "").startswith(module) for frame, _ in frames)


def gist(error: BaseException) -> str:
    """Keras nests its errors, and prints the model's whole config at each level. The innermost says most."""
    text = str(error).rpartition("Exception encountered: ")[2]
    return " ".join(text.split())[:600] or type(error).__name__


# Layers and graphs


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and its nested layers. `model.layers` stops at the first level, and plain layers have no such list.

    A task's preprocessor is in no training step, and makes layers at its first call. Only those with weights count.
    """
    left_out = {id(layer) for layer in preprocessor_layers(model) if not layer.weights}
    layers = model._flatten_layers()
    return [one for one in layers if not isinstance(one, keras.layers.InputLayer) and id(one) not in left_out]


def is_task(model: keras.Model) -> bool:
    """Whether it is one of keras-hub's tasks, whose `fit` preprocesses each batch."""
    return hasattr(model, "preprocess_samples")


def preprocessor_layers(model: keras.Layer) -> list[keras.Layer]:
    """A task's preprocessor, and the layers in it."""
    preprocessor = getattr(model, "preprocessor", None) if is_task(model) else None
    return preprocessor._flatten_layers() if isinstance(preprocessor, keras.Layer) else []


def own_variables(layer: keras.Layer, *, trainable: bool) -> list[keras.Variable]:
    """By the flag that they were made with. The public lists add nested layers', and follow later freezing."""
    return layer._trainable_variables if trainable else layer._non_trainable_variables


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """The public setter also sets the flag of every nested layer and variable."""
    layer._trainable = trainable


@contextlib.contextmanager
def replacing_variables(layer: keras.Layer, old: Iterable[keras.Variable]) -> Iterator[None]:
    """Drop `old`, and meanwhile allow `add_weight`. Keras offers neither once a layer is built."""
    for variable in old:
        layer._untrack_variable(variable)
    layer._tracker.unlock()
    yield
    layer._tracker.lock()


def set_on_built(layer: keras.Layer, name: str, value: Any) -> None:
    """`setattr`, which may replace a metric. Keras refuses new ones once a layer is built, and keeps the old."""
    old = {id(one) for one in keras.tree.flatten(attributes_of(layer).get(name))}
    for metric in [one for one in layer._metrics if id(one) in old]:
        layer._tracker.untrack(metric)
    with overridden(layer._tracker, "locked", False):
        setattr(layer, name, value)


def untracked(value: Any) -> Any:
    """Keras wraps a layer's lists and dicts in classes that hold the layer."""
    if isinstance(value, list):
        return list(map(untracked, value))
    return {key: untracked(part) for key, part in value.items()} if isinstance(value, dict) else value


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """Those of its layers' seed generators. They are among its variables, with no mark but their name."""
    return [one for one in model.non_trainable_variables if one.name == "seed_generator_state"]


def built_shapes(model: keras.Model) -> Any:
    """The shapes of the first argument that it was built on, in that one's nest, or None."""
    return next(iter((getattr(model, "_build_shapes_dict", None) or {}).values()), None)


def layer_list(model: keras.Sequential) -> list[keras.Layer]:
    """The list itself, with any InputLayer. `add` and `pop` reach only its end, and `layers` is a copy."""
    return model._layers


def graph_of(model: keras.Model) -> Any:
    """None for a subclassed model, or a Sequential one that is not built. Only the graph names its outputs."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def producer_of(tensor: keras.KerasTensor) -> keras.Operation:
    """The layer or operation that gives a symbolic tensor. Keras has no public way to walk a graph."""
    return tensor._keras_history.operation


def consumers_of(tensor: keras.KerasTensor) -> Iterator[tuple[keras.Operation, list[keras.KerasTensor]]]:
    """Each layer or operation that takes a symbolic tensor, with its outputs. As above, no public way exists."""
    for node in producer_of(tensor)._outbound_nodes:
        if any(tensor is taken for taken in node.input_tensors):
            yield node.operation, node.outputs


# Layers that adapt


def lookup_of(layer: keras.Layer) -> keras.Layer:
    """The layer that holds the vocabulary. A TextVectorization keeps a StringLookup to itself."""
    return getattr(layer, "_lookup_layer", layer)


def has_fixed_vocabulary(layer: keras.Layer) -> bool:
    return bool(lookup_of(layer)._has_input_vocabulary)


def learn_vocabulary(layer: keras.Layer, tokens: Any, counts: Any, documents: Any, rows: int) -> None:
    """The end of `adapt`, from counts that were made elsewhere. `documents` are the rows that have each token."""
    import tensorflow as tf

    lookup = lookup_of(layer)
    keys = tf.constant(tokens, lookup.vocabulary_dtype)
    lookup.reset_state()
    lookup.token_counts.insert(keys, tf.constant(counts, "int64"))
    if lookup.output_mode == "tf_idf":
        lookup.token_document_counts.insert(keys, tf.constant(documents, "int64"))
        lookup.num_documents.assign(rows)
    lookup.finalize_state()


def splitter(kind: type[keras.Layer], config: dict[str, Any]) -> Callable[[Any], tuple[Any, Any]]:
    """What gives a TextVectorization's tokens for some texts, and how many each has. Its `call` gives only indexes."""
    import tensorflow as tf

    layer = kind(**config)

    def split(texts: Any) -> tuple[Any, Any]:
        tokens = layer._preprocess(tf.constant(texts[:, None], "string"))
        ragged = tokens if isinstance(tokens, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(tokens)
        return ragged.flat_values.numpy(), ragged.merge_dims(1, -1).row_lengths().numpy()

    return split


def finish_adapting(space: keras.utils.FeatureSpace) -> None:
    """The end of its `adapt`, once its layers have learned."""
    space._is_adapted = True
    space.get_encoded_features()
    space.built = space._sublayers_built = True


# Compiled models


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Those of the last `compile`, as objects. `get_compile_config` serializes them, which may lose options."""
    return getattr(compile_call(model), "config", {})


def compile_call(model: keras.Model) -> object:
    """An object that each call of `compile` replaces."""
    return getattr(model, "_compile_config", None)


def note_trainable_state(model: keras.Model) -> None:
    """As `compile` does. Otherwise Keras would warn, in every round, that layers were frozen after it."""
    if hasattr(model, "_compiled_trainable_state"):
        attributes_of(model)["_compiled_trainable_state"] = {one: one.trainable for one in model._flatten_layers()}


def compiled_metrics(model: keras.Model) -> list[Any]:
    """`metrics` and `weighted_metrics` as passed to `compile`. `model.metrics` lacks them until their first use."""
    compiled = getattr(model, "_compile_metrics", None)
    return [getattr(compiled, "_user_metrics", None), getattr(compiled, "_user_weighted_metrics", None)]


def metrics_are_built(model: keras.Model) -> bool:
    """Whether `model.metrics` holds the compiled metrics yet. Only their private container knows."""
    return getattr(getattr(model, "_compile_metrics", None), "built", True)


def build_loss_metrics(model: keras.Model, y: Any, y_pred: Any, sample_weight: Any) -> None:
    """Make the metric of each output's loss. `compute_loss` would, but it may be overridden, and adds penalties."""
    model._compile_loss(y, y_pred, sample_weight)


def as_list(model: keras.Model, results: dict[str, Any]) -> Any:
    """What `evaluate` makes of them without return_dict, once the metrics are built. One alone is no list."""
    return model._flatten_metrics_in_order(results)


def auto_jit_compile(model: keras.Model) -> bool:
    """What jit_compile="auto" means on this machine. Otherwise only `compile` decides, and it resets the metrics."""
    return model._resolve_auto_jit_compile()


# Optimizers and callbacks


def unwrapped(optimizer: Any) -> Any:
    """The optimizer within the wrapper that scales the loss. The wrapper documents no way to reach it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def rate_of(optimizer: keras.Optimizer) -> Any:
    """A variable, a schedule or a function. `learning_rate` gives only the value at the current step."""
    return unwrapped(optimizer)._learning_rate


def rate_replaced(optimizer: keras.Optimizer, rate: Any) -> contextlib.AbstractContextManager[None]:
    """The public setter refuses to replace a schedule."""
    return overridden(unwrapped(optimizer), "_learning_rate", rate)


def variables_trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those that it was built on. `variables` are its own."""
    return list(unwrapped(optimizer)._trainable_variables) if optimizer.built else []


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """Under `use_ema`, one for each variable that it was built on. They have no public name."""
    return unwrapped(optimizer)._model_variables_moving_average


def continue_moving_averages(optimizer: keras.Optimizer) -> None:
    """In mid-run. A new optimizer would drop the averages for the weights in its first step."""
    inner = unwrapped(optimizer)

    def update(variables: list[keras.Variable]) -> None:
        for variable, average in zip(variables, moving_averages(inner), strict=True):
            if average is not None:
                average.assign(inner.ema_momentum * average + (1 - inner.ema_momentum) * variable)

    attributes_of(inner)["_update_model_variables_moving_average"] = update


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable that a schedule follows. `iterations` is a quotient of it where gradients are accumulated."""
    return unwrapped(optimizer)._iterations


def count_steps_with(optimizer: keras.Optimizer, steps: Callable[[], Any]) -> None:
    """Make `iterations` follow `steps`, except for the optimizer itself: a bias correction needs its own count."""
    inner = unwrapped(optimizer)
    applying: list[bool] = []

    class Counting(type(inner)):  # type: ignore[misc]
        @property
        def iterations(self) -> Any:
            return super().iterations if applying else steps() // (self.gradient_accumulation_steps or 1)

        def apply(self, *args: Any, **kwargs: Any) -> Any:
            applying.append(True)
            try:
                return super().apply(*args, **kwargs)
            finally:
                applying.pop()

    Counting.__name__ = type(inner).__name__
    object.__setattr__(inner, "__class__", Counting)


def ftrl_state(optimizer: keras.optimizers.Ftrl, variable: keras.Variable) -> tuple[keras.Variable, keras.Variable]:
    index = variable_index(optimizer, variable)
    return optimizer._accumulators[index], optimizer._linears[index]


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """A variable's position in the optimizer's state. Keras's own optimizers use this, and it has no public name."""
    return optimizer._get_variable_index(variable)


def listed_state(optimizer: keras.Optimizer, variable: keras.Variable) -> list[Any]:
    """The variable's entry in each of the optimizer's lists. `optimizer.variables` does not say whose state it is."""
    index = variable_index(optimizer, variable)
    lists = [some for name, some in vars(optimizer).items() if isinstance(some, list) and name != "_variables"]
    return [some[index] for some in lists if index < len(some)]


def is_exempt_from_decay(optimizer: keras.Optimizer | None, name: str, variable: keras.Variable | None = None) -> bool:
    """By a weight's name, or as the variable itself. `exclude_from_weight_decay` has no getter, and is in no config."""
    optimizer = unwrapped(optimizer)
    listed = getattr(optimizer, "_exclude_from_weight_decay", None)
    if listed and variable is not None and optimizer._var_key(variable) in listed:
        return True
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return bool(pattern and pattern.search(name))


def monitor_op_of(callback: keras.callbacks.Callback) -> Any:
    """The test of whether a monitored value is better. Newer versions of Keras choose it only at an epoch's end."""
    if callback.monitor_op is None:
        callback._set_monitor_op()
    return callback.monitor_op


def without_copies(store: Any) -> Any:
    """For `save_own_variables`, once it has stored a first value. Keras's own store copies each array in memory."""
    return (type(store).__name__ == "H5IOStore" and getattr(store, "_h5_entry_group", None)) or store
