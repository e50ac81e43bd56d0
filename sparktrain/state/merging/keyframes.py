"""The weights in 8 bits, as their difference from a keyframe: an earlier version that workers hold exactly.

Each reply is rounded afresh, by a 254th of what its block has moved since the keyframe, so no error outlasts it.
All workers share one keyframe, so the server keeps nothing for any of them.
"""

from __future__ import annotations

from sparktrain.protocol import int8
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.weights import Version

KEYFRAME_ROUNDS = 16  # Each costs a worker one pull in full, and they keep the differences small.


class Keyframes:
    def __init__(self, layout: Layout) -> None:
        self._keys = [weight.key for weight in int8.compressible(layout)]
        self.number = 0  # Rises with each keyframe.
        self._version, self._rounds = -1, 0.0  # When the keyframe was made.
        self._tensors: Tensors = {}
        self._last: tuple[int, Tensors] | None = None  # The workers of a group pull the same version.

    def reply(self, version: Version, tensors: Tensors, held: int, rounds: float, jumped: int) -> Tensors:
        """`tensors`, of `version`, for a worker that holds the keyframe numbered `held`.

        The server has merged `rounds` rounds of all workers. Version `jumped` came from a rollback or a callback, and
        its weights must reach workers exactly.
        """
        old = rounds - self._rounds > KEYFRAME_ROUNDS
        if not self.number or old or self._version < jumped <= version.number:
            self.number, self._version, self._rounds, self._last = self.number + 1, version.number, rounds, None
            self._tensors = {key: version.tensors[key] for key in self._keys}
        reply = {key: tensor for key, tensor in tensors.items() if key not in self._tensors}
        if held != self.number:
            reply |= {int8.KEYFRAME.format(key): tensor for key, tensor in self._tensors.items()}
        if version.number == self._version:
            return reply
        if not self._last or self._last[0] != version.number:
            self._last = version.number, {}
            for key, keyframe in self._tensors.items():
                self._last[1].update(int8.encode(key, version.tensors[key], minus=keyframe))
        return reply | self._last[1]
