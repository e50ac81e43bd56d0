"""Tensors in 8 or 4 bits, with a scale for each block of values: its largest magnitude over the largest code.

A block that holds NaN or infinity gets a scale that is not finite, so it decodes to values that the guards refuse.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors, dtype_named

FEWEST_VALUES = 4096
PIECE = 32_768  # What is worked on at once stays in the CPU's cache.
SCALES, KEYFRAME, LINK = "{}/scales", "{}/keyframe", "{}/link/{}"  # The names of a tensor's companions in a body.


def compressible(layout: Layout) -> list[Weight]:
    """Moving statistics, vectors such as biases, and small or narrow tensors are always sent as they are."""
    return [
        weight
        for weight in layout.trainable
        if weight.dtype == "float32" and len(weight.shape) > 1 and weight.size >= FEWEST_VALUES
    ]


class Int8:
    """A tensor is its codes, in its own shape. Its scales are a tensor beside it."""

    block, largest_code, scale_type = 128, 127, "float32"

    def blocks_in(self, size: int) -> int:
        return math.ceil(size / self.block)

    def encode(
        self, key: str, tensor: np.ndarray, *, minus: np.ndarray | None = None, leave_error: bool = False
    ) -> Tensors:
        """The tensor, or its difference from `minus`. With `leave_error`, it is left with what rounding has lost."""
        flat, other = tensor.reshape(-1), None if minus is None else minus.reshape(-1)
        codes, scales = np.empty(flat.size, np.int8), np.empty(self.blocks_in(flat.size), dtype_named(self.scale_type))
        spares = np.empty((2, min(PIECE, flat.size)), np.float32)
        with np.errstate(all="ignore"):
            for span, blocks, width in self._pieces(flat.size):
                values, (difference, spare) = flat[span], spares[:, : span.stop - span.start]
                if other is not None:
                    values = np.subtract(values, other[span], out=difference)
                # As integers, magnitudes keep their order and NaN comes last, and NumPy finds their maximum sooner.
                bits = np.abs(values, out=spare).view(np.int32).reshape(-1, width)
                scales[blocks] = bits.max(axis=1).view(np.float32) / np.float32(self.largest_code)
                scale, rounded = scales[blocks, None].astype(np.float32), spare.reshape(-1, width)
                np.divide(values.reshape(-1, width), np.maximum(scale, np.finfo(np.float32).tiny), out=rounded)
                codes[span] = np.rint(spare, out=spare)
                if leave_error:
                    rounded *= scale
                    flat[span] -= spare
        return self._packed(key, codes.reshape(tensor.shape), scales)

    def decode(self, key: str, tensors: Tensors, shape: tuple[int, ...], plus: np.ndarray | None = None) -> np.ndarray:
        """It takes what `encode` gave out of `tensors`. Raises ValueError if that is not of a tensor of this shape."""
        size, other = math.prod(shape), None if plus is None else plus.reshape(-1)
        (codes, scales), values = self._unpacked(key, tensors, size), np.empty(size, np.float32)
        with np.errstate(all="ignore"):
            for span, blocks, width in self._pieces(size):
                values[span] = codes[span]
                piece = values[span].reshape(-1, width)
                piece *= scales[blocks, None]
                if other is not None:
                    values[span] += other[span]
        return values.reshape(shape)

    def _packed(self, key: str, codes: np.ndarray, scales: np.ndarray) -> Tensors:
        return {key: codes, SCALES.format(key): scales}

    def _unpacked(self, key: str, tensors: Tensors, size: int) -> tuple[np.ndarray, np.ndarray]:
        return tensors.pop(key).reshape(size), tensors.pop(SCALES.format(key))

    def _pieces(self, size: int) -> Iterator[tuple[slice, slice, int]]:
        """The values and the blocks of each piece, and the width of its blocks. The last block may be short."""
        whole = size - size % self.block
        for start in range(0, whole, PIECE):
            stop = min(start + PIECE, whole)
            yield slice(start, stop), slice(start // self.block, stop // self.block), self.block
        if whole < size:
            yield slice(whole, size), slice(whole // self.block, None), size - whole


class Int4(Int8):
    """A tensor is one run of bytes: a bit for each block, and then the scales and the codes of those whose bit is set.

    Blocks of zeros are left out, so of an embedding only the rows that have changed are sent.
    """

    block, largest_code, scale_type = 32, 7, "bfloat16"

    def _packed(self, key: str, codes: np.ndarray, scales: np.ndarray) -> Tensors:
        pairs = np.pad(codes.reshape(-1), (0, -codes.size % self.block)).view("<u2") & 0x0F0F
        nibbles, kept = (pairs | pairs >> 4).astype(np.uint8).reshape(len(scales), -1), scales.view("<u2") != 0
        parts = np.packbits(kept), scales[kept].view(np.uint8), nibbles.compress(kept, axis=0).reshape(-1)
        return {key: np.concatenate(parts)}

    def _unpacked(self, key: str, tensors: Tensors, size: int) -> tuple[np.ndarray, np.ndarray]:
        packed, blocks = tensors.pop(key), self.blocks_in(size)
        start = math.ceil(blocks / 8)
        kept = np.flatnonzero(np.unpackbits(packed[:start], count=blocks))
        end = start + 2 * len(kept)
        if len(packed) != end + len(kept) * self.block // 2:
            raise ValueError(f"has {len(packed)} bytes, which are not {len(kept)} blocks in 4 bits")
        scales, pairs = np.zeros(blocks, np.float32), np.zeros((blocks, self.block // 2), "<u2")
        scales[kept], pairs[kept] = (
            packed[start:end].view(dtype_named(self.scale_type)),
            packed[end:].reshape(-1, self.block // 2),
        )
        # Each code goes to the top of a byte, so that shifting it back extends its sign.
        return ((pairs << 4 | pairs << 8) & 0xF0F0).view(np.int8).reshape(-1) >> 4, scales


CODECS = {"int8": Int8(), "int4": Int4()}
NAME_OF = {np.dtype(np.int8): "int8", np.dtype(np.uint8): "int4"}  # By the type in which a compressible tensor arrives.
