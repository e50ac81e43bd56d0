"""The checks that a push must pass before an optimizer sees it."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from sparktrain.protocol import quantization
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.messages import Push, Refusal
from sparktrain.protocol.tensors import TensorInfo, Tensors

ABSURD_NORM = 30.0  # A delta this many times the size of the model is refused, unless its worker verified it.
ABSURD_STATISTIC = 1e6  # Likewise a statistic this many times the largest measured value that it replaces.
CEILING = 1e15  # Refused even if verified: the optimizers square these numbers in float32.
CLIP_NORM = 10.0  # A push this many times the usual size is scaled down to that,
NEVER_CLIPPED = 0.1  # unless it is below this share of the model's size.
SMALLEST_SCALE = 0.1  # A model's size counts as at least this much per weight, for those that start at zero.
RECENT_PUSHES = 16
# A loss is clearly above another if it is so by a share of that one, and by a share of its fall in the run.
WORSE_SHARE, FALL_SHARE = 0.15, 0.05

Squares = dict[str, float]


class Clipper:
    """Remembers the sizes of recent pushes, to scale down one that is far larger."""

    def __init__(self, *, gradients: bool) -> None:
        self._gradients = gradients
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT_PUSHES)

    def remember(self, size: float, rows: int) -> None:
        self._recent.append((size, rows))

    def _limit(self, weights_size: float, *, verified: bool) -> float:
        """The size above which a push is refused."""
        # A gradient's size has nothing to do with the model's, and the textbook rules bound their own steps.
        return CEILING if verified or self._gradients else min(CEILING, ABSURD_NORM * weights_size)

    def _clip_factor(self, size: float, weights_size: float, rows: int, *, verified: bool) -> float:
        """What to multiply a push by. One that was trained on more rows may move further."""
        if verified or not self._recent:
            return 1.0
        usual = statistics.median(earlier * max(1.0, rows / count) for earlier, count in self._recent)
        limit = max(CLIP_NORM * usual, weights_size * (ABSURD_NORM if self._gradients else NEVER_CLIPPED))
        return limit / size if size > limit > 0 else 1.0


class Guard(Clipper):
    """Judges the values of each push by the model's size, and by the pushes before it."""

    def __init__(self, layout: Layout, *, gradients: bool) -> None:
        super().__init__(gradients=gradients)
        self._layout = layout

    def judge(self, push: Push, pushed: Tensors, squares: Squares, weights_square: float) -> float:
        """Refuse the push, or return what to scale it by. `squares` are of all slices, and `pushed` is this one's."""
        size, norm = _size(self._layout, weights_square), math.sqrt(math.fsum(squares.values()))
        if norm > (limit := self._limit(size, verified=push.verified)):
            key = max(squares, key=squares.__getitem__)
            found = (
                f"holds {_largest(pushed[key]):.3g}" if key in pushed else f"has a norm of {squares[key] ** 0.5:.3g}"
            )
            raise refusal_of("absurd", self._layout.by_key[key], f"{found}; a push's norm may be {limit:.3g} at most")
        return self._clip_factor(norm, size, push.rows, verified=push.verified)


class Verifier:
    """On a worker: tells whether a push is so large that the server would refuse or clip it, and is sound all the same.

    Only the worker has the data, whose scale may be anything, and which may ask for a large move after many small ones.
    """

    def __init__(self, layout: Layout, *, gradients: bool) -> None:
        self._layout, self._gradients = layout, gradients
        self._recent: deque[float] = deque(maxlen=RECENT_PUSHES)

    def __call__(self, pushed: Tensors, base: Tensors, improves: Callable[[], bool]) -> bool:
        """`improves` says whether the move lowers the loss."""
        layout = self._layout
        jumped = any(_largest(pushed[w.key]) > _statistic_limit(w, base[w.key]) for w in layout.statistics if w.size)
        if self._gradients:
            return jumped
        norm = math.sqrt(sum(square(pushed[weight.key]) for weight in layout.trainable))
        share = NEVER_CLIPPED if norm > CLIP_NORM * min(self._recent, default=math.inf) else ABSURD_NORM
        self._recent.append(norm)
        if not jumped and not norm > share * _size(layout, 0.0):  # Nearly always, which saves a pass over `base`.
            return False
        size = _size(layout, sum(square(base[weight.key]) for weight in layout.trainable))
        if jumped and norm <= size:  # The weights have not blown up, so it is the data that moved the statistic.
            return True
        return (jumped or norm > share * size) and improves()


def clearly_above(loss: float, first: float) -> float:
    """Above this, a loss is clearly worse than `loss`. `first` is the loss with which the run began."""
    return loss + max(WORSE_SHARE * abs(loss), FALL_SHARE * (first - loss))


def check_entries(layout: Layout, entries: Iterable[TensorInfo]) -> None:
    """Refuse tensors that are not the model's. Fixed ones may be left out, and some may be in few bits."""
    missing, by_name = {weight.key: weight for weight in layout.merged}, {entry.name: entry for entry in entries}
    for one in quantization.compressible(layout):
        if not ((codes := by_name.get(one.key)) and (codec := quantization.NAME_OF.get(codes.dtype))):
            continue
        name, shape = quantization.SCALES.format(one.key), (quantization.CODECS[codec].blocks_in(one.size),)
        if codec == "int8" and by_name.pop(name, None) != TensorInfo(name, np.dtype(np.float32), shape):
            raise refusal_of("wrong_tensors", one, f"is in 8 bits, and needs {name!r} as float32{list(shape)}")
        if codec == "int8" or len(codes.shape) == 1:
            by_name[one.key] = TensorInfo(one.key, np.dtype(np.float32), codes.shape if codec == "int8" else one.shape)
    for entry in by_name.values():
        weight = layout.by_key.get(entry.name)
        if weight is None:
            raise Refusal("wrong_tensors", f"the model has no tensor {entry.name[:80]!r}")
        if (entry.shape, entry.dtype.name) != (weight.shape, weight.dtype):
            found = f"{entry.dtype.name}{list(entry.shape)}"
            raise refusal_of("wrong_tensors", weight, f"must be {weight.dtype}{list(weight.shape)}, not {found}")
        missing.pop(entry.name, None)
    for weight in missing.values():
        raise refusal_of("wrong_tensors", weight, "is missing")


def check_assigned(layout: Layout, entries: Iterable[TensorInfo]) -> None:
    for entry in entries:
        weight = layout.by_key.get(entry.name)
        if weight is None or (entry.shape, entry.dtype.name) != (weight.shape, weight.dtype):
            raise Refusal("wrong_tensors", f"the model has no tensor {entry.name[:80]!r} of that type and shape")


def require_finite(layout: Layout, assigned: Tensors) -> None:
    for weight in layout.merged:
        if weight.key in assigned and not np.isfinite(assigned[weight.key]).all():
            raise refusal_of("not_finite", weight, "holds NaN or infinity")


def decode(layout: Layout, pushed: Tensors) -> None:
    """Replace the tensors that are in few bits. They have passed `check_entries`."""
    for one in quantization.compressible(layout):
        if codec := quantization.NAME_OF.get(pushed[one.key].dtype):
            try:
                pushed[one.key] = quantization.CODECS[codec].decode(one.key, pushed, one.shape)
            except ValueError as error:
                raise refusal_of("wrong_tensors", one, str(error)) from None


def widen(tensor: np.ndarray) -> np.ndarray:
    """The tensor as a flat array of a type fit for sums and squares. Not a copy, if it is one already."""
    return tensor.reshape(-1).astype(np.float64 if tensor.itemsize == 8 else np.float32, copy=False)


def square(tensor: np.ndarray) -> float:
    """The squared norm. It is finite only if every value is, so one fast pass answers both questions."""
    flat = widen(tensor)
    with np.errstate(all="ignore"):
        return float(np.dot(flat, flat))


def root_mean_square(tensor: np.ndarray) -> float:
    return math.sqrt(square(tensor) / max(tensor.size, 1))


def check_values(layout: Layout, pushed: Tensors, current: Tensors, *, verified: bool) -> Squares:
    """Refuse non-finite values and absurd statistics, and return the squared norm of each trainable tensor."""
    squares = {}
    for weight in layout.weights:
        tensor = pushed.get(weight.key)
        if tensor is None:
            continue
        if weight.role == "trainable":
            squares[weight.key] = square(tensor)
            if math.isfinite(squares[weight.key]):
                continue
        finite = np.isfinite(tensor)
        if not finite.all() and (weight.role != "fixed" or np.isfinite(current[weight.key][~finite]).any()):
            raise refusal_of("not_finite", weight, "holds NaN or infinity")
        if weight.role in ("statistic", "variance") and tensor.size:
            _check_statistic(weight, widen(tensor), widen(current[weight.key]), verified)
    return squares


def _check_statistic(weight: Weight, values: np.ndarray, current: np.ndarray, verified: bool) -> None:
    if weight.role == "variance" and values.min() < 0:
        raise refusal_of("negative_variance", weight, "is a variance, and holds a negative value")
    # No optimizer squares a statistic, so a verified one may be any finite number.
    if not verified and (largest := _largest(values)) > (limit := _statistic_limit(weight, current)):
        raise refusal_of("absurd", weight, f"holds {largest:.3g}, where {limit:.3g} is the limit")


def _statistic_limit(weight: Weight, current: np.ndarray) -> float:
    # A variance is a square, so its ceiling is too.
    ceiling = CEILING**2 / 10 if weight.role == "variance" else CEILING
    if not current.any() or (current == 1).all():  # As it was initialized, which says nothing of the data's scale.
        return ceiling
    return min(ceiling, ABSURD_STATISTIC * max(1.0, _largest(current)))


def _largest(tensor: np.ndarray) -> float:
    return float(np.abs(widen(tensor)).max())


def _size(layout: Layout, weights_square: float) -> float:
    return math.sqrt(max(weights_square, SMALLEST_SCALE**2 * sum(weight.size for weight in layout.trainable)))


def refusal_of(code: str, culprit: object, fault: str) -> Refusal:
    return Refusal(code, f"{culprit} {fault}", str(culprit))
