"""The routes of the embedding tables, and the client's calls to them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from sparktrain.protocol.followers import After, Sliced
from sparktrain.protocol.messages import RowPush, Slots
from sparktrain.protocol.routes import SAFETENSORS, post
from sparktrain.protocol.tensors import Tensors, encode


@dataclass(frozen=True)
class VectorsApplied:
    table_version: Annotated[int, "Rises with every applied push of vectors."]


_IDS = "A safetensors file with `T/ids` for some tables T."
_DELTAS = "A safetensors file with `T/ids` and `T/deltas`, and optionally more."
PREFETCH = post(
    "/v1/tables/prefetch", "prefetch", "Some vectors.", [Slots, Sliced, After], SAFETENSORS, body=_IDS, needs_body=True
)
PUSH_VECTORS = post(
    "/v1/tables/updates",
    "pushRows",
    "Apply vectors, once.",
    [RowPush, Sliced],
    VectorsApplied,
    body=_DELTAS,
    needs_body=True,
)


class TableCalls:
    """The tables' part of `Client`."""

    call: Callable[..., Any]

    def prefetch(self, ids: Tensors, *, slots: bool) -> Tensors:
        return self.call(PREFETCH, Slots(slots), body=encode(ids))

    def push_rows(self, push: RowPush, tensors: Tensors) -> None:
        self.call(PUSH_VECTORS, push, body=encode(tensors), read=json.load)
