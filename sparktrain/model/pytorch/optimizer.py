"""The user's optimizer and scheduler on a worker, whose learning rate the worker steers."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sparktrain.errors import ModelError
from sparktrain.model.pytorch import weights
from sparktrain.model.pytorch.model import TorchModel
from sparktrain.protocol.tensors import Tensors

_NUMBERS: dict[str, Any] = {"int": round, "float": float}  # A state that is no tensor has its type in its name.
_OVERRUN = 1.5  # Each worker has a short last batch, so several count more steps than a schedule was sized for.


class LocalOptimizer:
    def __init__(self, model: TorchModel, state: Tensors, *, steered: bool = False) -> None:
        self.optimizer = optimizer = model.optimizer(model.module)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ModelError(f"The optimizer function returns a {type(optimizer).__name__}, and no optimizer.")
        keys = {id(one): str(key) for key, one in enumerate(model.tensors().values())}
        self._keys = [keys.get(id(one)) for group in optimizer.param_groups for one in group["params"]]
        if None in self._keys:
            raise ModelError(
                "The optimizer has parameters that are not of the module that its function was given.\n"
                "Each worker has its own copy, so write lambda m: torch.optim.AdamW(m.parameters())."
            )
        self._load(state)
        self._scheduler, self._position = model.scheduler and model.scheduler(optimizer), 0
        self._overrun = _OVERRUN if steered else 1
        if getattr(self._scheduler, "optimizer", optimizer) is not optimizer:
            raise ModelError("The scheduler is not of the optimizer that its function was given. Use that argument.")
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ModelError("ReduceLROnPlateau needs a metric, and a scheduler here steps with each batch.")

    def step(self, position: int, factor: float) -> None:
        """With the learning rates of the scheduler's `position`, times `factor`."""
        if self._scheduler and position > self._position:
            self._catch_up(self._scheduler, position)
        groups = self.optimizer.param_groups if factor != 1 else []
        rates = [group["lr"] for group in groups]  # A scheduler may work from the last rate, so those are put back.
        for group in groups:
            group["lr"] = group["lr"] * factor
        self.optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _catch_up(self, scheduler: Any, position: int) -> None:
        """Other workers took the steps between."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                while self._position < position:
                    scheduler.step()
                    self._position += 1
            except ValueError:  # One with an end, as OneCycleLR, raises there and keeps its last rates.
                if position > self._overrun * self._position:
                    raise

    @property
    def state_bytes(self) -> int:
        return sum(4 * one.numel() if torch.is_tensor(one) else 8 for _, one in self._state())

    def read_state(self) -> Tensors:
        return {
            name: weights.to_array(value.to_dense().float()) if torch.is_tensor(value) else np.array(float(value))
            for name, value in self._state()
        }

    def _state(self) -> Iterator[tuple[str, Any]]:
        for at, state in self.optimizer.state_dict()["state"].items():
            for name, value in state.items():
                kind = "tensor" if torch.is_tensor(value) else type(value).__name__
                if kind in ("tensor", *_NUMBERS):
                    yield f"{self._keys[at]}/{kind}/{name}", value

    def _load(self, tensors: Tensors) -> None:
        positions, state = {key: at for at, key in enumerate(self._keys)}, dict[int, Any]()
        for path, value in tensors.items():
            key, kind, name = path.split("/", 2)
            if key in positions:
                own = torch.tensor(np.asarray(value)) if kind == "tensor" else _NUMBERS[kind](float(np.asarray(value)))
                state.setdefault(positions[key], {})[name] = own
        if state:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
