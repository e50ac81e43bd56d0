"""The routes that only nodes use."""

from __future__ import annotations

import json
from typing import Any

from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import MAX_TEXT, to_query
from sparktrain.protocol.nodes import LeaseRequest, SessionRequest

PROBE_SECONDS = 3.0  # For a request that is made again and again anyway.


class NodeClient(Client):
    def handshake(self) -> dict[str, Any]:
        return self._call("GET", "/v1/terms", {}, json.load)

    def seats(self) -> list[dict[str, Any]]:
        return self._call("GET", "/v1/seats", {}, json.load)["seats"]

    def attend(self, attendance: SessionRequest) -> dict[str, Any]:
        return self._tell("seat", attendance)

    def bid(self, bid: LeaseRequest) -> dict[str, Any]:
        return self._call("POST", "/v1/save-lease", to_query(bid), json.load)

    def end(self, outcome: str, failure: str | None) -> None:
        why = {"failure": failure.splitlines()[0].encode(errors="replace").decode()[:MAX_TEXT]} if failure else {}
        self._call("POST", "/v1/ending", {"outcome": outcome, **why}, json.load)
