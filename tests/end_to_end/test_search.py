import gc
import os
from pathlib import Path

import optuna
import pytest
from pyspark.sql import functions as sql

from examples import flights_table, tune
from tests.support.relay import servers

pytestmark = pytest.mark.slow


def test_twenty_trials_read_no_row_again_and_leave_nothing(spark, tmp_path, private_tmp, monkeypatch):
    flights_table.write(path := str(tmp_path / "flights.parquet"), 4000)
    context, optimize = spark.sparkContext, optuna.Study.optimize
    flights = (
        spark.read.parquet(path).dropna().withColumns({"month": sql.month("date"), "weekday": sql.dayofweek("date")})
    )

    def without_the_source(study, *args, **kwargs):
        os.remove(path)
        optimize(study, *args, **kwargs)

    def left():
        gc.collect()
        # The session keeps the package's zip file, and TensorFlow removes its traced functions when the process ends.
        files = {file for folder in (private_tmp, context._temp_dir) for file in Path(folder).rglob("*")}
        return {file for file in files if file.is_file() and file.suffix not in (".zip", ".py")}, set(
            context._jsc.getPersistentRDDs()
        )

    monkeypatch.setattr(optuna.Study, "optimize", without_the_source)
    files, kept = left()
    study = tune.search(flights.withColumn("late", sql.col("arr_delay") > 15), trials=20, workers=1, steps=8)

    states = [trial.state.name for trial in study.trials]
    assert (len(states), set(states)) == (20, {"COMPLETE", "PRUNED"})
    assert study.best_value < 0.6
    assert (left()[0] - files, left()[1] - kept, servers()) == (set(), set(), [])
