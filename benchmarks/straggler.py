"""One of four workers is three times slower: simulated time to a fixed accuracy, in each mode."""

import argparse
import math
import os

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
os.environ.setdefault("KERAS_BACKEND", "jax")

import numpy as np

from benchmarks.simulation import Simulation
from benchmarks.tasks import TASKS
from sparktrain import settings

PACES = [1.0, 1.0, 1.0, 3.0]
EPOCHS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=float, default=87.0)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    task = TASKS["mlp"]()
    simulation = Simulation(task.build, *task.train, task.batch_size)

    def run(mode: str, seed: int) -> tuple[float, float, float]:
        """When the accuracy was reached for good, when the last push came, and the final accuracy."""
        scores = []

        def watch(now, model) -> bool:
            scores.append((now, task.score(model)))
            return False

        model, _ = simulation.run(settings.training(mode=mode), PACES, EPOCHS, seed, watch)
        # Not the first time above it: that would favour the mode with more versions, by luck alone.
        last_below = max((now for now, score in scores if score < options.accuracy), default=0.0)
        return min((now for now, _ in scores if now > last_below), default=math.nan), scores[-1][0], task.score(model)

    reached = {}
    for mode in ("asynchronous", "synchronous"):
        runs = np.array([run(mode, seed) for seed in range(options.seeds)])
        reached[mode], end, final = np.median(runs, axis=0)
        print(
            f"{mode:13} stays above {options.accuracy}% from {reached[mode]:.0f} step times {runs[:, 0].round()}; "
            f"ends at {end:.0f}, with {final:.2f}%",
            flush=True,
        )
    print(f"Asynchronous is {reached['synchronous'] / reached['asynchronous']:.2f}x faster (target: 1.5x)")


if __name__ == "__main__":
    main()
