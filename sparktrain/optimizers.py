"""The server's optimizers, for `SparkModel(optimizer=...)`. The model's own optimizer runs on the workers.

`Adam`, `Adagrad`, `Nesterov` and `Average` merge deltas: the moves that workers made with the model's own
optimizer. Their `learning_rate` multiplies the workers' mean move, so 1.0 is plain averaging, and None
chooses for each direction, by how far the workers agree. `GradientAdam` and `GradientAdagrad` are the textbook
rules; with them, workers push raw gradients after every batch, and the model's optimizer is not used.
"""

from __future__ import annotations

from dataclasses import dataclass

from sparktrain import checks

__all__ = ["Adagrad", "Adam", "Average", "GradientAdagrad", "GradientAdam", "Nesterov"]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "learning_rate" and value is None and not isinstance(self, GradientOptimizer):
                continue
            check = checks.fraction if name in ("beta_1", "beta_2", "momentum") else checks.positive
            object.__setattr__(self, name, check(name, value))


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """As in FedAdam, moments shape each step. The step is then scaled to the size of the delta itself.

    For a mean delta `d`, the step is `g / (sqrt(v) + tau)` at the norm of `g = (1 - beta_1) d + beta_1 m`.
    `m` and `v` are running means of `d` and `d²`, and `tau` is four times the root of the tensor's mean `v`.
    """

    beta_1: float = 0.2  # Per round of all workers.
    beta_2: float = 0.99  # Per group of pushes.


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """`Adam` without `m`, and with `v` the sum of all squared deltas, as in FedAdagrad."""


@dataclass(frozen=True, kw_only=True)
class Nesterov(Optimizer):
    """Nesterov momentum on deltas, as in DiLoCo. A steady move is multiplied by `learning_rate / (1 - momentum)`."""

    momentum: float = 0.5  # Per round of all workers.


@dataclass(frozen=True, kw_only=True)
class Average(Optimizer):
    """The mean of the workers' deltas, weighted by rows, as in FedAvg. It keeps no moments."""

    learning_rate: float | None = 1.0


@dataclass(frozen=True, kw_only=True)
class GradientOptimizer(Optimizer):
    learning_rate: float = 0.001
    epsilon: float = 1e-7


@dataclass(frozen=True, kw_only=True)
class GradientAdam(GradientOptimizer):
    """`keras.optimizers.Adam`, run by the server. Needs `frequency="batch"`."""

    beta_1: float = 0.9
    beta_2: float = 0.999


@dataclass(frozen=True, kw_only=True)
class GradientAdagrad(GradientOptimizer):
    """`keras.optimizers.Adagrad`, run by the server. Needs `frequency="batch"`."""

    initial_accumulator_value: float = 0.1
