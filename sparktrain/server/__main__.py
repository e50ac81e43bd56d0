"""The server's process: `python -m sparktrain.server FD`, where FD is a listening socket.

Standard input brings the token, the TLS key and the state to start from (`start.py`). So no secret is in
a command line, environment or file. The pipe then stays open as a lifeline: when the parent closes it, or dies, the
server ends.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import resource
import sys
import time
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.errors import HaltServer

HEADER_SECONDS = 5
MAX_CONNECTIONS = 10_000


class _Application(BaseApplication):
    """Unlike gunicorn's command line, this reads no gunicorn.conf.py and no GUNICORN_CMD_ARGS."""

    def load_config(self) -> None:
        for name, value in {
            "bind": f"fd://{sys.argv[1]}",
            "workers": 1,
            "worker_class": "sparktrain.server.tls.Worker",
            "worker_connections": MAX_CONNECTIONS,
            "timeout": 0,  # A long step must not get the worker, and the run's state with it, killed.
            "graceful_timeout": 1,
            "keepalive": HEADER_SECONDS,  # In the gevent worker, this is the deadline for a request's headers.
            "pre_request": _close_after_reply,
            "child_exit": _never_respawn,
            "control_socket_disable": True,
            "loglevel": "warning",
        }.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        # This runs in gunicorn's worker, after gevent has patched it. The arbiter never holds the weights.
        import gevent

        from sparktrain.certificates import Credentials
        from sparktrain.server import start
        from sparktrain.server.app import create_app
        from sparktrain.server.tls import Worker
        from sparktrain.state.run import RunState

        pipe: Any = sys.stdin.buffer
        config = start.read_config(pipe)
        _keep_out_of_log(token := config["address"]["token"])
        if config["tls"]:
            Worker.use(Credentials(**config["tls"]))
        if "following" in config:
            return _follower_app(config)
        state = start.read_state(config, pipe, functools.partial(RunState, clock=time.monotonic))
        gevent.spawn(_wait_for_parents_end).link(lambda _: os._exit(0))
        return create_app(state, token)


def _follower_app(config: dict[str, Any]) -> Any:
    import gevent

    from sparktrain.protocol.client import Address
    from sparktrain.protocol.sliced_client import Following
    from sparktrain.server.follower import Follower
    from sparktrain.server.leader import end_process

    fields = config["following"]
    follower = Follower(Following(**fields | {"leader": Address(**fields["leader"])}), Address(**config["address"]))

    def follow() -> None:
        while not follower.ended:
            follower.follow()

    def end_with_parent() -> None:
        _wait_for_parents_end()
        follower.orphaned = time.monotonic()
        following.join()
        os._exit(0)

    following = gevent.spawn(follow)
    following.link_exception(lambda failed: end_process(f"a decision failed: {failed.exception!r}"))
    gevent.spawn(end_with_parent)
    return follower.app()


def _close_after_reply(_worker: Any, request: Any) -> None:
    # Bodies are read past gunicorn, so it cannot know where a next request would start.
    request.force_close()


def _never_respawn(arbiter: Any, _worker: Any) -> None:
    # A new worker would answer on the same port with the run's state gone.
    if arbiter.LISTENERS:
        raise HaltServer("the worker that held the weights has ended", 70)


def _keep_out_of_log(token: str) -> None:
    # gunicorn quotes a malformed header in its log.
    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = record.getMessage().replace(token, "TOKEN"), ()
        return True

    logging.getLogger("gunicorn.error").addFilter(redact)


def _wait_for_parents_end() -> None:
    from gevent.socket import wait_read

    wait_read(sys.stdin.fileno())


def _allow_connections() -> None:
    # The usual limit of 1,024 open files is fewer than the workers of a large cluster.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + 100
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))


if __name__ == "__main__":
    _allow_connections()
    _Application().run()
