"""The first rows, which the driver looks at to learn shapes and to try a transform."""

import tracemalloc

import numpy as np
import pytest
from pyspark.ml.functions import array_to_vector

from sparktrain.data.samples import SAMPLE_BYTES, SAMPLE_ROWS
from sparktrain.spark.sources.frames import FrameSource
from sparktrain.spark.sources.pairs import RddSource

pytestmark = pytest.mark.slow

WIDTH = 100_000


def frame_samples(spark, convert=lambda column: column):
    frame = spark.range(600, numPartitions=2).selectExpr(f"array_repeat(0.5f, {WIDTH} - int(id = 90)) AS x", "id")
    frame = frame.withColumn("x", convert(frame.x))
    return FrameSource(frame, {("features", None): ["x"], ("label", None): ["id"]}).samples


def vector_samples(spark):
    return frame_samples(spark, array_to_vector)


def rdd_samples(spark):
    width = WIDTH
    rdd = spark.sparkContext.range(600, numSlices=2).map(lambda n: (np.full(width - (n == 90), 0.5), n))
    return RddSource(rdd, {"features": False, "label": False}).samples


@pytest.mark.parametrize("samples_of", [frame_samples, vector_samples, rdd_samples])
def test_a_sample_of_large_rows_is_bounded_in_bytes_and_still_shows_that_lengths_vary(spark, samples_of):
    tracemalloc.start()
    try:
        features, label = samples_of(spark)
        shapes, peak = {row.shape for row in features.rows()}, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shapes == {(WIDTH,), (WIDTH - 1,)}
    assert peak < 6 * SAMPLE_BYTES  # The first 100 rows alone take 80 MB as doubles, and 320 MB as lists.
    assert label.rows()[0] == 0
    assert samples_of is rdd_samples or len(label.rows()) == SAMPLE_ROWS
