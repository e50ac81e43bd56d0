"""Headless Chromium, which can reach nothing but loopback, and a proxy that serves a server under a path prefix."""

import contextlib
import http.client
import http.server
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]
PATIENCE_MS = 30_000
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}  # Options for `tab`.

needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # As root, Chromium does not start with its sandbox.
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS, chromium_sandbox=os.geteuid() != 0)


@contextlib.contextmanager
def tab(browser, **options):
    """A page with no cookies. It fails the test if a script raises, or the content policy blocks something."""
    with contextlib.closing(browser.new_context(**options)) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert faults == []


def swipe(page, x, y, pixels):
    """Move a finger to the right, which Playwright cannot. It rests at the end, or the next tap would stop a fling."""
    session = page.context.new_cdp_session(page)
    for kind, share in (("touchStart", 0), ("touchMove", 0.5), ("touchMove", 1), ("touchEnd", None)):
        page.wait_for_timeout(200 * (share is None))
        points = [] if share is None else [{"x": x + share * pixels, "y": y}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


@contextlib.contextmanager
def plain_chromium(folder):
    """Yields a function that sends it a DevTools command. Under Playwright, no tab is ever hidden or throttled."""
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE_MS / 1000)
    flags = [*FLAGS, "--headless", "--remote-debugging-pipe", f"--user-data-dir={folder}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with theirs:
        process = subprocess.Popen(command, stdin=theirs, start_new_session=True)
    numbers = itertools.count(1)

    def send(method, session=None, **params):
        message = {"id": next(numbers), "method": method, "params": params}
        ours.sendall(json.dumps(message | ({"sessionId": session} if session else {})).encode() + b"\0")
        while True:
            reply = json.loads(b"".join(iter(lambda: ours.recv(1) or b"\0", b"\0")))
            if reply.get("id") == message["id"]:
                assert "error" not in reply, reply
                return reply["result"]

    try:
        yield send
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        ours.close()


@contextlib.contextmanager
def prefixed(port, prefix, *, cookies=True):
    """Yields the URL of the prefix. The proxy strips it, and tells the server nothing about it."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                connection.request("GET", "/" + self.path.removeprefix(prefix).lstrip("/"), headers=dict(self.headers))
                reply = connection.getresponse()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name != "Transfer-Encoding" and (cookies or name != "Set-Cookie"):
                        self.send_header(name, value)
                self.end_headers()
                with contextlib.suppress(OSError, http.client.IncompleteRead):  # A held request may be cut off.
                    self.wfile.write(reply.read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()
