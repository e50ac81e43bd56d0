"""What a server starts from: JSON with its settings, a snapshot, and then the tables' vectors in small pieces.

So no table is in a server's memory twice. It comes on standard input, except for a follower's slice.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from sparktrain.embeddings.contents import Contents
from sparktrain.protocol import tensors as wire
from sparktrain.state.plan import Plan
from sparktrain.state.slice import Slice
from sparktrain.state.snapshot import Snapshot

PIECE_BYTES = 16 << 20


class _HasSlice(Protocol):
    slice: Slice


State = TypeVar("State", bound=_HasSlice)


def message(config: Mapping[str, Any], state: tuple[Plan, Snapshot] | None) -> wire.Encoded:
    files = []
    if state:
        plan, start = state
        empty = {key: Contents.empty(one.seed, one.vectors.shape[1]) for key, one in start.tables.items()}
        pieces = [(key, wire.encode(piece)) for key, one in start.tables.items() for piece in one.pieces(PIECE_BYTES)]
        files = [replace(start, tables=empty, callbacks={}).encode(checksum=False), *(piece for _, piece in pieces)]
        sizes = [(key, piece.size) for key, piece in pieces]
        config = {**config, "plan": plan.to_json(), "size": files[0].size, "pieces": sizes}
    text = json.dumps(config, default=vars).encode()
    return wire.Encoded(
        [memoryview(len(text).to_bytes(8, "little") + text), *(part for one in files for part in one.parts)]
    )


def read_config(source: wire.Readable) -> dict[str, Any]:
    return json.loads(wire.read_exactly(source, int.from_bytes(wire.read_exactly(source, 8), "little")))


def read_state(config: Mapping[str, Any], source: wire.Readable, build: Callable[[Plan, Snapshot], State]) -> State:
    state = build(Plan.from_json(config["plan"]), Snapshot.decode(source, config["size"], checksum=False))
    state.slice.slots_shared = False  # Nothing else has the snapshot, so the first merge needs no copy of its moments.
    for key, size in config["pieces"]:
        store = state.slice.tables.stores[key]
        store.load(Contents.of(store.seed, wire.decode(source, size)[0]))
    return state
