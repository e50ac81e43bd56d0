"""Tune a model with Optuna, on rows that are read once. Trials that fall behind are pruned.

pip install '.[examples]'
python examples/flights_table.py
python examples/tune.py --data flights.parquet
"""

import argparse

import keras
import optuna
from pyspark.sql import DataFrame, SparkSession, functions

import sparktrain

NUMBERS = ["month", "weekday", "hour", "distance"]


class Pruning(keras.callbacks.Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial = trial

    def on_epoch_end(self, epoch, logs=None) -> None:
        self.trial.report(logs["val_loss"], epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def search(flights: DataFrame, trials: int, workers: int | None, steps: int) -> optuna.Study:
    train, held_out = flights.where("id % 10 > 0"), flights.where("id % 10 = 0")
    normalization = keras.layers.Normalization()
    sparktrain.adapt(normalization, train, NUMBERS)

    def model_of(units: int, rate: float) -> sparktrain.SparkModel:
        layers = [normalization, keras.layers.Dense(units, "relu"), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((len(NUMBERS),)), *layers])
        model.compile(keras.optimizers.Adam(rate), "binary_crossentropy")
        return sparktrain.SparkModel(model, features_col=NUMBERS, label_col="late", num_workers=workers)

    def objective(trial: optuna.Trial) -> float:
        model = model_of(trial.suggest_int("units", 4, 128, log=True), trial.suggest_float("rate", 1e-5, 0.1, log=True))
        options = {"epochs": 3, "steps_per_epoch": steps, "batch_size": 128, "verbose": 0}
        return model.fit(rows, validation_data=validation, callbacks=[Pruning(trial)], **options).history["val_loss"][
            -1
        ]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(3))
    any_model = model_of(1, 0.01)  # Prepared rows serve every model with the same inputs and labels.
    with any_model.prepare(train) as rows, any_model.prepare(held_out) as validation:
        study.optimize(objective, n_trials=trials)
    return study


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune a model of flight delays with Optuna.")
    parser.add_argument("--data", required=True, help="what flights_table.py has written")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--workers", type=int, help="(default: as many task slots as a fit can use)")
    parser.add_argument("--steps", type=int, default=500, help="between two chances to prune (default: 500)")
    options = parser.parse_args()

    spark = SparkSession.builder.appName("sparktrain tuning").getOrCreate()
    columns = {
        "month": functions.month("date"),
        "weekday": functions.dayofweek("date"),
        "late": functions.expr("arr_delay > 15"),
    }
    flights = spark.read.parquet(options.data).dropna(subset="arr_delay").withColumns(columns)
    study = search(flights, options.trials, options.workers, options.steps)
    pruned = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
    print(f"Best val_loss {study.best_value:.4f}, with {study.best_params}; {pruned} of {options.trials} trials pruned")


if __name__ == "__main__":
    main()
