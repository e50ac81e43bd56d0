import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from sparktrain.driver.server_process import ServerProcess
from sparktrain.errors import ServerError
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from tests.support.server import (
    ADAM,
    TOKEN,
    Http,
    body_of,
    gone,
    ones,
    serving,
    start_server,
    wait_until,
)

SIZE = 1 << 20  # Enough for a threaded BLAS to start its threads.


def processes_of(pid):
    arbiter = psutil.Process(pid)
    (worker,) = arbiter.children()
    return arbiter, worker


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A server that has done some work, started amid everything that could steer or expose it."""
    folder = tmp_path_factory.mktemp("hostile")
    for name in ("gunicorn.conf.py", "flask.py" if sys.version_info >= (3, 11) else "app.py"):
        (folder / name).write_text("raise SystemExit('a stray file was run')")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.chdir(folder)
        for name, value in {
            "FLASK_DEBUG": "1",
            "GUNICORN_CMD_ARGS": "--workers 3 --threads 4",
            "WEB_CONCURRENCY": "3",
            "SCRIPT_NAME": "/elsewhere",
            "OPENBLAS_NUM_THREADS": "4",
            "SPARKTRAIN_TOKEN": TOKEN,
            "MY_OWN_SECRET": TOKEN,
        }.items():
            patch.setenv(name, value)
        http = stack.enter_context(serving(ones(SIZE), optimizer=ADAM))
        patch.undo()
        assert http.push(body_of(np.full(SIZE, 0.5, np.float32))).version == 1
        assert http.push(b"junk").status == 400
        with socket.create_connection(("127.0.0.1", http.port), timeout=10) as connection:
            connection.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {TOKEN}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 400"
        yield http


def test_one_worker_with_one_thread_holds_the_weights(used):
    _, worker = processes_of(used.server.pid)
    assert worker.num_threads() == 1


def test_the_server_has_loaded_no_tensorflow_or_arrow(used):
    _, worker = processes_of(used.server.pid)
    packages = {part for one in worker.memory_maps() for part in Path(one.path).parts}
    assert "numpy" in packages
    assert not packages & {"tensorflow", "pyarrow", "h5py", "jaxlib", "torch"}


def test_the_token_is_in_no_command_line_environment_log_or_snapshot(used):
    for process in processes_of(used.server.pid):
        assert TOKEN not in str([process.cmdline(), process.environ()])
        assert TOKEN not in Path(f"/proc/{process.pid}/fd/2").read_text()
    assert TOKEN.encode() not in used.get("/v1/snapshot").body + used.get("/v1/status").body
    assert TOKEN not in repr([used.server.address, used.server.local, Listen(token=TOKEN)])


def test_flask_debug_opens_no_console(used):
    reply = used.get("/console")
    assert reply.error == (404, "not_found")
    assert b"\n " not in reply.body  # In debug mode, Flask indents its JSON.


def test_the_server_is_gone_after_stop_even_with_a_request_open():
    server = start_server()
    processes = processes_of(server.pid)
    with Http(server.address.port).begin_push(bytes(100), 0):
        server.stop()
    server.stop()
    wait_until(lambda: all(map(gone, processes)))
    assert not server.alive()
    assert not listening(server.address.port)


def test_the_server_is_gone_after_its_parent_is_killed():
    script = "from tests.support.server import *; s = start_server(); print(s.pid, flush=True); time.sleep(60)"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    ) as parent:
        try:
            processes = processes_of(int(parent.stdout.readline()))
        finally:
            parent.kill()
    wait_until(lambda: all(map(gone, processes)))


def test_a_killed_worker_is_not_replaced_by_one_with_the_first_weights():
    with serving() as http:
        _, worker = processes_of(http.server.pid)
        worker.kill()
        wait_until(lambda: not http.server.alive())
        assert not listening(http.port)
        assert "SIGKILL" in http.server.last_words()


def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "flask.py").write_text("raise ImportError('Flask is broken here')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ServerError, match=r"did not start: .*Flask is broken here"):
        start_server(ones(SIZE))


@pytest.fixture
def taken():
    """A port that is held, and whose successor is free."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as holder, socket.socket() as probe:
            port = holder.getsockname()[1]
            try:
                probe.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            probe.close()
            yield port
            return


def test_a_taken_port_is_an_error_in_the_caller(taken):
    children = psutil.Process().children()
    with pytest.raises(ServerError, match=f"port {taken} is in use"):
        start_server(ports=range(taken, taken + 1))
    assert psutil.Process().children() == children


def test_a_range_gives_its_first_free_port_and_then_a_clear_error(taken):
    with serving(ports=range(taken, taken + 2)) as http:
        assert http.port == taken + 1
        with pytest.raises(ServerError, match=f"ports {taken} to {taken + 1} are all in use"):
            start_server(ports=range(taken, taken + 2))


def test_the_advertised_host_need_not_be_the_one_listened_on():
    server = ServerProcess(
        Listen(host="driver.example", bind_host="127.0.0.1", token=TOKEN, tls=False), Plan("run", 1, ADAM), ones()
    )
    try:
        assert server.address.url == f"http://driver.example:{server.local.port}"
        ours = {server.pid, *(child.pid for child in psutil.Process(server.pid).children())}
        sockets = [one for one in psutil.net_connections() if one.pid in ours]
        assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    finally:
        server.stop()


def test_a_host_that_is_not_this_machines_names_the_setting(monkeypatch):
    def refuse(*_, **__):
        raise OSError(99, os.strerror(99))

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(ServerError, match=r"cannot listen on 127\.0\.0\.1.*\nSet bind_host"):
        start_server()
