"""A model, its rows, and how it is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import keras
import numpy as np
from sklearn.metrics import roc_auc_score

Split = tuple[np.ndarray, np.ndarray]
CLASSES = "sparse_categorical_crossentropy"


@dataclass(frozen=True)
class Task:
    build: Callable[[], keras.Model]
    train: Split
    test: Split
    batch_size: int
    epochs: int = 10
    measure: Literal["accuracy", "AUC", "MSE"] = "accuracy"
    xla: bool = True  # Whether that is faster on a CPU.

    def score(self, model: keras.Model) -> float:
        """On the test rows. Accuracy and AUC are in percent."""
        x = self.test[0]
        return self.score_of(np.concatenate([np.asarray(model(x[at : at + 2000])) for at in range(0, len(x), 2000)]))

    def score_of(self, outputs: np.ndarray) -> float:
        y = self.test[1]
        if not np.isfinite(outputs).all():
            return np.inf if self.measure == "MSE" else 0.0
        if self.measure == "MSE":
            return float(np.mean((outputs.reshape(y.shape) - y) ** 2))
        if self.measure == "AUC":
            return 100 * float(roc_auc_score(y, outputs.ravel()))
        classes = outputs.ravel() > 0.5 if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return 100 * float(np.mean(classes == y))

    def behind(self, score: float, baseline: float) -> float:
        """In points, or in percent of the baseline's loss. A negative number is ahead."""
        return 100 * (score / baseline - 1) if self.measure == "MSE" else baseline - score


def split(x: np.ndarray, y: np.ndarray, held_out: int) -> tuple[Split, Split]:
    """The rows to train on, and `held_out` of them, drawn at random, to test on."""
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order[held_out:]], y[order[held_out:]]), (x[order[:held_out]], y[order[:held_out]])


def warm_up_and_cosine(peak: float, steps: int, warm_share: float) -> keras.optimizers.schedules.LearningRateSchedule:
    warm = round(steps * warm_share)
    return keras.optimizers.schedules.CosineDecay(0.0, steps - warm, warmup_target=peak, warmup_steps=warm)
