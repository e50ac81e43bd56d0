"""The routes of the embedding tables, and the client's calls to them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from sparktrain.protocol.messages import RowPush, Slots
from sparktrain.protocol.routes import SAFETENSORS, Route
from sparktrain.protocol.tensors import Tensors, encode


@dataclass(frozen=True)
class VectorsApplied:
    table_version: Annotated[int, "Rises with every applied push of vectors."]


PREFETCH = Route(
    "prefetch",
    "POST",
    "/v1/tables/prefetch",
    "Vectors of the tables.",
    takes=(Slots,),
    body="A safetensors file with `T/ids` for some tables T.",
    needs_body=True,
    reply=SAFETENSORS,
)
PUSH_VECTORS = Route(
    "pushRows",
    "POST",
    "/v1/tables/updates",
    "Apply a push of vectors, once.",
    takes=(RowPush,),
    body="A safetensors file with `T/ids` and `T/deltas`, and optionally more.",
    needs_body=True,
    reply=VectorsApplied,
)


class TableCalls:
    """The tables' part of `Client`."""

    call: Callable[..., Any]

    def prefetch(self, ids: Tensors, *, slots: bool) -> Tensors:
        return self.call(PREFETCH, Slots(slots), body=encode(ids))

    def push_rows(self, push: RowPush, tensors: Tensors) -> None:
        self.call(PUSH_VECTORS, push, body=encode(tensors), read=json.load)
