"""Lengthen a group's mean delta by its gain, in the directions where that is safe.

A few singular directions dominate each matrix's delta. The loss is steep in those, and every worker has already
corrected them in full, so a longer move there overshoots. The weak directions are where training is slow. So the
singular values are made as equal as a bound on their growth allows, much as Muon does with a gradient.
"""

from __future__ import annotations

import math

import numpy as np

BLOCK = 32  # A matrix is cut into blocks this wide, which keeps the cost per weight the same for any shape.


def flatten(delta: np.ndarray, shape: tuple[int, ...], gain: float, most: float) -> None:
    """In place, multiply a flat delta by `most`, and clip its singular values until its norm has grown by `gain`.

    The last axis of `shape` gives the columns, as in Keras's kernels. A vector has only one singular value.
    """
    if len(shape) < 2:
        delta *= gain
        return
    matrix = delta.reshape(-1, shape[-1])
    wide = matrix if len(matrix) <= shape[-1] else matrix.T
    for block in np.array_split(wide, math.ceil(len(wide) / BLOCK)):
        gram = (block @ block.T).astype(np.float64)
        if 0 < (total := np.trace(gram)) < math.inf:
            squares, vectors = np.linalg.eigh(gram / total)
            factors = ((vectors * _factors(np.maximum(squares, 0), gain, most)) @ vectors.T).astype(delta.dtype)
            # The product takes the block's own memory order, since a transposing copy costs more than the product.
            np.copyto(block, factors @ block if wide is matrix else (block.T @ factors).T)


def _factors(squares: np.ndarray, gain: float, most: float) -> np.ndarray:
    """For each singular value, from their squares, which rise and add up to 1."""
    grown = most**2 * squares
    # Were all from one on clipped, they would share equally what those before it leave.
    level = np.max((gain**2 - np.cumsum(grown) + grown) / np.arange(len(grown), 0, -1))
    return most * np.sqrt(level / np.maximum(grown, level))
