"""A snapshot to and from the parts that several servers hold. The whole does not show how many they were."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.embeddings.contents import Contents
from sparktrain.protocol import spool
from sparktrain.protocol.slicing import Slicing, union
from sparktrain.protocol.tensors import Streamed, Tensors, prefixed, under
from sparktrain.state.snapshot import Snapshot


def cut(whole: Snapshot, slicing: Slicing, server: int) -> Snapshot:
    """What one server starts from. It keeps the whole model's layout."""
    if slicing.servers == 1:
        return whole
    slots: Tensors = {}
    for key, pieces in slicing.pieces.items():
        for piece in (one for one in pieces if one.server == server):
            own = under(key, whole.slots)
            if len(pieces) > 1:
                own = {name: np.asarray(one)[piece.values] if one.shape else one for name, one in own.items()}
                if "v_sum" in own:
                    own["v_sum"] = np.array(own["v"].sum(dtype=np.float64))
            slots |= prefixed(piece.weight.key, own)
    weights, good = slicing.cut(whole.weights, server), whole.good
    if good:  # Where the good version differs at all, every server must have one.
        good = slicing.cut({one.key: whole.weights[one.key] for one in whole.layout.merged} | good, server)
    tables = {key: _rows(one, slicing.rows_of(one.ids)[server]) for key, one in whole.tables.items()}
    return replace(
        whole, weights=weights, good=good, slots=slots, tables=tables, local_state={} if server else whole.local_state
    )


def joined(parts: Sequence[Snapshot], slicing: Slicing) -> Snapshot:
    """The leader's part comes first. Large tensors and tables are put together on the local disk."""
    keep, slots = spool.Spool().keep, union([part.slots for part in parts])
    for key, pieces in slicing.pieces.items():
        for name in under(pieces[0].weight.key, slots) if len(pieces) > 1 else ():
            some = [slots.pop(f"{piece.weight.key}/{name}") for piece in pieces]
            if some[0].shape:
                slots[f"{key}/{name}"] = keep(key, np.concatenate(some))
            else:  # Counts of steps are the same in every piece.
                slots[f"{key}/{name}"] = np.asarray(sum(some)) if name == "v_sum" else some[0]
    return replace(
        parts[0],
        weights=slicing.joined(union([part.weights for part in parts]), keep),
        good=slicing.joined(union([part.good for part in parts]), keep),
        slots=slots,
        tables={key: _stacked([part.tables[key] for part in parts]) for key in parts[0].tables},
    )


def read_part(reply: Any) -> Snapshot:
    """From an HTTP reply, and onto the local disk."""
    return Snapshot.decode(reply, reply.length or 0, checksum=False, spooled=True, mapped=True)


def _rows(contents: Contents, rows: np.ndarray) -> Contents:
    """They are read only as they are sent."""

    def lazily(tensor: np.ndarray) -> Streamed:
        return Streamed(tensor.dtype, (len(rows), *tensor.shape[1:]), lambda span: tensor[rows[span]])

    return Contents.of(contents.seed, {name: lazily(one) for name, one in contents.tensors.items()})  # type: ignore[misc]


def _stacked(parts: Sequence[Contents]) -> Contents:
    count, tensors = sum(len(part.ids) for part in parts), {}
    for name, first in parts[0].tensors.items():
        whole = spool.on_disk((count, *first.shape[1:]), first.dtype)
        tensors[name] = np.concatenate([part.tensors[name] for part in parts], out=whole)
    return Contents.of(parts[0].seed, tensors)
