"""The routes for nodes: the config handshake, their sessions, the save election, and the ending."""

import sparktrain
from sparktrain.protocol import nodes, routes
from sparktrain.server.gate import handles
from sparktrain.state.election import Election
from sparktrain.state.run import RunState


class NodeRoutes:
    """None of them waits or touches the weights, so each runs to its end before any other request goes on."""

    def __init__(self, state: RunState) -> None:
        self._state, self._ledger, self._election = state, state.ledger, Election(state.plan.run)
        self._ending: nodes.NodeEnding | None = None

    @handles(routes.HANDSHAKE)
    def handshake(self) -> nodes.HandshakeReply:
        plan = self._state.plan
        return nodes.HandshakeReply(run=plan.run, terms=plan.handshake, version=sparktrain.__version__)

    @handles(routes.SESSION)
    def session(self, request: nodes.SessionRequest) -> nodes.SessionReply:
        self._ledger.check_run(request)
        if request.leaving and request.trouble:  # First, since the trouble may be that there is no such worker.
            self._note_trouble(request, request.trouble.rstrip("."))
        status = self._ledger.renew(request, now := self._state.clock())
        session, ending = self._ledger.sessions.get(request.worker), self._ending
        return nodes.SessionReply(
            status=status,
            attempt=session.attempt if session else 0,
            host=session.last.host if session else None,
            silent_seconds=round(now - session.renewed, 3) if session else None,
            outcome=ending.outcome if ending else None,
            failure=ending.failure if ending else None,
        )

    @handles(routes.LEASE)
    def lease(self, request: nodes.LeaseRequest) -> nodes.LeaseReply:
        self._ledger.check_run(request)
        status = self._election.decide(request, now := self._state.clock(), closed=self._state.closed)
        lease = self._election.current(now)
        return nodes.LeaseReply(
            status=status,
            lease=lease.id if lease and status in ("granted", "renewed", "approved") else None,
            holder=lease.worker if lease else None,
            seconds_left=round(lease.expires - now, 3) if lease else None,
            version=self._state.weights.current.number,
            epoch=self._ledger.closed_epoch(),
        )

    @handles(routes.END_SESSIONS)
    def end_sessions(self, ending: nodes.NodeEnding) -> None:
        self._ending = ending

    def _note_trouble(self, request: nodes.SessionRequest, trouble: str) -> None:
        session, note = self._ledger.sessions.get(request.worker), self._state.note
        if session and session.last.process == request.process:
            note("left", request.worker, f"its process on {request.host} left: {trouble}")
        else:
            note("refused", request.worker, f"a process on {request.host} was refused this index: {trouble}")
