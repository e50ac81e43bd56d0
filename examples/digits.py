"""The main job at its smallest: train on scikit-learn's handwritten digits, and save the model.

pip install '.[examples]'
python examples/digits.py --output digits.keras
"""

import argparse

import keras
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sparktrain


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier on Spark.")
    parser.add_argument("--output", default="digits.keras", help="a local path or a URI such as hdfs://...")
    output = parser.parse_args().output

    # Spark's progress bar would write over the lines that fit prints.
    builder = SparkSession.builder.config("spark.ui.showConsoleProgress", "false")
    spark = builder.appName("sparktrain digits").getOrCreate()
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    train = spark.createDataFrame(zip(x.tolist(), y.tolist(), strict=True), "features array<float>, label int")

    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])
    sparktrain.SparkModel(model).fit(train, epochs=15, batch_size=32, output=output)

    _, accuracy = sparktrain.load(output).model.evaluate(x_test, y_test, verbose=0)
    print(f"Test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
