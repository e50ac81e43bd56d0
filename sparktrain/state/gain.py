"""How much further than the workers' mean move the weights go, direction by direction.

The mean of N deltas is less noisy than one, so it can be followed further. But a few directions dominate each
matrix's delta: those in which the loss is steep, and which every worker has already corrected in full. Any gain there
overshoots, and with stale pushes it oscillates. So the gain goes to the weak singular directions alone.
"""

from __future__ import annotations

import math

import numpy as np

MAX_GAIN, MIN_GAIN = 6.0, 0.6
STEADY_WORKERS = 4  # With more, their raised rate makes the strongest direction oscillate even at a gain of 1.
BLOCK = 32  # A matrix is cut into blocks this wide, which keeps the cost per weight the same for any shape.


def gains_for(workers: float) -> tuple[float, float]:
    """For the strongest direction, and for the weakest."""
    least = max(MIN_GAIN, min(1.0, (STEADY_WORKERS / workers) ** (1 / 6)))
    return least, min(workers, math.sqrt(2 * workers), MAX_GAIN)


def amplify(delta: np.ndarray, shape: tuple[int, ...], least: float, most: float) -> None:
    """In place, multiply each singular value s of a flat delta by 1 / ((1 - x) / most + x / least).

    x is s^2 over the Euclidean norm of all the s^2. So a delta of rank one is multiplied by `least`. A vector stays
    as it is. The last axis of `shape` gives the columns, as in Keras's kernels.
    """
    if most <= 1 or len(shape) < 2:
        return
    matrix = delta.reshape(-1, shape[-1])
    wide = matrix if len(matrix) <= shape[-1] else matrix.T
    for block in np.array_split(wide, math.ceil(len(wide) / BLOCK)):
        gram = (block @ block.T).astype(np.float64)
        if 0 < (norm := float(np.linalg.norm(gram))) < math.inf:
            inverse = np.eye(len(gram)) / most + gram * ((1 / least - 1 / most) / norm)
            factors = np.linalg.inv(inverse).astype(delta.dtype)
            # The product takes the block's own memory order, since a transposing copy costs more than the product.
            np.copyto(block, factors @ block if wide is matrix else (block.T @ factors).T)
