"""Models that override `compile`, written as Keras's guides write them. Neither can be saved and loaded."""

import keras
from keras import layers, ops


def gradients_of(loss_function, variables):
    """The loss and its gradients, on TensorFlow or PyTorch."""
    if keras.backend.backend() == "torch":
        import torch

        return (loss := loss_function()), list(torch.autograd.grad(loss, [one.value for one in variables]))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_function()
    return loss, tape.gradient(loss, variables)


def network(*widths):
    hidden = [layers.Dense(width, "tanh") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, layers.Dense(widths[-1])])


class Gan(keras.Model):
    def __init__(self, generator, discriminator, **options):
        super().__init__(**options)
        self.generator, self.discriminator = generator, discriminator
        self.seeds = keras.random.SeedGenerator(1337)
        self.built = True

    def compile(self, d_optimizer, g_optimizer, loss_function, **options):
        super().compile(**options)
        self.d_optimizer, self.g_optimizer, self.loss_function = d_optimizer, g_optimizer, loss_function
        self.d_loss, self.g_loss = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def train_step(self, real):
        real = real[0] if isinstance(real, list | tuple) else real
        noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.seeds)

        def scored(points, label):
            logits = self.discriminator(points)
            return self.loss_function(ops.full_like(logits, label), logits)

        sides = [
            (
                self.discriminator,
                self.d_optimizer,
                self.d_loss,
                lambda: scored(real, 1) + scored(self.generator(noise), 0),
            ),
            (self.generator, self.g_optimizer, self.g_loss, lambda: scored(self.generator(noise), 1)),
        ]
        for side, optimizer, tracker, loss_function in sides:
            loss, gradients = gradients_of(loss_function, side.trainable_weights)
            optimizer.apply(gradients, side.trainable_weights)
            tracker.update_state(loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


class SavableGan(Gan):
    def get_config(self):
        return keras.saving.serialize_keras_object({"generator": self.generator, "discriminator": self.discriminator})

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


def gan(kind=Gan, g_rate=0.02, **options):
    model = kind(network(2, 8, 4), network(4, 8, 1))
    optimizers = keras.optimizers.SGD(0.1, momentum=0.5), keras.optimizers.Adam(g_rate)
    model.compile(*optimizers, keras.losses.BinaryCrossentropy(from_logits=True), **options)
    return model


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def compile(self, optimizer, metrics, student_loss, distillation_loss, alpha=0.1, temperature=3):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.student_loss, self.distillation_loss = student_loss, distillation_loss
        self.alpha, self.temperature = alpha, temperature

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
        soft = [ops.softmax(logits / self.temperature) for logits in (self.teacher(x, training=False), y_pred)]
        return self.alpha * self.student_loss(y, y_pred) + (1 - self.alpha) * self.distillation_loss(*soft)

    def call(self, x):
        return self.student(x)


def distiller():
    teacher = network(4, 16, 3)
    teacher.trainable = False
    model = Distiller(network(4, 3), teacher)
    losses = keras.losses.SparseCategoricalCrossentropy(from_logits=True), keras.losses.KLDivergence()
    model.compile(keras.optimizers.SGD(0.5), [keras.metrics.SparseCategoricalAccuracy()], *losses, 0.3, 2)
    return model
