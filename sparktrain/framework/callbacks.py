"""A fit's callbacks: how the driver calls them, and what a checkpoint keeps of them."""

from __future__ import annotations

import json
import numbers
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from sparktrain.embeddings.contents import Contents
from sparktrain.protocol.tensors import Tensors, prefixed, under
from sparktrain.settings import Schedule
from sparktrain.state.history import Logs
from sparktrain.state.snapshot import Snapshot

Validate = Callable[[], Logs]  # The model's metrics on the validation rows.


@dataclass(frozen=True)
class Best:
    """The weights that an EarlyStopping would restore, and the tables of the same epoch."""

    weights: list[np.ndarray]
    tables: Mapping[str, Contents]


@dataclass(frozen=True)
class CallbackState:
    """As of the end of `epoch`. Nothing in it is ever written to, so another thread may encode it."""

    epoch: int
    history: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # With what validation and callbacks added.
    learning_rate: float | None = None  # If a callback has had a say in it.
    counters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By callback, as is `best`.
    best: Mapping[str, Best] = field(default_factory=dict)
    assigned: Tensors = field(default_factory=dict)  # The weights that callbacks set and training does not.

    def to_tensors(self) -> Tensors:
        """Weights and tables are not copied."""
        fields = {
            "epoch": self.epoch,
            "history": self.history,
            "learning_rate": self.learning_rate,
            "counters": self.counters,
            "best": {key: {table: one.seed for table, one in best.tables.items()} for key, best in self.best.items()},
        }
        text = json.dumps(fields, default=lambda value: np.asarray(value).tolist())
        tensors = {"json": np.frombuffer(text.encode(), np.uint8)} | prefixed("assigned", self.assigned)
        for number, best in enumerate(self.best.values()):
            for position, weight in enumerate(best.weights):
                tensors[f"best/{number}/weights/{position}"] = np.asarray(weight, order="C")
            for table, contents in best.tables.items():
                tensors |= prefixed(f"best/{number}/tables/{table}", contents.without_slots().tensors)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> CallbackState:
        fields, best = json.loads(tensors["json"].tobytes()), {}
        for number, (key, seeds) in enumerate(fields["best"].items()):
            own = under(f"best/{number}", tensors)
            weights = under("weights", own)
            tables = {table: Contents.of(seed, under(f"tables/{table}", own)) for table, seed in seeds.items()}
            best[key] = Best([weights[str(position)] for position in range(len(weights))], tables)
        history = {
            int(epoch): {name: np.array(value) if isinstance(value, list) else value for name, value in logs.items()}
            for epoch, logs in fields["history"].items()
        }
        return cls(
            fields["epoch"], history, fields["learning_rate"], fields["counters"], best, under("assigned", tensors)
        )


class Callbacks(Protocol):
    """The callbacks of a fit, checked, and what they need of its run."""

    items: Sequence[Any]
    validated: Container[int]  # The epochs after which the model is validated, from 1.
    own_names: str  # Of those that may do anything to the model, joined by "or". Empty if there are none.
    may_steer: bool
    sets_rate: bool
    saves_model: bool
    keeps_best: bool

    def paths(self) -> list[tuple[str, str]]:
        """Each callback that is known to write files: its name, and the path."""


class CallbackRunner:
    """Hooks have Keras's names, and a callback may lack any. `done` and `epoch` count from the run's start."""

    # The attributes in which each kind of callback counts its patience. Its `on_train_begin` resets them.
    counters: ClassVar[Mapping[type, Sequence[str]]] = {}

    def __init__(self, model: Any, callbacks: Callbacks, schedule: Schedule) -> None:
        self._model, self._items, self._schedule = model, callbacks.items, schedule
        for item in self._items:
            _call(item, "set_params", schedule.keras_params)
            _call(item, "set_model", model)
        self._logs: dict[str, Any] = {}
        self._stateful = _by_key(self._items, self.counters)
        self._best: dict[str, Best] = {}  # By the keys of `_stateful`.
        self.stopped_by: str | None = None  # The name of the callback that has stopped the run.

    @property
    def stopped(self) -> bool:
        return bool(self._model.stop_training)

    def rate(self) -> float:
        """The learning rate that a callback may set. A schedule does not change it."""
        return 0.0

    def begin(self, done: int) -> None:
        self._model.stop_training = False
        self._call_all("on_train_begin", done, {})

    def recall(self, state: CallbackState) -> None:
        """Give the callbacks back what `begin` has reset."""
        self._logs = dict(state.history.get(state.epoch, {}))
        for key, item in self._stateful.items():
            if getattr(item, "restore_best_weights", False):
                if key not in state.best:  # A best value without its weights would pass other weights off as the best.
                    continue
                self._best[key], item.best_weights = state.best[key], state.best[key].weights
            vars(item).update(state.counters.get(key, {}))

    def begin_epoch(self, done: int) -> None:
        self._call_all("on_epoch_begin", done, {}, self._schedule.initial_epoch + done)

    def validate(self, epoch: int, validate: Validate) -> Logs:
        self._call_all("on_test_begin", epoch, {})
        self._call_all("on_test_end", epoch, dict(found := validate()))
        return found

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        """What a callback adds to `logs` stays there."""
        self._logs = logs
        self._call_all("on_epoch_end", epoch, logs, self._schedule.initial_epoch + epoch - 1)

    def state_after(self, epoch: int, earlier: CallbackState, merged: Snapshot) -> CallbackState:
        """The history, the counters and the best weights after `end_epoch`, also if that has raised."""
        counters = {}
        for key, item in self._stateful.items():
            best = getattr(item, "best_weights", None)
            if best is not None and (key not in self._best or best is not self._best[key].weights):
                self._best[key] = Best(best, merged.tables)
            names = next(names for kind, names in self.counters.items() if isinstance(item, kind))
            counters[key] = {name: getattr(item, name) for name in names if hasattr(item, name)}
        history = {**earlier.history, epoch: self._numbers(self._logs)}
        return CallbackState(epoch, history, counters=counters, best=dict(self._best))

    def end(self) -> None:
        """EarlyStopping itself restores only the weights. A later callback must find the tables of the same epoch."""
        bests = {id(self._stateful[key]): best for key, best in self._best.items()}
        for item in self._items:
            if id(item) in bests:
                self._restore_tables(bests[id(item)])
            _call(item, "on_train_end", dict(self._logs))

    def restore_best(self) -> None:
        """What `end` does to the weights, for a fit that an error keeps from getting there."""
        for best in self._best.values():
            self._model.set_weights(best.weights)
            self._restore_tables(best)

    def _call_all(self, hook: str, done: int, logs: Logs, *epoch: int) -> None:
        for item in self._items:
            # After the last epoch, no change needs to reach the workers.
            with self._watching(item, done) if done < self._schedule.epochs else nullcontext():
                self._call_one(item, hook, logs, *epoch)
                self.stopped_by = (self.stopped_by or type(item).__name__) if self.stopped else None

    # For a framework to override

    def _call_one(self, item: Any, hook: str, logs: Logs, *epoch: int) -> None:
        _call(item, hook, *epoch, logs)

    def _watching(self, item: Any, done: int) -> AbstractContextManager[None]:
        """Raises SettingError if the callback makes a change that cannot reach the workers."""
        return nullcontext()

    def _restore_tables(self, best: Best) -> None:
        pass

    def _numbers(self, logs: Mapping[str, Any]) -> Logs:
        """A callback may log anything, and a checkpoint keeps numbers and arrays of them."""
        found: Logs = {}
        for name, value in logs.items():
            if isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and hasattr(value, "__float__")):
                found[name] = float(value)
            elif isinstance(value, np.ndarray) and value.size and value.dtype.kind in "iuf":
                found[name] = value.copy()
        return found


def _call(item: Any, hook: str, *arguments: Any) -> None:
    if hasattr(item, hook):
        getattr(item, hook)(*arguments)


def _by_key(items: Iterable[Any], kinds: Iterable[type]) -> dict[str, Any]:
    """The callbacks of those `kinds`, by a key that holds in a later call with other callbacks around them."""
    found, seen = {}, Counter[str]()
    for item in items:
        for kind in (one for one in kinds if isinstance(item, one)):
            name = f"{kind.__name__} {item.monitor}"
            found[f"{name} {seen[name]}"] = item
            seen[name] += 1
    return found
