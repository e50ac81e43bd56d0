"""A connection to the server. Under TLS it trusts one certificate, whatever the server's name, issuer or dates."""

from __future__ import annotations

import contextlib
import functools
import http.client
import socket
import ssl
from collections.abc import Iterator

from sparktrain import certificates


class UntrustedError(Exception):
    """Nothing has been sent. Its text can follow "The server at URL"."""


def connection_to(host: str, port: int | None, certificate: str | None, seconds: float) -> http.client.HTTPConnection:
    """It is not open yet."""
    if certificate is None:
        return http.client.HTTPConnection(host, port, timeout=seconds)
    return _Pinned(host, port, certificates.der(certificate), seconds)


@contextlib.contextmanager
def full_packets(sock: socket.socket) -> Iterator[None]:
    """For sending a body. TLS writes 16 KiB at a time, and each would go alone, and wake the reader."""
    if not isinstance(sock, ssl.SSLSocket):
        yield
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)


class _Pinned(http.client.HTTPSConnection):
    def __init__(self, host: str, port: int | None, trusted: bytes, seconds: float) -> None:
        super().__init__(host, port, timeout=seconds, context=_context())
        self._trusted = trusted

    def connect(self) -> None:
        try:
            super().connect()
        except ssl.SSLError as error:
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise UntrustedError("does not use TLS") from None
            raise
        # The handshake has shown that the server has this certificate's key.
        if (shown := self.sock.getpeercert(binary_form=True)) != self._trusted:
            self.close()
            found, wanted = (certificates.fingerprint(one or b"")[:23] for one in (shown, self._trusted))
            raise UntrustedError(f"has another certificate than the run's: its SHA-256 begins {found}, not {wanted}")


@functools.cache
def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # `_Pinned` makes the stricter check.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
