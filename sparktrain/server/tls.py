"""gunicorn's gevent worker, with TLS where the run has it. Each handshake has its own greenlet, and a deadline."""

import contextlib
import socket
import ssl
from typing import Any

import gevent
import gevent.ssl
from gunicorn.workers.ggevent import GeventWorker

from sparktrain import certificates
from sparktrain.certificates import Credentials
from sparktrain.protocol.messages import NEEDS_TLS_STATUS

HANDSHAKE_SECONDS = 5
_HANDSHAKE = b"\x16"  # The first byte of every TLS connection, and of no HTTP request.


class Worker(GeventWorker):
    context: ssl.SSLContext | None = None

    @classmethod
    def use(cls, credentials: Credentials) -> None:
        cls.context = context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_2, 0
        certificates.load_into(context, credentials)

    def handle(self, listener: Any, client: Any, address: Any) -> None:
        with contextlib.closing(client):
            secured = None
            with contextlib.suppress(OSError), gevent.Timeout(HANDSHAKE_SECONDS, False):
                secured = self._secured(client)
            if secured:
                super().handle(listener, secured, address)

    def _secured(self, client: Any) -> Any:
        """The socket to read the request from. A client that speaks the other protocol is told so at once."""
        client.setblocking(True)
        first = client.recv(1, socket.MSG_PEEK)
        if self.context and first == _HANDSHAKE:
            return self.context.wrap_socket(client, server_side=True)
        if self.context and first:
            _turn_away(client, f"{NEEDS_TLS_STATUS} Upgrade Required", "This server takes only TLS. Use https://.")
        elif first == _HANDSHAKE:
            _turn_away(client, "400 Bad Request", "This server does not use TLS. Use http://.")
        elif first:
            return client
        return None


def _turn_away(client: Any, status: str, text: str) -> None:
    headers = f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close"
    client.sendall(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{text}\n".encode())
    client.shutdown(socket.SHUT_WR)
    while client.recv(1 << 16):  # Closing on unread bytes can destroy the reply in transit.
        gevent.sleep(0)
