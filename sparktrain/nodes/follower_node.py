"""A further ps: it holds one slice of the weights, and needs no data and no folder of its own."""

import time
from dataclasses import replace
from typing import Any

from sparktrain import settings
from sparktrain.driver import followers
from sparktrain.errors import ServerError
from sparktrain.monitoring.progress import Progress
from sparktrain.nodes.config import NodeConfig
from sparktrain.nodes.finding import Finder
from sparktrain.protocol.sliced_client import Following
from sparktrain.settings import Deadlines


def serve(config: NodeConfig, index: int, host: str, port: int, bind_host: Any) -> None:
    """Returns once the run has finished, and raises if it ends in any other way."""
    say, count = Progress(verbose=config.verbose).say, config.training.num_servers
    if not (found := Finder(config, say).find(with_followers=False)):
        return say("The run has already finished")
    leader, attempt = found[0].address, time.time_ns() // 1_000_000
    listen = settings.listen(host=host, bind_host=bind_host, port=port, tls=bool(config.tls) and "auto")
    say(f"Server {index} of {count} holds its slice at {host}:{port}")
    following = Following(leader, index, count, attempt, Deadlines.from_environment().retry)
    try:
        outcome = followers.serve(following, replace(listen, tls=leader.url.startswith("https") or listen.tls))
    except ServerError:
        if not config.folder.has_finished(config.handshake):
            raise
        outcome = "finished"
    if outcome not in ("finished", "stopped"):
        raise ServerError(f"The run at {leader.url} has ended as {outcome}. Its first ps says why.")
    say("The run has finished")
