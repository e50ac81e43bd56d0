"""The weights in few bits, as their difference from a keyframe, which workers and server hold alike.

Each reply is rounded afresh, by a share of what its block has moved since the keyframe, so no error outlasts it.
All workers share one keyframe, so the server keeps nothing for any of them.
"""

from __future__ import annotations

from collections import deque

from sparktrain.protocol import quantization
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.quantization import KEYFRAME, LINK
from sparktrain.protocol.tensors import Tensors
from sparktrain.state.merging.weights import Version

KEYFRAME_ROUNDS = 16  # In 8 bits. Each costs a worker one pull in full, and they keep the differences small.
# 4 bits are too coarse for the move of many rounds. So about once a round, a reply becomes a link: the next keyframe
# is what it decodes to. A worker that has missed more links than are kept gets the keyframe in full.
LINK_ROUNDS, KEPT_LINKS = 0.6, 4


class Keyframes:
    def __init__(self, layout: Layout, codec: str) -> None:
        self._keys, self._codec = [one.key for one in quantization.compressible(layout)], quantization.CODECS[codec]
        self._is_linked = codec == "int4"
        self.number = 0  # Rises with each keyframe.
        self._version, self._rounds = -1, 0.0  # When the keyframe was made.
        self._tensors: Tensors = {}
        self._links: deque[Tensors] = deque(maxlen=KEPT_LINKS)  # The last of them leads to the keyframe.
        self._last: tuple[int, Tensors] | None = None  # The workers of a group pull the same version.

    def reply(self, version: Version, tensors: Tensors, held: int, rounds: float, jumped: int) -> Tensors:
        """`tensors`, of `version`, for a worker that holds the keyframe numbered `held`.

        The server has merged `rounds` rounds of all workers. Version `jumped` came from a rollback or a callback, and
        its weights must reach workers exactly.
        """
        is_due = rounds - self._rounds > (LINK_ROUNDS if self._is_linked else KEYFRAME_ROUNDS)
        if not self.number or self._version < jumped <= version.number or (is_due and not self._is_linked):
            self._links.clear()
            self._advance(version, rounds, {key: version.tensors[key] for key in self._keys})
        elif is_due:
            link = self._difference(version)
            self._links.append({LINK.format(key, self.number + 1): packed for key, packed in link.items()})
            for key, old in self._tensors.items():
                self._tensors[key] = self._codec.decode(key, link, old.shape, plus=old)
            self._advance(version, rounds, self._tensors)
        reply = {key: tensor for key, tensor in tensors.items() if key not in self._tensors}
        if held and 0 <= (missed := self.number - held) <= len(self._links):
            for link in list(self._links)[len(self._links) - missed :]:
                reply |= link
        else:
            reply |= {KEYFRAME.format(key): tensor for key, tensor in self._tensors.items()}
        return reply if version.number == self._version else reply | self._difference(version)

    def _advance(self, version: Version, rounds: float, keyframe: Tensors) -> None:
        self.number, self._version, self._rounds = self.number + 1, version.number, rounds
        self._tensors, self._last = keyframe, None

    def _difference(self, version: Version) -> Tensors:
        if not self._last or self._last[0] != version.number:
            self._last = version.number, {}
            for key, keyframe in self._tensors.items():
                self._last[1].update(self._codec.encode(key, version.tensors[key], minus=keyframe))
        return self._last[1]
