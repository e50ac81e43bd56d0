"""The merge rules. The method is local SGD with a server optimizer, as in FedAdam and DiLoCo.

Workers train with the model's own optimizer and push their move, delta. The server then sets x = x + eta * direction.
The symbols are those of Reddi et al., "Adaptive Federated Optimization", whose rounds are synchronous. Here delta is
the mean of a group of pushes, which counts for its `share` of a round.

To add a rule, put its options in `optimizers.py`, and register a subclass of `DeltaRule` for them; or of `Rule`,
if workers are to push raw gradients.

A rule reads the old slots and writes new ones, so throwing its result away is free; unless it `cannot_overflow`, and
is told to work `in_place`. The slots' names are stored in checkpoints. Arrays are worked on in pieces that stay in the
CPU's cache, which is two to three times faster than whole-array NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparktrain import optimizers
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.flattening import flatten
from sparktrain.state.merging.guards import square

Shape = tuple[int, ...]

PIECE = 32_768
TAME_NORM = 1e6
OFFSET = 4.0  # FedAdam's tau, in units of the root of the mean of v. So large, it keeps the shaping gentle.
# Moments of weights that no longer move decay into denormal numbers, which many CPUs handle 100 times slower.
FLUSH_EVERY, FLUSH_BELOW = 16, 1e-25


@dataclass(frozen=True)
class Step:
    share: float  # The part of a round of all workers that this update stands for.
    pushes: int = 1  # That it is the mean of.
    gain: float = 1.0  # By which that mean may be lengthened. Each tensor has its own.
    last: bool = False  # No moments and no gain, as when no later push could correct an overshoot.
    in_place: bool = False  # Nothing else refers to the slots, and the merge cannot fail, so they may be overwritten.


class Rule:
    moments: dict[str, float]  # The slots that have a value for each weight, with their initial values.
    cannot_overflow = False  # As long as the weights, the slots and the push all have norms below TAME_NORM.

    def update(
        self, x: np.ndarray, pushed: np.ndarray, slots: Tensors, step: Step, shape: Shape = ()
    ) -> tuple[float, float, Tensors]:
        """Turn `pushed` into the new weights, in place. It and `x` are a tensor of `shape`, flat, float32 or float64.

        Returns the squared norms of the new weights and of their move, and the new slots. The first is not finite if
        any result is not.
        """
        with np.errstate(all="ignore"):
            eta, slots = self.direction(pushed, slots, step, shape)
            total = moved = 0.0
            for old, new, _ in _pieces(x, pushed):
                new *= eta
                moved += float(np.dot(new, new))
                new += old
                total += float(np.dot(new, new))
        return total, moved, slots

    def direction(self, pushed: np.ndarray, slots: Tensors, step: Step, shape: Shape) -> tuple[float, Tensors]:
        """Turn `pushed` into the direction, in place. Returns eta, which is NaN on an overflow, and the new slots."""
        raise NotImplementedError

    def _old_and_new(self, slots: Tensors, like: np.ndarray, *, in_place: bool = False) -> tuple[Tensors, Tensors]:
        """The moments so far, and arrays for the next ones."""
        old = {name: slots[name] if name in slots else np.full_like(like, fill) for name, fill in self.moments.items()}
        return old, old if in_place else {name: np.empty_like(like) for name in old}


@functools.singledispatch
def rule_for(options: optimizers.Optimizer) -> Rule:
    raise NotImplementedError(f"No rule is registered for {options}.")


@rule_for.register(optimizers.Average)
class DeltaRule(Rule):
    """FedAvg: the direction is delta. A subclass preconditions it, and inherits the rate and the gain."""

    def __init__(self, options: optimizers.Optimizer) -> None:
        self.rate, self.default_rate, self.moments = options.learning_rate, 1.0, {}

    def direction(self, pushed: np.ndarray, slots: Tensors, step: Step, shape: Shape) -> tuple[float, Tensors]:
        if step.last or not pushed.size:
            return step.share * min(self.rate or 1.0, 1.0), slots
        steps = _scalar(slots, "steps") + 1
        scale, slots = self.precondition(pushed, slots, step)
        if not math.isnan(scale):
            _flush_denormals(steps, {name: slots[name] for name in self.moments})
        if self.rate is None and step.pushes > 1:
            flatten(pushed, shape, step.gain, most=step.pushes)
        return scale * step.share * (self.rate or self.default_rate), {**slots, "steps": np.array(steps)}

    def precondition(self, delta: np.ndarray, slots: Tensors, step: Step) -> tuple[float, Tensors]:
        """Change `delta` in place. Returns a factor for it, which is NaN on an overflow, and the new slots."""
        return 1.0, slots


@rule_for.register(optimizers.Adam)
class FedAdam(DeltaRule):
    """g = (1 - beta_1) delta + beta_1 m. The direction is g / (sqrt(v) + tau), scaled back to the norm of g.

    The paper has neither delta's own part in g nor the scaling, which spares the user a server learning rate.
    m and v are kept as decayed sums, not means. `mass` turns m into a mean; the scale of v cancels.
    """

    def __init__(self, options: optimizers.Adam) -> None:
        super().__init__(options)
        self.betas = options.beta_1, options.beta_2
        self.moments = {"v": 0.0, "m": 0.0} if options.beta_1 else {"v": 0.0}
        self.cannot_overflow = options.beta_1 <= 0.999 and (self.rate or 1) <= 100

    def precondition(self, delta: np.ndarray, slots: Tensors, step: Step) -> tuple[float, Tensors]:
        beta_1, beta_2 = self.betas
        decay = beta_1**step.share
        mass, v_sum = decay * _scalar(slots, "mass") + 1, beta_2 * _scalar(slots, "v_sum") + square(delta)
        tau = max(OFFSET * math.sqrt(v_sum / delta.size), 1e-20)
        old, new = self._old_and_new(slots, delta, in_place=step.in_place)
        before = after = 0.0  # The squared norms of g and of the direction.
        first_moments = (old["m"], new["m"]) if beta_1 else (delta, delta)
        for g, v_old, v, m_old, m, spare in _pieces(delta, old["v"], new["v"], *first_moments):
            np.multiply(v_old, beta_2, out=v)
            v += np.square(g, out=spare)
            if beta_1:
                np.multiply(m_old, decay, out=m)
                m += g
                g += np.multiply(m, beta_1 / (1 - beta_1) / mass, out=spare)
            before += float(np.dot(g, g))
            np.sqrt(v, out=spare)
            spare += tau
            if not (step.in_place or math.isfinite(spare.max())):
                return math.nan, slots
            g /= spare
            after += float(np.dot(g, g))
        scale = (1 - beta_1) * math.sqrt(before / after) if after else 0.0
        return scale, {**new, "mass": np.array(mass), "v_sum": np.array(v_sum)}


@rule_for.register(optimizers.Adagrad)
class FedAdagrad(FedAdam):
    """FedAdam with no m, and with v = v + delta^2."""

    def __init__(self, options: optimizers.Adagrad) -> None:
        DeltaRule.__init__(self, options)
        self.betas, self.moments = (0.0, 1.0), {"v": 0.0}
        self.cannot_overflow = (self.rate or 1) <= 100


@rule_for.register(optimizers.Nesterov)
class OuterNesterov(DeltaRule):
    """DiLoCo's: m = mu m + delta, and the direction is delta + mu m. A round's decay is spread over its groups."""

    def __init__(self, options: optimizers.Nesterov) -> None:
        super().__init__(options)
        self.mu, self.default_rate, self.moments = options.momentum, 1 - options.momentum, {"m": 0.0}

    def precondition(self, delta: np.ndarray, slots: Tensors, step: Step) -> tuple[float, Tensors]:
        mu, decay = self.mu, self.mu**step.share
        old, new = self._old_and_new(slots, delta)
        for g, m_old, m, spare in _pieces(delta, old["m"], new["m"]):
            np.multiply(m_old, decay, out=m)
            m += np.multiply(g, (1 - decay) / (1 - mu), out=spare)
            g += np.multiply(m, mu, out=spare)
        return 1.0, new


@rule_for.register(optimizers.GradientAdam)
class KerasAdam(Rule):
    """On a raw gradient g: m and v are running means of g and g^2, and the direction is m / (sqrt(v) + epsilon)."""

    def __init__(self, options: optimizers.GradientAdam) -> None:
        self.options, self.moments = options, {"m": 0.0, "v": 0.0}

    def direction(self, pushed: np.ndarray, slots: Tensors, step: Step, shape: Shape) -> tuple[float, Tensors]:
        beta_1, beta_2, t = self.options.beta_1, self.options.beta_2, _scalar(slots, "steps") + 1
        old, new = self._old_and_new(slots, pushed)
        for g, m_old, m, v_old, v, spare in _pieces(pushed, old["m"], new["m"], old["v"], new["v"]):
            np.multiply(m_old, beta_1, out=m)
            m += np.multiply(g, 1 - beta_1, out=spare)
            np.multiply(v_old, beta_2, out=v)
            v += np.multiply(np.square(g, out=spare), 1 - beta_2, out=spare)
            np.add(np.sqrt(v, out=spare), self.options.epsilon, out=spare)
            if not math.isfinite(spare.max()):
                return math.nan, slots
            np.divide(m, spare, out=g)
        _flush_denormals(t, new)
        correction = math.sqrt(1 - beta_2**t) / (1 - beta_1**t)
        return -self.options.learning_rate * correction, {**new, "steps": np.array(t)}


@rule_for.register(optimizers.GradientAdagrad)
class KerasAdagrad(Rule):
    """On a raw gradient g: v = v + g^2, and the direction is g / sqrt(v + epsilon)."""

    def __init__(self, options: optimizers.GradientAdagrad) -> None:
        self.options, self.moments = options, {"v": options.initial_accumulator_value}

    def direction(self, pushed: np.ndarray, slots: Tensors, step: Step, shape: Shape) -> tuple[float, Tensors]:
        old, new = self._old_and_new(slots, pushed)
        for g, v_old, v, spare in _pieces(pushed, old["v"], new["v"]):
            np.add(v_old, np.square(g, out=spare), out=v)
            np.add(v, self.options.epsilon, out=spare)
            if not math.isfinite(spare.max()):
                return math.nan, slots
            g /= np.sqrt(spare, out=spare)
        return -self.options.learning_rate, new


def _pieces(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The same piece of each array, and a scratch array of that length."""
    spare = np.empty(min(PIECE, arrays[0].size), arrays[0].dtype)
    for start in range(0, arrays[0].size, PIECE):
        pieces = [array[start : start + PIECE] for array in arrays]
        yield [*pieces, spare[: pieces[0].size]]


def _scalar(slots: Tensors, name: str) -> float:
    return float(slots.get(name, 0.0))


def _flush_denormals(steps: float, moments: Tensors) -> None:
    if steps % FLUSH_EVERY == 0:
        for moment in moments.values():
            for piece, spare in _pieces(moment):
                piece *= np.abs(piece, out=spare) >= FLUSH_BELOW
