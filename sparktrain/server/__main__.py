"""The server's process: `python -m sparktrain.server FD`, where FD is a listening socket.

Standard input brings one line of JSON (token, TLS key, plan, sizes), and then the state to start from. So no secret is
in a command line, environment or file. The pipe then stays open as a lifeline: when the parent closes it, or dies, the
server ends.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import resource
import sys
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
        from sparktrain.server.app import create_app, read_state
        from sparktrain.server.tls import Worker

        config = json.loads(sys.stdin.buffer.readline())
        state = read_state(config, sys.stdin.buffer)  # type: ignore[arg-type]
        _keep_out_of_log(config["token"])
        if config.get("tls"):
            Worker.use(Credentials(**config["tls"]))
        gevent.spawn(_end_with_parent)
        return create_app(state, config["token"])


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


def _end_with_parent() -> None:
    from gevent.socket import wait_read

    wait_read(sys.stdin.fileno())
    os._exit(0)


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
