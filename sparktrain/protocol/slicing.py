"""Which server holds which weights and which vectors. Every process works it out alike, from the layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparktrain.embeddings.contents import scramble
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Keep, Tensors

SMALLEST_CUT = 1 << 16  # Values. A smaller tensor always stays whole.
SLACK = 1.05  # A tensor stays whole if that takes its server no further above an even share.


@dataclass(frozen=True)
class Piece:
    """A tensor, or some rows of one. Servers merge it as they would a tensor of its own."""

    weight: Weight
    server: int
    values: slice  # Of the flat tensor.


class Slicing:
    """Server 0 is the leader, on the driver. It also holds whatever could make a merge fail: see `Replica.merge`."""

    def __init__(self, layout: Layout, servers: int = 1) -> None:
        self.servers, self._whole = servers, layout
        self.pieces = {one.key: [Piece(one, 0, slice(0, one.size))] for one in layout.weights}
        movable = [one for one in layout.trainable if one.dtype != "float16" and servers > 1]
        total = sum(one.size for one in layout.merged)
        sizes = [total - sum(one.size for one in movable)] + [0] * (servers - 1)
        for weight in sorted(movable, key=lambda one: -one.size):
            self.pieces[weight.key] = _placed(weight, sizes, total / servers)
        pieces = [piece for some in self.pieces.values() for piece in some]
        self._owners = {piece.weight.key: piece.server for piece in pieces}
        # As a model whose tensors are the pieces: all of them, and those of each server.
        self.layout = replace(layout, weights=tuple(piece.weight for piece in pieces))
        self.layouts = [
            replace(layout, weights=tuple(piece.weight for piece in pieces if piece.server == server))
            for server in range(servers)
        ]

    def cut(self, tensors: Tensors, server: int | None = None) -> Tensors:
        """With pieces in place of the tensors that are cut. With `server`, only those that it holds."""
        found = {name: tensor for name, tensor in tensors.items() if name not in self.pieces and not server}
        for key in self.pieces.keys() & tensors.keys():
            for piece in (one for one in self.pieces[key] if server in (None, one.server)):
                one, tensor = piece.weight, tensors[key]
                found[one.key] = tensor if one.key == key else np.ravel(tensor)[piece.values].reshape(one.shape)
        return found

    def joined(self, tensors: Tensors, keep: Keep | None = None) -> Tensors:
        """The reverse of `cut`."""
        found = dict(tensors)
        for key, pieces in self.pieces.items():
            if len(pieces) > 1 and pieces[0].weight.key in found:
                whole = np.concatenate([found.pop(piece.weight.key) for piece in pieces])
                whole = whole.reshape(self._whole.by_key[key].shape)
                found[key] = keep(key, whole) if keep else whole
        return found

    def dealt(self, pieces: Tensors) -> list[Tensors]:
        """For each server its pieces, with their companions. Any other tensor is the leader's."""
        parts: list[Tensors] = [{} for _ in range(self.servers)]
        for name, tensor in pieces.items():
            parts[self._owners.get(name.partition("/")[0], 0)][name] = tensor
        return parts

    def rows_of(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each server, the positions of the ids whose vectors it holds."""
        # The high bits, since a server's index goes by the low ones.
        owners = (scramble(ids.view(np.uint64)) >> np.uint64(40)) % np.uint64(self.servers)
        return [np.flatnonzero(owners == server) for server in range(self.servers)]


def union(parts: Sequence[Mapping[str, np.ndarray]]) -> Tensors:
    return {name: tensor for part in parts for name, tensor in part.items()}


def _placed(weight: Weight, sizes: list[int], even: float) -> list[Piece]:
    """On the servers that hold least so far. It adds to their `sizes`."""
    width = weight.shape[-1] if weight.shape and weight.size >= len(sizes) * weight.shape[-1] else 1
    pieces: list[Piece] = []
    start = 0
    while start < weight.size or not pieces:
        server, count = sizes.index(min(sizes)), weight.size - start
        if weight.size >= SMALLEST_CUT and sizes[server] + count > SLACK * even:
            count = min(count, width * max(1, math.ceil((even - sizes[server]) / width)))
        shape = (count // width, width) if width > 1 else (count,)
        part = weight if count == weight.size else replace(weight, key=f"{weight.key}.{len(pieces)}", shape=shape)
        pieces.append(Piece(part, server, slice(start, start + count)))
        sizes[server] += count
        start += count
    return pieces
