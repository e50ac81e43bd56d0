"""A small classification task that a tiny model learns in a few epochs, and an untrained one fails."""

import functools

import numpy as np

FEATURES, CLASSES = 8, 4
ROWS = 480


def data(rows=ROWS, seed=0):
    centres = np.random.default_rng(7).normal(size=(CLASSES, FEATURES)) * 3
    rng = np.random.default_rng(seed)
    y = rng.integers(CLASSES, size=rows)
    return (centres[y] + rng.normal(size=(rows, FEATURES))).astype("float32"), y


def frame(spark, x=None, y=None, partitions=2):
    x, y = data() if x is None else (x, y)
    rows = [(row if row is None else list(map(float, row)), int(label)) for row, label in zip(x, y, strict=True)]
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, partitions), "features array<float>, label int")


def classifier(*layers, features=FEATURES, loss="sparse_categorical_crossentropy"):
    """Its last layer starts at zero, so it is right no more often than chance until it has been trained."""
    import keras

    keras.utils.set_random_seed(0)
    last = keras.layers.Dense(CLASSES, "softmax", kernel_initializer="zeros", dtype="float32")
    model = keras.Sequential([keras.Input((features,)), *layers, last])
    model.compile(keras.optimizers.Adam(0.02), loss, metrics=["sparse_categorical_accuracy"])
    return model


def accuracy(model, prepare=lambda x: x):
    """On rows that no test trains on."""
    import keras

    x, y = data(1000, seed=99)
    return float(np.mean(np.argmax(keras.ops.convert_to_numpy(model(prepare(x))), axis=1) == y))


def log_loss(model, prepare=lambda x: x):
    """On the same rows as `accuracy`."""
    import keras

    x, y = data(1000, seed=99)
    return -float(np.mean(np.log(keras.ops.convert_to_numpy(model(prepare(x)))[np.arange(len(y)), y] + 1e-9)))


@functools.cache
def keras_loss(steps):
    model, (x, y) = classifier(), data()
    rows = np.arange(32 * steps) % ROWS
    model.fit(x[rows], y[rows], batch_size=32, shuffle=False, verbose=0)
    return log_loss(model)


def keeps_up_with_keras(model, prepare=lambda x: x, steps=None):
    """Whether its loss is within twice that of Keras's own fit on the task's rows, after `steps`.

    Those are by default a third of the model's, since workers that share a few dozen steps each take only their part.
    """
    optimizer = getattr(model, "optimizer", None)
    steps = steps or max(10, int(optimizer.iterations.numpy()) // 3 if optimizer else 0)
    return accuracy(model, prepare) > 0.9 and log_loss(model, prepare) < 2 * keras_loss(steps)


def same_weights(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
