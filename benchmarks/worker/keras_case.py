"""A Keras model, on whichever back end the process has claimed."""

import functools

import keras

from benchmarks.worker.cases import CLASSES, SHAPES
from sparktrain.model import weights
from sparktrain.model.packing import builders
from sparktrain.model.packing.serialized import SerializedModel
from sparktrain.model.signature import inputs
from sparktrain.state.snapshot import Snapshot


def build(kind: str, mixed: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16" if mixed else "float32")
    layers, body = keras.layers, []
    if kind == "mlp":
        body += [layers.Dense(256), layers.BatchNormalization(), layers.ReLU(), layers.Dense(128, "relu")]
    else:
        for filters in (64, 128, 256):
            body += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
            body += [layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu")]
        body.append(layers.GlobalAveragePooling2D())
    model = keras.Sequential([keras.Input(SHAPES[kind]), *body, layers.Dense(CLASSES, "softmax", dtype="float32")])
    # Adam would blow the rounding of a gradient near zero up to a whole step, and no two runs on a GPU would agree.
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class KerasCase:
    def __init__(self, model, mixed):
        # A model from a function travels without a .keras file, and so without h5py.
        self._model = builders.model_from(functools.partial(build, model, mixed), "The check")

    def start(self):
        return Snapshot(*weights.starting_point(self._model))

    def pack(self, x, y):
        signature = inputs.for_arrays(self._model, x, y)
        return SerializedModel.pack(self._model), signature

    def fit(self, x, y, batch_size, epochs, shuffle, after_epoch):
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: after_epoch())
        self._model.fit(x, y, batch_size=batch_size, epochs=epochs, shuffle=shuffle, verbose=0, callbacks=[callback])
        return weights.starting_point(self._model)[1]

    def placement(self, trainer):
        is_on_gpu = {
            "jax": lambda value: all(one.platform == "gpu" for one in value.devices()),
            "torch": lambda value: value.is_cuda,
            "tensorflow": lambda value: "GPU" in value.device,
        }[keras.backend.backend()]
        model = trainer.model
        return all(is_on_gpu(one.value) for one in model.weights), model.layers[0].compute_dtype
