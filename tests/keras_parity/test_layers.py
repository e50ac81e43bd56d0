"""Every layer of Keras, trained by Keras and by one worker. Layers that take the same input share a model."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from sparktrain.model.weights import all_layers
from tests.support.twins import ROWS, Case, compiled, integers, normal
from tests.support.versions import IS_OLDEST_KERAS


class _OldestLayers:
    """A layer that came later passes its input on, so that the others in its model are still compared."""

    def __getattr__(self, name):
        return getattr(keras.layers, name, lambda *_, **__: keras.layers.Identity())


L = _OldestLayers() if IS_OLDEST_KERAS else keras.layers

# Why each class is in no model below.
NOT_COMPARED = {
    "Layer": "a base class; test_models.py has subclasses",
    "Wrapper": "a base class",
    "InputLayer": "every model has one",
    "FlaxLayer": "needs Flax",
    "JaxLayer": "needs JAX beside TensorFlow",
    "TorchModuleWrapper": "needs the PyTorch back end",
    "TFSMLayer": "holds only the path of a SavedModel on the driver's disk",
    "MaxNumBoundingBoxes": "takes and gives a dict of boxes, in a data pipeline",
}
UNIT = {"value_range": (0, 1)}
TF_IDF = "count" if IS_OLDEST_KERAS else "tf_idf"  # It cannot load such a layer.
WORDS = np.array(["red", "green", "blue", "grün"], object)


def side_by_side(x, branches, *, before=None, **options):
    """Each branch is a layer, or a function of the input. All feed one output, so each one's result counts."""

    def build():
        dtype = "string" if x.dtype == object else x.dtype.name
        start = keras.Input(x.shape[1:], dtype=dtype)
        shared = before()(start) if before else start  # With weights, it shows the gradients through each branch.
        ends = [keras.ops.cast(L.Flatten()(branch(shared)), "float32") for branch in branches()]
        output = L.Dense(1)(L.Concatenate()(ends))
        return compiled(keras.Model(start, output), keras.optimizers.SGD(0.01, global_clipnorm=5.0))

    return Case(build, x, normal(1), keras_x=tf.constant(x), **options)


def dense():
    return L.Dense(3)


def paired(layer):
    return lambda x: layer([x, keras.ops.tanh(x) + 0.1])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def vectors():
    return [
        L.Activation("gelu"),
        L.ELU(0.5),
        L.LeakyReLU(0.1),
        L.PReLU(),
        L.ReLU(max_value=1.0, negative_slope=0.2),
        L.Softmax(),
        L.Identity(),
        L.Lambda(lambda x: x * x),
        L.Dense(2, kernel_regularizer="l2", bias_regularizer="l1", kernel_constraint=keras.constraints.MaxNorm(0.5)),
        L.Dense(2, lora_rank=1),
        L.EinsumDense("ab,bc->ac", 2, bias_axes="c"),
        L.TernaryDense(2),
        *map(paired, [L.Add(), L.Average(), L.Dot(1), L.Maximum(), L.Minimum(), L.Multiply(), L.Subtract()]),
        L.BatchNormalization(momentum=0.8),
        L.GroupNormalization(1),
        L.LayerNormalization(),
        L.RMSNormalization(),
        L.SpectralNormalization(L.Dense(2)),
        L.UnitNormalization(),
        adapted(L.Normalization(), 2 * normal(3) + 1),
        L.Rescaling(0.5, 1.0),
        L.ActivityRegularization(0.01, 0.02),
        L.AlphaDropout(0.3, seed=1),
        L.Dropout(0.3, seed=2),
        L.GaussianDropout(0.3, seed=3),
        L.GaussianNoise(0.3, seed=4),
        L.RepeatVector(2),
        L.Reshape((3, 1)),
    ]


def spatial(rank):
    def of(name, *arguments, **options):
        return getattr(L, name.format(f"{rank}D"))(*arguments, **options)

    found = [
        of("Conv{}", 2, 2, padding="same"),
        of("Conv{}Transpose", 1, 2),
        of("AdaptiveAveragePooling{}", 2),
        of("AdaptiveMaxPooling{}", 2),
        of("AveragePooling{}", 2),
        of("MaxPooling{}", 2),
        of("GlobalAveragePooling{}"),
        of("GlobalMaxPooling{}"),
        of("SpatialDropout{}", 0.3, seed=1),
        of("Cropping{}", 1),
        of("UpSampling{}", 2),
        of("ZeroPadding{}", 1),
    ]
    return found + ([of("DepthwiseConv{}", 2), of("SeparableConv{}", 2, 2)] if rank < 3 else [])


def attention():
    return [
        paired(L.AdditiveAttention()),
        paired(L.Attention(use_scale=True, dropout=0.0 if IS_OLDEST_KERAS else 0.2, seed=1)),  # Its config lacks seed.
        lambda x: L.GroupQueryAttention(2, 2, 1, dropout=0.2, seed=2)(x, x),
        lambda x: L.MultiHeadAttention(2, 2, dropout=0.2, seed=3)(x, x, use_causal_mask=True),
        L.Permute((2, 1)),
        L.TimeDistributed(L.Dense(2)),
    ]


def recurrent():
    return [
        L.Bidirectional(L.GRU(2, unroll=True), merge_mode="sum"),
        L.LSTM(2, dropout=0.2, recurrent_dropout=0.2, seed=1, go_backwards=True),
        L.SimpleRNN(2, return_sequences=True, unroll=True),
        L.RNN(L.StackedRNNCells([L.GRUCell(2), L.LSTMCell(2), L.SimpleRNNCell(2)]), unroll=True),
    ]


def convolutional_lstms():
    def over(shape, kind):
        return lambda x: kind(1, 2)(L.Reshape((1, *shape, 2))(x))

    return [over((8,), L.ConvLSTM1D), over((2, 4), L.ConvLSTM2D), over((2, 2, 2), L.ConvLSTM3D)]


def image_colours():
    return [
        L.AutoContrast(**UNIT),
        L.ContrastLimitedAdaptiveHistogramEqualization(**UNIT, tile_grid_size=(2, 2)),
        L.Equalization(**UNIT),
        L.RandomBrightness(0.2, **UNIT, seed=1),
        L.RandomColorDegeneration(0.5, **UNIT, seed=2),
        L.RandomColorJitter(**UNIT, brightness_factor=0.2, seed=3),
        L.RandomContrast(0.2, **({} if IS_OLDEST_KERAS else UNIT), seed=4),
        L.RandomGaussianBlur(**UNIT, seed=5),
        L.RandomGrayscale(seed=6),
        L.RandomHue(0.2, **UNIT, seed=7),
        L.RandomInvert(0.5, **UNIT, seed=8),
        L.RandomPosterization(4, **UNIT, seed=9),
        L.RandomSaturation(0.2, **UNIT, seed=10),
        L.RandomSharpness(0.5, **UNIT, seed=11),
        L.Solarization(0.2, 0.5, **UNIT, seed=12),
    ]


def image_shapes():
    return [
        L.CenterCrop(2, 2),
        L.CutMix(seed=1),
        L.MixUp(seed=2),
        L.Mosaic(seed=3),
        L.Pipeline([L.RandomCrop(3, 3, seed=4), L.Resizing(2, 2)]),
        L.RandomErasing(**UNIT, seed=6),
        L.RandomFlip(seed=7),
        L.RandomPerspective(seed=8),
        L.RandomRotation(0.2, seed=9),
        L.RandomShear(0.2, 0.2, seed=10),
        L.RandomTranslation(0.2, 0.2, seed=11),
        L.RandomZoom(0.2, seed=12),
    ]


def image_policies():
    """In Keras itself, these draw other numbers when they are traced."""
    return [
        L.AugMix(**UNIT, num_chains=1, chain_depth=1, all_ops=False, seed=1),
        L.RandAugment(**UNIT, num_ops=1, seed=2),
        L.RandomElasticTransform(**UNIT, seed=5),
    ]


def audio():
    return [
        L.MelSpectrogram(fft_length=8, sequence_stride=4, num_mel_bins=2, sampling_rate=100, min_freq=1.0),
        lambda x: L.STFTSpectrogram(frame_length=8, frame_step=4, fft_length=8)(L.Reshape((16, 1))(x)),
        adapted(L.Discretization(num_bins=3, dtype="float32"), normal(16)),
    ]


def ids():
    def tied(x):
        embedding = L.ReversibleEmbedding(6, 2)
        return embedding(embedding(x), reverse=True)

    return [
        lambda x: L.GlobalAveragePooling1D()(L.Embedding(6, 2, mask_zero=True)(x)),
        lambda x: L.GlobalAveragePooling1D()(L.Masking()(keras.ops.cast(x, "float32")[..., None])),
        L.Identity() if IS_OLDEST_KERAS else tied,
        L.CategoryEncoding(6, "count"),
        lambda x: L.HashedCrossing(4, "one_hot")((x[:, :1], x[:, 1:2])),
        L.Hashing(4, salt=3),
        adapted(L.IntegerLookup(output_mode=TF_IDF), integers(5, 3)),
    ]


def strings():
    words = WORDS[integers(4, 1)].astype(str)
    return [
        adapted(L.StringLookup(output_mode="one_hot"), words),
        adapted(L.TextVectorization(output_mode=TF_IDF, split="character", ngrams=2), words),
    ]


IMAGES = np.random.default_rng(0).random((ROWS, 4, 4, 3), "float32")
CASES = {
    "vectors": side_by_side(normal(4), vectors, before=dense),
    "1D": side_by_side(normal(4, 2), lambda: spatial(1), before=dense),
    "2D": side_by_side(normal(4, 4, 2), lambda: spatial(2), before=dense),
    "3D": side_by_side(normal(4, 4, 4, 1), lambda: spatial(3), before=dense),
    "attention": side_by_side(normal(3, 2), attention, before=dense),
    "recurrent": side_by_side(normal(2, 2), recurrent, before=dense, batch_size=ROWS),
    "convolutional LSTMs": side_by_side(normal(16), convolutional_lstms, we_trace=False, batch_size=ROWS),
    "image colours": side_by_side(IMAGES, image_colours),
    "image shapes": side_by_side(IMAGES, image_shapes),
    "image policies": side_by_side(IMAGES, image_policies, we_trace=False, batch_size=ROWS),
    "audio": side_by_side(normal(16), audio),
    "ids": side_by_side(integers(5, 3) + np.array([1, 0, 0]), ids),
    "strings": side_by_side(WORDS[integers(4, 1)], strings),
}


@pytest.mark.parametrize("name", CASES)
def test_layers_train_as_in_keras(name):
    CASES[name].check()


def test_every_layer_of_keras_is_compared_or_explained():
    classes = filter(inspect.isclass, vars(keras.layers).values())
    known = {one.__name__ for one in classes if issubclass(one, keras.Layer)}
    compared = {type(layer).__name__ for case in CASES.values() for layer in all_layers(case.model())}
    assert known - compared == (NOT_COMPARED.keys() & known if IS_OLDEST_KERAS else NOT_COMPARED.keys())
