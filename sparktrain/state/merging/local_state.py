"""The state of the workers' own optimizers, which they send now and then. The server keeps only the latest mean."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sparktrain.protocol.messages import LocalState, Refusal
from sparktrain.protocol.tensors import Keep, Tensors
from sparktrain.state.merging.guards import widen


class MeanState:
    """A new mean begins when a worker sends again, and when the first sends its final state."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors  # Replaced, and never written to.
        self._senders: set[str] = set()
        self._steps: dict[str, int] = {}  # Behind each tensor.
        self._final = False
        self._new_keep: Callable[[], Keep] = lambda: lambda _name, tensor: tensor

    def keep_by(self, new_keep: Callable[[], Keep]) -> None:
        """From now on, a `Keep` of its own holds each mean's tensors."""
        self._new_keep, keep = new_keep, new_keep()
        self.tensors = {name: keep(name, tensor) for name, tensor in self.tensors.items()}

    def add(self, sent: LocalState, tensors: Tensors) -> None:
        """The new mean is built in the memory of `tensors`, or one tensor at a time if those are `Streamed`."""
        for name, tensor in zip(tensors, map(np.asarray, tensors.values()), strict=True):
            if tensor.size and not (math.isfinite(tensor.min()) and math.isfinite(tensor.max())):
                raise Refusal("not_finite", f"the state {name[:80]!r} holds NaN or infinity")
        if sent.worker in self._senders and sent.final and self._final:
            return
        if not self._senders or sent.worker in self._senders or sent.final > self._final:
            self._senders, self._steps, self._final, self.tensors = set(), {}, sent.final, {}
        self._senders.add(sent.worker)
        keep = self._new_keep()
        for name, tensor in tensors.items():
            self._steps[name] = steps = self._steps.get(name, 0) + max(sent.steps, 1)
            if (old := self.tensors.get(name)) is not None and old.shape == tensor.shape:
                new, share = widen(np.asarray(tensor)), max(sent.steps, 1) / steps
                new *= share
                new += np.multiply(widen(np.asarray(old)), 1 - share)
                tensors[name] = keep(name, new.astype(tensor.dtype, copy=False).reshape(tensor.shape))
        self.tensors = self.tensors | tensors
