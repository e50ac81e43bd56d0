"""A worker's side of a model: the form in which the model is sent, and the copy that trains."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sparktrain.data.feeding import Feeder, Transform
from sparktrain.data.signature import Signature
from sparktrain.embeddings.contents import Contents, Table
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Training

if TYPE_CHECKING:
    from sparktrain.framework.inference import Inference

Feed = Callable[[int], list[np.ndarray]]  # Takes that many of the next rows, as one contiguous array per field.
SURPLUS = "surplus"  # In an optimizer's state: by how many its updates exceed the steps, as a GAN's critic's may.


def deltas_since(base: Tensors, tensors: Tensors, some: Iterable[Weight]) -> Tensors:
    """`tensors`, in which `some` have been turned into their difference from `base`."""
    with np.errstate(all="ignore"):
        for weight in some:
            tensors[weight.key] -= base[weight.key]
    return tensors


def blended(weight: Weight, merged: Any, marked: Any, now: Any, ops: Any) -> Any:
    """`merged` plus the move from `marked` to `now`. They are a framework's tensors, and `ops` has its functions."""
    result = now - marked + merged  # In this order, so that what has not moved is exactly the server's.
    return ops.maximum(result, ops.minimum(now, merged)) if weight.role == "variance" else result


@dataclass(frozen=True, kw_only=True)
class PackedModel:
    """A model that can be pickled. Unpickling it imports its framework, so a task must choose its device first."""

    layout: Layout
    custom_objects: dict[str, Any]  # The user's code.
    transform: Transform | None
    tables: dict[str, Contents] = field(default_factory=dict)  # A worker that trains needs none of these.

    def bare(self) -> PackedModel:
        """The model without what is sent apart from it: the user's code, and the tables."""
        return replace(self, custom_objects={}, transform=None, tables={})

    def digest(self) -> bytes:
        """A bare model's hash, which is the same for as long as the model does not change."""
        raise NotImplementedError

    def trainer(self, signature: Signature, training: Training, batch_size: int, seed: int) -> Trainer:
        raise NotImplementedError

    def open(self, *, compiled: bool = True) -> Inference:
        """A copy of the model that predicts, and if it is `compiled` also scores."""
        raise NotImplementedError


class Steps(Protocol):
    """Runs training steps."""

    done: int  # Steps so far. Another thread reads this as a sign of life.
    latest_loss: float | None
    xla: bool

    def train(self, feed: Feed, rows: int) -> dict[str, float]:
        """Train on the next `rows` rows. Returns the metrics since they were last reset."""

    def chunks(self, feed: Feed, rows: int) -> Iterator[list[np.ndarray]]:
        """The next `rows` rows as the model is fed them, in pieces of whole batches."""

    def train_on(self, chunks: Iterable[list[np.ndarray]], rows: int) -> dict[str, float]:
        """As `train`, on the result of `chunks`, or on whole batches of that."""


class Caches(Protocol):
    """The vectors that a trainer holds of the embedding tables: those of one window of batches."""

    tables: Sequence[Table]

    def ids_in(self, chunks: Sequence[list[np.ndarray]]) -> Tensors:
        """For each table, every id that the model will look up in it, with repeats."""

    def load(self, ids: Tensors, fetched: Tensors, share: float) -> None:
        """`fetched` is the server's reply for `ids`, which are those of `share` of a whole window."""

    def require_all_found(self) -> None: ...

    def read(self, key: str) -> Tensors:
        """A trainable table's vectors with their optimizer state, or their gradients in place of the vectors."""

    def metrics_restored(self) -> AbstractContextManager[Any]:
        """For a look at the loss in mid-round."""


class Trainer(Protocol):
    """A worker's copy of the model, with its own optimizers."""

    layout: Layout
    feeder: Feeder
    steps: Steps
    caches: Caches | None  # If the model has embedding tables.
    started: bool
    version: int  # Of the weights that its last round began with.
    sharing_with: int  # The workers that its moving statistics are set for.

    # Weights

    def load(self, tensors: Tensors) -> None: ...

    def read(self) -> Tensors: ...

    def update_since(self, base: Tensors) -> Tensors:
        """What to push: deltas or gradients for trainable weights, deltas for counters, and values for statistics."""

    def mark(self) -> None:
        """Keep a copy of the weights on the device, until the next `blend` or `load`."""

    def blend(self, tensors: Tensors) -> None:
        """Load the server's weights, with the move since `mark` on top. Nothing leaves the device."""

    def share_with(self, workers: int) -> None:
        """Each of N workers sees 1/N of the batches, so make the moving statistics move N times as fast."""

    # Optimizers

    def start(self, step: int, total_steps: int, state: Tensors, *, steered: bool = False) -> None:
        """Give the model new optimizers with this `state`, as at the start of training or after a failed round.

        Once the run has been `steered`, a schedule is followed through `set_rate`, and not by the optimizer itself.
        """

    @property
    def state_bytes(self) -> int: ...

    def read_state(self, *, final: bool) -> Tensors:
        """The optimizers' state. The `final` one also has any frozen weights that have changed after all."""

    def follow_weights(self) -> None:
        """Fit the optimizers' state to the merged weights, once a round's weights and learning rate are set."""

    def scales_rate(self, *, set_by_callback: bool) -> bool:
        """Whether the learning rate is to rise with the number of workers."""

    def replace_own_rate(self, rate: float) -> None:
        """Give the main optimizer the learning rate that a callback has set."""

    def set_rate(self, position: float, factor: float, steps: int, stride: float = 1.0) -> int:
        """Multiply the model's own learning rates for the next steps. Returns for how many of `steps` that holds.

        A schedule is at `position`, and goes on by `stride` with each step.
        """

    # Metrics

    def reset_metrics(self) -> None: ...

    def read_metrics(self, logs: Mapping[str, float]) -> Tensors:
        """The metrics' sums over a round whose last step gave `logs`. It may reset the metrics."""

    def loss(self, batch: list[np.ndarray]) -> float | None:
        """The loss of a fed batch in inference mode, or None for a model that can train but not be evaluated."""
