"""Tensors in 8 bits, with a scale for each block of values: the block's largest magnitude over 127.

A block that holds NaN or infinity gets a scale that is not finite, so it decodes to values that the guards refuse.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors

BLOCK = 128
FEWEST_VALUES = 4096
PIECE = 256 * BLOCK  # What is worked on at once stays in the CPU's cache.
SCALES, KEYFRAME = "{}/scales", "{}/keyframe"  # The names of a tensor's companions in a body.


def compressible(layout: Layout) -> list[Weight]:
    """Moving statistics, vectors such as biases, and small or narrow tensors always travel as they are."""
    return [
        weight
        for weight in layout.trainable
        if weight.dtype == "float32" and len(weight.shape) > 1 and weight.size >= FEWEST_VALUES
    ]


def blocks_in(size: int) -> int:
    return math.ceil(size / BLOCK)


def encode(key: str, tensor: np.ndarray, *, minus: np.ndarray | None = None, leave_error: bool = False) -> Tensors:
    """Of the tensor, or of its difference from `minus`. With `leave_error`, it is left with what rounding has lost."""
    flat, other = tensor.reshape(-1), None if minus is None else minus.reshape(-1)
    codes, scales = np.empty(flat.size, np.int8), np.empty(blocks_in(flat.size), np.float32)
    spares = np.empty((2, min(PIECE, flat.size)), np.float32)
    with np.errstate(all="ignore"):
        for span, blocks, width in _pieces(flat.size):
            values, (difference, spare) = flat[span], spares[:, : span.stop - span.start]
            if other is not None:
                values = np.subtract(values, other[span], out=difference)
            # As integers, magnitudes keep their order and NaN comes last, and NumPy finds their maximum sooner.
            bits = np.abs(values, out=spare).view(np.int32).reshape(-1, width)
            scales[blocks] = bits.max(axis=1).view(np.float32) / np.float32(127)
            scale, rounded = scales[blocks, None], spare.reshape(-1, width)
            np.divide(values.reshape(-1, width), np.maximum(scale, np.finfo(np.float32).tiny), out=rounded)
            codes[span] = np.rint(spare, out=spare)
            if leave_error:
                rounded *= scale
                flat[span] -= spare
    return {key: codes.reshape(tensor.shape), SCALES.format(key): scales}


def decode(key: str, tensors: Tensors, *, plus: np.ndarray | None = None) -> np.ndarray:
    """It takes the tensor and its scales out of `tensors`."""
    shape, codes, scales = tensors[key].shape, tensors.pop(key).reshape(-1), tensors.pop(SCALES.format(key))
    values, other = np.empty(codes.size, np.float32), None if plus is None else plus.reshape(-1)
    with np.errstate(all="ignore"):
        for span, blocks, width in _pieces(codes.size):
            values[span] = codes[span]
            piece = values[span].reshape(-1, width)
            piece *= scales[blocks, None]
            if other is not None:
                values[span] += other[span]
    return values.reshape(shape)


def _pieces(size: int) -> Iterator[tuple[slice, slice, int]]:
    """The values and the blocks of each piece, and the width of its blocks. The last block may be short."""
    whole = size - size % BLOCK
    for start in range(0, whole, PIECE):
        stop = min(start + PIECE, whole)
        yield slice(start, stop), slice(start // BLOCK, stop // BLOCK), BLOCK
    if whole < size:
        yield slice(whole, size), slice(whole // BLOCK, None), size - whole
