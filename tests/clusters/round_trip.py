"""round_trip.py URI: use every kind of write below it."""

import sys

import numpy as np
from pyspark.ml import Pipeline, PipelineModel
from pyspark.sql import SparkSession

import sparktrain
from sparktrain.ml import KerasEstimator
from tests.support import task


def round_trip(spark, root):
    task.frame(spark).write.parquet(f"{root}/rows")
    frame, places = spark.read.parquet(f"{root}/rows"), {"output": f"{root}/m.keras", "checkpoint_dir": f"{root}/run"}
    sparktrain.SparkModel(task.classifier()).fit(frame, epochs=2, **places)
    resumed = sparktrain.SparkModel(task.classifier())
    assert resumed.fit(frame, epochs=3, **places).epoch == [0, 1, 2]
    assert resumed.report.pushes_applied == 1
    loaded = sparktrain.load(places["output"]).model
    assert task.keeps_up_with_keras(loaded)
    assert task.same_weights(loaded.get_weights(), resumed.model.get_weights())

    fitted = Pipeline(stages=[KerasEstimator(model=task.classifier(), epochs=2)]).fit(frame)
    for _ in range(2):
        fitted.write().overwrite().save(f"{root}/pipeline")
    np.testing.assert_equal(
        PipelineModel.load(f"{root}/pipeline").stages[0].model.get_weights(), fitted.stages[0].model.get_weights()
    )


def session(settings):
    """They are set once it runs, as in a notebook, so the context does not have them."""
    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    for name, value in settings.items():
        spark.conf.set(name, value)
    return spark


if __name__ == "__main__":
    round_trip(session({}), sys.argv[1])
