"""A loopback proxy between workers and server, with which a test strikes at an exact point of a run."""

import contextlib
import json
import socket
import socketserver
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

import psutil

FRONT, BACK = "127.0.0.2", "127.0.0.3"
PATIENCE = 120


def wait_until(condition, what="a condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.05)
    return result


def descendants(word, pid=None):
    """The live processes under this one, or under `pid`, with `word` among their arguments."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if word in process.cmdline():
                found.append(process)
    return found


def servers(pid=None):
    return descendants("sparktrain.server", pid)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def refusal(code):
    body = json.dumps({"code": code, "message": "a fault was injected"}).encode()
    return b"HTTP/1.1 400 Bad Request\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


@dataclass(frozen=True)
class Request:
    port: int
    raw: bytes

    def forward(self):
        with socket.create_connection((BACK, self.port), PATIENCE) as upstream:
            upstream.sendall(self.raw)
            return b"".join(iter(lambda: upstream.recv(1 << 16), b""))


class Relay(socketserver.ThreadingTCPServer):
    """Give SparkModel `**relay.options`. A fault that fails is raised when the `with` block ends."""

    daemon_threads = True

    def __init__(self):
        super().__init__((FRONT, 0), _Handler)
        self.port = self.server_address[1]
        self.options = {"host": FRONT, "bind_host": BACK, "port": self.port}
        self.faults, self.errors, self.paths = {}, [], []

    def at_push(self, worker, seq, fault):
        """The first time this push comes, `fault(request)` gives the reply, or None to hang up."""
        self.faults[str(worker), str(seq)] = fault

    def line_up(self, workers):
        """Hold their first pushes until all have come. Otherwise one that starts early could train the others' rows."""
        everyone = threading.Barrier(workers, timeout=2 * PATIENCE)

        def meet(request):
            everyone.wait()
            return request.forward()

        for worker in range(workers):
            self.at_push(worker, 1, meet)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, kind, *_):
        self.shutdown()
        self.server_close()
        if self.errors:
            raise self.errors[0]
        assert kind or not self.faults, f"These pushes never came: {list(self.faults)}"


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = []
        while (line := self.rfile.readline()).strip():
            head.append(line)
        if not head:
            return
        size = next((int(line.split()[1]) for line in head if line.lower().startswith(b"content-length")), 0)
        request = Request(self.server.port, b"".join([*head, b"\r\n", self.rfile.read(size)]))
        url = urlsplit(head[0].split()[1].decode())
        query = dict(parse_qsl(url.query))
        self.server.paths.append(url.path)
        fault = self.server.faults.pop((query.get("worker"), query.get("seq")), Request.forward)
        try:
            self.wfile.write(fault(request) or b"")
        except OSError:  # One end has gone, which the other learns as the connection closes.
            pass
        except Exception as error:
            self.server.errors.append(error)
