"""Whether a worker's pushes and pulls are sent in few bits, and what it keeps for that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.protocol import quantization
from sparktrain.protocol.client import Pulled
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.quantization import KEYFRAME, LINK
from sparktrain.protocol.slicing import Slicing
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.guards import square

# Under "auto". On a faster link, encoding and decoding take about as long as the bytes that they save. Transfers of
# a smaller model are too short to time.
FAST_BYTES_PER_SECOND, SMALLEST_BYTES = 250e6, 2 << 20
SLOW_PULLS = 3  # A busy moment makes a fast link look slow, but nothing makes a slow one look fast.
# Rounding loses under a hundredth of a push in 8 bits, and a tenth in 4. If that is more than this share of the
# next push, it stems from a huge one, which the server may have clipped or rolled back.
MOST_ERROR = {"int8": 0.25, "int4": 1.0}


class Compression:
    def __init__(self, layout: Layout, setting: str | None, servers: int = 1) -> None:
        self._slicing = Slicing(layout, servers)
        layout = self._slicing.layout  # Each server encodes its own pieces.
        self._shapes = {weight.key: weight.shape for weight in quantization.compressible(layout)}
        size = sum(4 * layout.by_key[key].size for key in self._shapes)
        self.on, self._name = setting in ("int8", "int4") and size > 0, setting if setting == "int8" else "int4"
        self._codec = quantization.CODECS[self._name]
        self._timing, self._slow_pulls = setting == "auto" and size >= SMALLEST_BYTES, 0
        self._number = 0
        self._keyframe: Tensors = {}
        self._error: Tensors = {}  # What rounding has kept from the server so far. The next push makes up for it.
        self._next_error: Tensors = {}

    @property
    def fields(self) -> dict[str, Any]:
        """For a request whose reply has weights."""
        return {"keyframe": self._number, "compression": self._name} if self.on else {}

    def received(self, pulled: Pulled | None) -> Pulled | None:
        """With plain, whole tensors."""
        if pulled is None:
            return pulled
        self._time(pulled)
        if pulled.keyframe is None:
            return replace(pulled, tensors=self._slicing.joined(pulled.tensors))
        tensors, held, self._number = dict(pulled.tensors), self._number, pulled.keyframe
        for key, shape in self._shapes.items():
            if (name := KEYFRAME.format(key)) in tensors:
                keyframe = tensors.pop(name)
            else:
                keyframe = self._keyframe[key]
                for number in range(held + 1, self._number + 1):
                    keyframe = self._codec.decode(LINK.format(key, number), tensors, shape, plus=keyframe)
            self._keyframe[key] = keyframe
            tensors[key] = self._codec.decode(key, tensors, shape, plus=keyframe) if key in tensors else keyframe
        return replace(pulled, tensors=self._slicing.joined(tensors))

    def encode(self, update: Tensors) -> Tensors:
        """It overwrites `update`. Call `applied` if the server takes the result."""
        update = self._slicing.cut(update)
        if not (self.on and self._number):  # A server that has sent a keyframe can also read few bits.
            return update
        encoded, self._next_error = dict(update), {key: update[key] for key in self._shapes}
        for key, tensor in self._next_error.items():
            if key in self._error and square(self._error[key]) <= MOST_ERROR[self._name] ** 2 * square(tensor):
                np.add(tensor, self._error[key], out=tensor, where=tensor != 0)  # What has not moved is not sent.
            encoded |= self._codec.encode(key, tensor, leave_error=True)
        return encoded

    def applied(self) -> None:
        self._error, self._next_error = self._next_error, {}

    def _time(self, pulled: Pulled) -> None:
        size = sum(tensor.nbytes for tensor in pulled.tensors.values())
        if self._timing and size >= SMALLEST_BYTES:
            self._timing = size < FAST_BYTES_PER_SECOND * pulled.seconds
            self._slow_pulls += 1
            self.on = self._timing and self._slow_pulls >= SLOW_PULLS
