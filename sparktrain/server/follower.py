"""A further server. It announces itself to the leader, gets its slice from the driver, and applies the decisions.

It outlives any one start of the leader: after a restore, the driver sends it a slice again.
"""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from flask import Flask, Response, g

from sparktrain.embeddings.protocol import PREFETCH
from sparktrain.embeddings.server.tables import MAX_REQUEST_BYTES
from sparktrain.monitoring.tensor_statistics import TensorStatistics
from sparktrain.protocol import replies, routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.protocol.followers import After, Decided, Ended, Report, Sliced, Sync, Upload
from sparktrain.protocol.messages import Refusal, Slots
from sparktrain.protocol.sliced_client import Following
from sparktrain.protocol.status import TableStatus
from sparktrain.server import bodies, gate, start
from sparktrain.server.access import Access
from sparktrain.server.gate import handles
from sparktrain.server.leader import Signal
from sparktrain.server.load import METER
from sparktrain.state.replica import Replica

SYNC_SECONDS = 10.0
WAIT_SECONDS = 30.0  # For a decision. The leader may keep an upload in line for 20.
ENDING_SECONDS = 0.5
# A follower whose parent has gone stays this long, unless the last snapshot is being taken: Ctrl-C ends Spark's tasks
# at once, and the driver has yet to save the model.
LINGER_SECONDS = 20.0


class Follower:
    def __init__(self, following: Following, address: Address, clock: Callable[[], float] = time.monotonic) -> None:
        self._following, self._address, self._clock = following, address, clock
        self._leader = Client(following.leader, SYNC_SECONDS, lambda: not (self._outcome or self.orphaned))
        self._outcome: str | None = None  # It stays as long as the leader does, since nodes fetch the final weights.
        self.replica: Replica | None = None
        self._changed, self._heard = Signal(), clock()
        self.ended: Ended | None = None
        self.orphaned: float | None = None  # Since when.

    def app(self) -> Flask:
        return gate.flask_app([self], Access(self._address.token), lambda: False)

    def follow(self) -> None:
        """Ask for the next decisions, and apply them. Call it until it has `ended`."""
        replica = self.replica
        try:
            decided = self._sync(replica.expire() if replica else {}, wait=True)
        except (Refusal, UnreachableError) as error:
            is_final = isinstance(error, Refusal) or self._outcome or self.orphaned
            if is_final or self._clock() - self._heard > self._following.patience:
                self.ended = Ended(self._outcome, str(error))
        else:
            self._heard, self._outcome = self._clock(), decided.outcome
            if replica:
                replica.apply(decided.decisions)
            if self.orphaned and not decided.closed and self._heard - self.orphaned > LINGER_SECONDS:
                self.ended = Ended(error="its parent has gone")
        self._changed.send()

    @handles(routes.HEALTH)
    def health(self) -> replies.Health:
        return replies.Health()

    @handles(routes.SLICE_ENDED)
    def ending(self) -> Ended:
        self._changed.wait(lambda: self.ended, ENDING_SECONDS)
        return self.ended or Ended()

    @handles(routes.LOAD_SLICE)
    def load(self) -> None:
        config = start.read_config(g.connection)
        is_repeat = lambda: self.replica and self.replica.run == config["plan"]["run"]  # noqa: E731
        if not is_repeat():
            self.replica = None  # To free its memory first.
            build = partial(Replica, server=self._following.server, clock=self._clock)
            replica = start.read_state(config, g.connection, build)
            if not is_repeat():
                self.replica, self._statistics = replica, TensorStatistics(replica.slice.layout)
        self._report({})

    @handles(routes.UPLOAD)
    def upload(self, named: Upload) -> None:
        replica = self._once(lambda replica: named.upload in replica.staged)
        staged, layout = replica.staged[named.upload], replica.slice.layout
        staged.due, header = None, bodies.most_header_bytes(2 * len(layout.weights) + 16 * len(layout.tables))
        limit = MAX_REQUEST_BYTES if staged.kind == "vectors" else 8 + header + layout.nbytes
        try:
            with METER.transfer():
                tensors, _ = bodies.read(limit, header, lambda entries: replica.check_entries(staged, entries))
            report = replica.stage(staged, tensors)
        except Refusal as refusal:
            report = Report(refusal.args)
        self._report({named.upload: report})

    @handles(routes.DOWNLOAD)
    def download(self, wanted: After) -> Response:
        replica = self._after(wanted)
        if not (offer := replica.offers.pop(wanted.after, None)):
            raise Refusal("busy", "that reply is no longer kept; ask the leader again")
        g.held.enter_context(offer.held)
        g.held.enter_context(METER.transfer())
        return bodies.stream(offer.encoded)

    @handles(PREFETCH)
    def prefetch(self, wanted: Slots, _sliced: Sliced, seen: After) -> Response:
        own = self._after(seen).slice.tables
        g.held.enter_context(METER.transfer())
        ids, _ = bodies.read(MAX_REQUEST_BYTES, bodies.most_header_bytes(len(own.stores)), own.check_prefetch)
        return bodies.stream(wire.encode(own.prefetch(ids, slots=wanted.slots)))

    @handles(routes.TENSORS)
    def tensors(self) -> replies.TensorsReply:
        current = self._once(lambda _: True).slice.weights.current
        return self._statistics.of(current)

    def _after(self, wanted: After) -> Replica:
        replica = self._once(lambda one: wanted.run not in (None, one.run) or one.applied >= wanted.after)
        if wanted.run not in (None, replica.run):
            raise Refusal("wrong_run", "the servers have been started again")
        return replica

    def _once(self, condition: Callable[[Replica], bool]) -> Replica:
        replica = self.replica
        if not (replica and self._changed.wait(partial(condition, replica), WAIT_SECONDS)):
            raise Refusal("busy", "the leader's decision has not come; try again")
        return replica

    def _report(self, reports: dict[str, Report]) -> None:
        with contextlib.suppress(Refusal, UnreachableError):  # The caller will try again.
            self._sync(reports, wait=False)

    def _sync(self, reports: dict[str, Report], *, wait: bool) -> Decided:
        following, address, replica = self._following, self._address, self.replica
        status = METER.status(following.server, replica.slice.layout.nbytes if replica else 0)
        sync = Sync(
            status=replace(status, host=address.host, port=address.port),
            servers=following.servers,
            attempt=following.attempt,
            certificate=address.certificate,
            wait=wait,
            outcome=self._outcome,
            reports=reports,
        )
        if replica:
            described = [TableStatus(**one) for one in replica.slice.tables.describe()["tables"]]
            sync = replace(sync, run=replica.run, applied=replica.applied, tables=described)
            sync = replace(sync, steps=replica.steps) if wait else sync
        return self._leader.call(routes.SYNC, body=wire.Encoded([memoryview(json.dumps(asdict(sync)).encode())]))
