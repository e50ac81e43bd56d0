"""A run's further servers: running one as a child process, and giving each its slice."""

import contextlib
import socket
import time
from dataclasses import replace

from sparktrain import certificates
from sparktrain.driver.job import Job
from sparktrain.driver.server_process import ServerLostError, ServerProcess, WeightServer
from sparktrain.errors import ClusterError, ServerError
from sparktrain.protocol import routes
from sparktrain.protocol.client import Address, Client, UnreachableError
from sparktrain.protocol.followers import Ended
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.sliced_client import Following
from sparktrain.protocol.slicing import Slicing
from sparktrain.server import start as start_message
from sparktrain.settings import Listen
from sparktrain.state import snapshot_slices
from sparktrain.state.snapshot import Snapshot

POLL_SECONDS, PROBE_SECONDS = 0.05, 5.0
LOAD_SECONDS = 15.0  # Of silence, while a follower takes its slice.
SILENT_SECONDS = 60.0  # After which a follower's process is replaced, like one that has died.
RELEASE_SECONDS = 30.0  # An earlier follower may linger on the port.
MOST_DEATHS = 10  # Of a follower's process, under one parent.


def load_slices(server: ServerProcess, start: Snapshot, job: Job, patience: float) -> None:
    """Wait for every follower to announce itself, and send it its slice. `server` then knows their addresses."""
    plan, client = server.plan, server.client(PROBE_SECONDS)
    slicing, deadline, trouble = Slicing(start.layout, plan.servers), time.monotonic() + patience, ""
    while server.alive():
        found: list[tuple[Address | None, bool]] = [(None, False)]
        with contextlib.suppress(UnreachableError):
            found = client.followers()
        if not (missing := {number: address for number, (address, follows) in enumerate(found, 1) if not follows}):
            return server.lead(tuple(address for address, _ in found if address))
        if time.monotonic() > deadline:
            cause = trouble or "Check that it has been started, or that the cluster has a task slot for it."
            raise ClusterError(f"Weight server {min(missing)} has not come in {patience:g} s.\n{cause}")
        for number, address in missing.items():
            if not address:
                continue
            message = start_message.message({}, (plan, snapshot_slices.cut(start, slicing, number)))
            try:
                Client(address, LOAD_SECONDS, server.alive).call(routes.LOAD_SLICE, body=message)
                deadline = max(deadline, time.monotonic() + LOAD_SECONDS)
            except (UnreachableError, Refusal) as error:  # Another may take its place.
                trouble = f"{error} Its port must be open to the driver and the workers."
        job.wait(POLL_SECONDS)
    raise ServerLostError


def serve(following: Following, listen: Listen) -> str:
    """Be a follower until the run has ended, and return its outcome. A process that dies is replaced at once."""
    leader = following.leader
    listen = replace(listen, host=listen.host or _own_host(leader), token=leader.token)
    if listen.lacks_certificate:
        listen = replace(listen, tls=certificates.make(listen.hosts, leader.token))
    for deaths in range(MOST_DEATHS):
        config = {"following": replace(following, attempt=following.attempt + deaths)}
        process = WeightServer.once_port_is_free(lambda: WeightServer(listen, config, None), RELEASE_SECONDS)  # noqa: B023
        ended = Ended()
        try:
            process.wait_until_up()
            with contextlib.suppress(UnreachableError):
                while not ended.error:
                    ended = process.client(SILENT_SECONDS).call(routes.SLICE_ENDED)
        except (KeyboardInterrupt, SystemExit):
            process.abandon()  # The driver may have been interrupted too, and needs the slice to save the model.
            raise
        finally:
            process.stop()
        if ended.outcome:
            return ended.outcome
        if ended.error:
            raise ServerError(f"Weight server {following.server} has lost the driver's: {ended.error}")
    raise ServerError(f"Weight server {following.server} died {MOST_DEATHS} times. Its machine may lack memory.")


def _own_host(leader: Address) -> str:
    """The address by which this machine reaches the driver. Nothing is sent."""
    family, *_, address = min(socket.getaddrinfo(leader.host, leader.port), key=lambda one: one[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
