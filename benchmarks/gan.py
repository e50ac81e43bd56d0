"""A GAN on a ring of 8 Gaussians, trained by Keras and by workers on real Spark with the defaults.

A generated point is good within 3 standard deviations of a centre. A mode is covered if it has 2% of all points.
"""

import argparse
import os
import sys

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")

import keras
import numpy as np
import tensorflow as tf

import sparktrain
from benchmarks.contenders import session

MODES, SPREAD, NOISE, ROWS, BATCH = 8, 0.1, 8, 25_600, 128
ANGLES = 2 * np.pi * np.arange(MODES) / MODES
CENTRES = 2 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


class Gan(keras.Model):
    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator, self.built = generator, discriminator, True

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def train_step(self, real):
        noise = tf.random.normal((tf.shape(real)[0], NOISE))
        with tf.GradientTape() as tape:
            fake = self.discriminator(self.generator(noise))
            d_loss = tf.reduce_mean(tf.nn.softplus(-self.discriminator(real)) + tf.nn.softplus(fake))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.discriminator(self.generator(noise))))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


def build() -> Gan:
    def network(inputs: int, outputs: int) -> keras.Model:
        hidden = [keras.layers.Dense(64, "leaky_relu") for _ in range(3)]
        return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])

    model = Gan(network(NOISE, 2), network(2, 1))
    model.compile(keras.optimizers.Adam(1e-3, beta_1=0.5), keras.optimizers.Adam(1e-3, beta_1=0.5))
    return model


def coverage(model: Gan) -> str:
    points = model.generator(np.random.default_rng(0).normal(size=(4000, NOISE))).numpy()
    distances = np.linalg.norm(points[:, None] - CENTRES, axis=2)
    shares = (distances < 3 * SPREAD).mean(axis=0)
    return f"{np.sum(shares >= 0.02)} modes, {shares.sum():.0%} good"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    spark, fit = session(options.workers), {"epochs": options.epochs, "batch_size": BATCH, "verbose": 0}
    for seed in options.seeds:
        rng = np.random.default_rng(seed)
        x = rng.normal(CENTRES[rng.integers(MODES, size=ROWS)], SPREAD).astype("float32")
        keras.utils.set_random_seed(seed)
        (theirs := build()).fit(x, **fit)
        keras.utils.set_random_seed(seed)
        ours = sparktrain.SparkModel(build, num_workers=options.workers, label_col=None, seed=seed)
        ours.fit(spark.createDataFrame(zip(x.tolist(), strict=True), "features array<float>"), **fit)
        print(f"Seed {seed}: Keras {coverage(theirs)}; sparktrain {coverage(ours.model)}", flush=True)


if __name__ == "__main__":
    main()
