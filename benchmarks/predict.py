"""`predict` beside PySpark's `predict_batch_udf`: the same model, rows and session, taking turns."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions, types

import sparktrain
from benchmarks.contenders import session
from benchmarks.fit import write_parquet
from examples.fashion_mnist import build_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=3, help="of Fashion-MNIST's 60,000 rows")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path, model = f"{folder}/model.keras", build_model()
        model.save(path)
        (data := Path(folder, "data")).mkdir()
        write_parquet(data, options.copies)
        frame = session(2).read.parquet(str(data))

        def peer():
            def make():
                import keras

                # Not predict, which would set up a whole loop for each batch.
                return keras.saving.load_model(path, compile=False).predict_on_batch

            udf = predict_batch_udf(
                make, return_type=types.ArrayType(types.FloatType()), batch_size=1024, input_tensor_shapes=[[784]]
            )
            return frame.withColumn("prediction", udf("features"))

        def lengths(rows: pa.Array) -> pa.Array:
            return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), rows.value_lengths())

        contenders = {
            "sparktrain": sparktrain.SparkModel(model).predict(frame),
            "predict_batch_udf": peer(),
            # What it takes Spark to bring the rows to Python, with no model.
            "no model": frame.withColumn("prediction", functions.arrow_udf(lengths, "array<int>")("features")),
        }
        times, sums = {name: [] for name in contenders}, {}
        for _ in range(options.repeats + 1):  # The first turn starts the workers and loads the model.
            for name, result in contenders.items():
                started = time.perf_counter()
                sums[name] = result.agg(functions.sum(functions.col("prediction")[0])).first()[0]
                times[name].append(time.perf_counter() - started)

    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:18} {options.copies * 60_000 / seconds:8.0f} rows/s, sum of first outputs {sums[name]:.2f}")
    print(f"sparktrain is {medians['predict_batch_udf'] / medians['sparktrain']:.2f}x as fast")


if __name__ == "__main__":
    main()
