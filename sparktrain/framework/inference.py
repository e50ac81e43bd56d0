"""A model as rows see it: which tensors it takes, what it predicts, and how it scores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sparktrain.data.arrays import Several
from sparktrain.data.feeding import Transform
from sparktrain.data.samples import Sample
from sparktrain.data.signature import Signature

Group = tuple[np.ndarray, list[np.ndarray]]  # Which rows, and each output for them.
Pieces = Callable[[], Iterable[np.ndarray]]  # Reads packed rows, anew with each call.


@dataclass(frozen=True)
class Spec:
    """An input or an output of a model."""

    name: str
    shape: tuple[Any, ...]  # Of one row.
    dtype: str


@dataclass(frozen=True)
class Specs:
    items: tuple[Spec, ...]
    nest: Any  # The model's dict or list with each tensor's position in it, or 0 for a bare tensor.

    @property
    def names(self) -> list[str]:
        return [spec.name for spec in self.items]


@dataclass(frozen=True)
class Tally:
    """The state of a model's metrics. Those of rows that were scored apart add up."""

    rows: int
    states: list[np.ndarray]  # What the rows have added to each of the metrics' variables.
    sums: dict[str, np.ndarray]  # What the steps returned, times the rows: for values that no Metric holds.
    held: frozenset[str]  # The others: what the steps returned is the result of the Metric of that name.
    example: list[Any]  # To build another copy's metrics with: per fed field a row, or if it is large a shape.

    def __add__(self, other: Tally) -> Tally:
        states = [mine + theirs for mine, theirs in zip(self.states, other.states, strict=True)]
        sums = {name: value + other.sums[name] for name, value in self.sums.items()}
        return Tally(self.rows + other.rows, states, sums, self.held & other.held, self.example)


class Scorer(Protocol):
    def whole_result(self, pieces: Pieces) -> dict[str, Any]:
        """The loss and the metrics on all rows."""

    def validator(self, pieces: Pieces) -> Callable[[], dict[str, Any]]:
        """`whole_result` for later. It is tried now, so that a fault does not wait for the first epoch's end."""

    def require_additive(self, records: np.ndarray) -> None:
        """Raises ModelError if the tallies of a metric do not add up."""

    def tally(self, records: np.ndarray) -> Tally: ...

    def result(self, tally: Tally) -> dict[str, Any]: ...

    def build_metrics(self) -> None:
        """A callback asks the model's metrics whether more is better, and those may come into being at first use."""
        return None


class Inference(Protocol):
    transform: Transform | None

    @property
    def preprocesses(self) -> bool:
        """Whether the model has a preprocessor, which takes raw rows and may make the labels."""

    @property
    def is_stateful(self) -> bool: ...

    def several(self) -> Several: ...

    def specs_of(self, kind: str) -> Sequence[Spec]:
        """The tensors that the rows' "features" or "label" go to as they are, if the model declares those."""
        return []

    def signature(self, samples: Sequence[Sample], class_weight: Mapping[int, float] | None = None) -> Signature:
        """The tensors of a row, for training and scoring. A model that is not built yet is built."""

    def prediction_signature(self, samples: Sequence[Sample]) -> tuple[Signature, Specs]:
        """The features of a row, and the model's outputs."""

    def predict(self, signature: Signature, records: np.ndarray, batch_size: int | None) -> Iterator[Group]: ...

    def scorer(self, signature: Signature, batch_size: int | None = None) -> Scorer: ...

    def as_list(self, results: dict[str, Any]) -> Any:
        """The results of one of this model's scorers, in the order of its metrics."""

    def read_states(self) -> list[np.ndarray]:
        """What stateful layers carry from batch to batch."""
        return []

    def write_states(self, states: Sequence[np.ndarray]) -> None:
        return None

    def new_entropy(self) -> list[int] | None:
        """Numbers that set one prediction's random draws apart from any other's. None if no layer draws any."""
        return None

    def reseed(self, rng: np.random.Generator) -> None:
        """Seed the random layers, as for a dropout that is on in prediction."""
        return None
