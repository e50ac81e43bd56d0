"""The arithmetic of the server's optimizers, one tensor at a time.

A rule reads the old slots and writes new ones, so throwing its result away is free. It may overwrite the
pushed array, whose memory becomes the new weights. Arrays are worked on in pieces that stay in the CPU's
cache, which is two to three times faster than whole-array NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sparktrain import optimizers
from sparktrain.protocol.tensors import Tensors
from sparktrain.state import gain
from sparktrain.state.guards import square

PIECE = 32_768
STATISTIC_GAIN = 2.2
OFFSET = 4.0  # Added to the root of the second moment, in units of its mean, so that shaping stays gentle.
# Moments of weights that no longer move decay into denormal numbers, which many CPUs handle 100 times slower.
FLUSH_EVERY, FLUSH_BELOW = 16, 1e-25


@dataclass(frozen=True)
class Step:
    share: float  # The part of a round of all workers that this update stands for.
    workers: int
    damping: float = 1.0  # Below 1 for an unusually stale push.
    last: bool = False  # It is applied as it is: no later update from this worker will correct an overshoot.
    whole_round: bool = False  # It is the mean of a synchronous round, not one worker's push.
    recent_share: float | None = None  # Like `share`, but only among the workers that have pushed lately.

    @property
    def crowd(self) -> float:
        """The workers by share, not by count: one that holds most of the rows has nobody to average its noise away."""
        return self.workers if self.whole_round else min(self.workers, 1 / self.share)

    @property
    def blend(self) -> float:
        """How far a moving statistic goes to the pushed value. It must keep up with weights that have a gain."""
        share = self.recent_share or self.share
        crowd = self.crowd if self.whole_round else min(self.workers, 1 / share)
        return min(1.0, share * min(STATISTIC_GAIN, crowd**0.37)) * self.damping


def update(
    optimizer: optimizers.Optimizer,
    weight: np.ndarray,
    pushed: np.ndarray,
    slots: Tensors,
    step: Step,
    shape: tuple[int, ...] = (),
) -> tuple[float, float, Tensors]:
    """Turn `pushed` into the new weights, in place. Both are flat, of a tensor of `shape`, and float32 or float64.

    Returns the squared norms of the new weights and of the step, and the new slots. The first is not finite if
    any result is not.
    """
    with np.errstate(all="ignore"):
        scale, slots = _direction(optimizer, pushed, slots, step, shape)
        total = moved = 0.0
        for old, new, _ in _pieces(weight, pushed):
            new *= scale * step.damping
            moved += float(np.dot(new, new))
            new += old
            total += float(np.dot(new, new))
    return total, moved, slots


def _direction(
    optimizer: optimizers.Optimizer, pushed: np.ndarray, slots: Tensors, step: Step, shape: tuple[int, ...]
) -> tuple[float, Tensors]:
    """Turn `pushed` into the direction of the step, and return what to multiply it by."""
    if isinstance(optimizer, optimizers.GradientAdam):
        return _gradient_adam(optimizer, pushed, slots)
    if isinstance(optimizer, optimizers.GradientAdagrad):
        return _gradient_adagrad(optimizer, pushed, slots)

    if step.last or not pushed.size:
        return step.share * min(optimizer.learning_rate or 1.0, 1.0), slots
    steps = _scalar(slots, "steps") + 1
    scale = rate = 1.0
    if isinstance(optimizer, optimizers.Adam):
        scale, slots = _grafted(pushed, slots, optimizer.beta_1, optimizer.beta_2, step.share)
    elif isinstance(optimizer, optimizers.Adagrad):
        scale, slots = _grafted(pushed, slots, 0.0, 1.0, step.share)
    elif isinstance(optimizer, optimizers.Nesterov):
        scale, slots = _nesterov(pushed, slots, optimizer.momentum, step.share)
        rate = 1 - optimizer.momentum
    if optimizer.learning_rate is None:
        gain.amplify(pushed, shape, *gain.gains_for(step.crowd))
    return scale * step.share * (optimizer.learning_rate or rate), {**slots, "steps": np.array(steps)}


def _grafted(d: np.ndarray, slots: Tensors, beta_1: float, beta_2: float, share: float) -> tuple[float, Tensors]:
    """g = (1 - beta_1) d + beta_1 m, divided by (sqrt(v) + offset), then scaled back to the norm of g.

    m and v are kept as decayed sums, not means. `mass` turns m into a mean; the scale of v cancels.
    """
    decay = beta_1**share
    steps, mass = _scalar(slots, "steps") + 1, decay * _scalar(slots, "mass") + 1
    v_sum = beta_2 * _scalar(slots, "v_sum") + square(d)
    offset = max(OFFSET * math.sqrt(v_sum / d.size), 1e-20)
    new = {"v": np.empty_like(d), **({"m": np.empty_like(d)} if beta_1 else {})}
    old = {name: slots[name] if name in slots else np.zeros_like(d) for name in new}

    g_square = u_square = 0.0
    for g, v_old, v, m_old, m, spare in _pieces(d, old["v"], new["v"], old.get("m", d), new.get("m", d)):
        np.multiply(v_old, beta_2, out=v)
        v += np.square(g, out=spare)
        if beta_1:
            np.multiply(m_old, decay, out=m)
            m += g
            g += np.multiply(m, beta_1 / (1 - beta_1) / mass, out=spare)
        g_square += float(np.dot(g, g))
        np.sqrt(v, out=spare)
        spare += offset
        if not math.isfinite(spare.max()):
            return math.nan, slots
        g /= spare
        u_square += float(np.dot(g, g))

    _flush_denormals(steps, new)
    scale = (1 - beta_1) * math.sqrt(g_square / u_square) if u_square else 0.0
    return scale, {**new, "mass": np.array(mass), "v_sum": np.array(v_sum)}


def _nesterov(d: np.ndarray, slots: Tensors, momentum: float, share: float) -> tuple[float, Tensors]:
    """m = momentum m + d, and the step is d + momentum m; with one round's decay spread over its pushes."""
    decay, steps = momentum**share, _scalar(slots, "steps") + 1
    new = {"m": np.empty_like(d)}
    for g, m_old, m, spare in _pieces(d, slots["m"] if "m" in slots else np.zeros_like(d), new["m"]):
        np.multiply(m_old, decay, out=m)
        m += np.multiply(g, (1 - decay) / (1 - momentum), out=spare)
        g += np.multiply(m, momentum, out=spare)
    _flush_denormals(steps, new)
    return 1.0, new


def _gradient_adam(options: optimizers.GradientAdam, gradient: np.ndarray, slots: Tensors) -> tuple[float, Tensors]:
    steps = _scalar(slots, "steps") + 1
    new = {"m": np.empty_like(gradient), "v": np.empty_like(gradient)}
    old = [slots[name] if name in slots else np.zeros_like(gradient) for name in new]
    for g, m_old, v_old, m, v, spare in _pieces(gradient, *old, *new.values()):
        np.multiply(m_old, options.beta_1, out=m)
        m += np.multiply(g, 1 - options.beta_1, out=spare)
        np.multiply(v_old, options.beta_2, out=v)
        np.square(g, out=spare)
        spare *= 1 - options.beta_2
        v += spare
        np.sqrt(v, out=spare)
        spare += options.epsilon
        if not math.isfinite(spare.max()):
            return math.nan, slots
        np.divide(m, spare, out=g)
    _flush_denormals(steps, new)
    correction = math.sqrt(1 - options.beta_2**steps) / (1 - options.beta_1**steps)
    return -options.learning_rate * correction, {**new, "steps": np.array(steps)}


def _gradient_adagrad(
    options: optimizers.GradientAdagrad, gradient: np.ndarray, slots: Tensors
) -> tuple[float, Tensors]:
    old = slots["v"] if "v" in slots else np.full_like(gradient, options.initial_accumulator_value)
    new = np.empty_like(gradient)
    for g, v_old, v, spare in _pieces(gradient, old, new):
        np.add(v_old, np.square(g, out=spare), out=v)
        np.add(v, options.epsilon, out=spare)
        if not math.isfinite(spare.max()):
            return math.nan, slots
        g /= np.sqrt(spare, out=spare)
    return -options.learning_rate, {"v": new}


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
