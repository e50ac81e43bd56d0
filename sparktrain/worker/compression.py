"""Whether a worker's pushes and pulls travel in 8 bits, and what it keeps for that."""

from __future__ import annotations

from dataclasses import replace

from sparktrain.protocol import int8
from sparktrain.protocol.client import Pulled
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.guards import square

# Under "auto". On a faster link, encoding and decoding take about as long as the bytes that they save. Transfers of
# a smaller model are too short to time.
FAST_BYTES_PER_SECOND, SMALLEST_BYTES = 250e6, 2 << 20
SLOW_PULLS = 3  # A busy moment makes a fast link look slow, but nothing makes a slow one look fast.
# Rounding loses under a hundredth of a push. If that is more than this share of the next, it stems from a huge one,
# which the server may have clipped or rolled back.
MOST_ERROR = 0.25


class Compression:
    def __init__(self, layout: Layout, setting: str | None) -> None:
        self._keys = [weight.key for weight in int8.compressible(layout)]
        size = sum(4 * layout.by_key[key].size for key in self._keys)
        self.on = setting == "int8" and size > 0
        self._timing, self._slow_pulls = setting == "auto" and size >= SMALLEST_BYTES, 0
        self._number = 0
        self._keyframe: Tensors = {}
        self._error: Tensors = {}  # What rounding has kept from the server so far. The next push makes up for it.
        self._next_error: Tensors = {}

    @property
    def keyframe(self) -> int | None:
        """For a request whose reply has weights."""
        return self._number if self.on else None

    def received(self, pulled: Pulled | None) -> Pulled | None:
        """With plain tensors."""
        if pulled is None:
            return pulled
        self._time(pulled)
        if pulled.keyframe is None:
            return pulled
        tensors, self._number = dict(pulled.tensors), pulled.keyframe
        for key in self._keys:
            if (name := int8.KEYFRAME.format(key)) in tensors:
                self._keyframe[key] = tensors.pop(name)
            keyframe = self._keyframe[key]
            tensors[key] = int8.decode(key, tensors, plus=keyframe) if key in tensors else keyframe
        return replace(pulled, tensors=tensors)

    def encode(self, update: Tensors) -> Tensors:
        """It overwrites `update`. Call `applied` if the server takes the result."""
        if not (self.on and self._number):  # A server that has sent a keyframe can also read 8 bits.
            return update
        encoded, self._next_error = dict(update), {key: update[key] for key in self._keys}
        for key, tensor in self._next_error.items():
            if key in self._error and square(self._error[key]) <= MOST_ERROR**2 * square(tensor):
                tensor += self._error[key]
            encoded |= int8.encode(key, tensor, leave_error=True)
        return encoded

    def applied(self) -> None:
        self._error, self._next_error = self._next_error, {}

    def _time(self, pulled: Pulled) -> None:
        size = sum(tensor.nbytes for tensor in pulled.tensors.values())
        if self._timing and size >= SMALLEST_BYTES:
            self._timing = size < FAST_BYTES_PER_SECOND * pulled.seconds
            self._slow_pulls += 1
            self.on = self._timing and self._slow_pulls >= SLOW_PULLS
