"""A connection to the server. Under TLS it goes by the certificate alone, and not by its names, issuer or dates."""

from __future__ import annotations

import contextlib
import functools
import http.client
import socket
import ssl
from collections.abc import Callable, Iterator

from sparktrain import certificates


class UntrustedError(Exception):
    """Nothing has been sent. Its text can follow "The server at URL"."""


class NoTlsError(UntrustedError):
    """The server speaks plain HTTP."""


def pinned(host: str, port: int | None, certificate: str, seconds: float) -> http.client.HTTPConnection:
    """A connection, not open yet, that trusts this certificate and no other."""

    def check(shown: bytes) -> None:
        if shown != (trusted := certificates.der(certificate)):
            found, wanted = (certificates.fingerprint(one)[:23] for one in (shown, trusted))
            raise UntrustedError(f"has another certificate than the run's: its SHA-256 begins {found}, not {wanted}")

    return _Checked(host, port, check, seconds)


def proved_by(host: str, port: int | None, token: str, seconds: float) -> http.client.HTTPConnection:
    """A connection, not open yet, that trusts a certificate which was made with `token`."""

    def check(shown: bytes) -> None:
        if not certificates.is_proved(shown, token):
            raise UntrustedError("has a certificate that was not made with this token")

    return _Checked(host, port, check, seconds)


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


class _Checked(http.client.HTTPSConnection):
    def __init__(self, host: str, port: int | None, check: Callable[[bytes], None], seconds: float) -> None:
        super().__init__(host, port, timeout=seconds, context=_context())
        self._check = check

    def connect(self) -> None:
        try:
            super().connect()
        except ssl.SSLError as error:
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise NoTlsError("does not use TLS") from None
            raise
        # The handshake has shown that the server has this certificate's key.
        self._check(self.sock.getpeercert(binary_form=True) or b"")


@functools.cache
def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # `_Checked` makes the stricter check.
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
