"""How a node finds the first ps: it waits for it to come, and for a token and a certificate that fit."""

import time
from collections.abc import Callable
from dataclasses import replace

from sparktrain import certificates, checks, tokens
from sparktrain.errors import ServerError, SettingError
from sparktrain.nodes.config import PROBE_SECONDS, NodeConfig
from sparktrain.nodes.session import gone
from sparktrain.protocol.client import Address, Client, UnreachableError, WrongServerError
from sparktrain.protocol.connections import NoTlsError, OtherTokenError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import HandshakeReply
from sparktrain.settings import Deadlines

POLL_SECONDS = 0.5


class Finder:
    def __init__(self, config: NodeConfig, say: Callable[[str], None]) -> None:
        self._config, self._say, self._deadlines = config, say, Deadlines.from_environment()
        self._may_be_plain = config.tls == "auto" and certificates.is_loopback(config.host)
        self._url = Address(config.host, config.port, "", by_token=bool(config.tls) and not self._may_be_plain).url

    def find(self, *, with_followers: bool) -> tuple[Client, HandshakeReply] | None:
        """None if it has come and gone. The token is read anew each time, since the ps may yet write or replace it."""
        config, began, refused, told = self._config, time.monotonic(), None, False
        while True:
            token = tokens.from_environment() or (config.folder.token.exists() and tokens.read(config.folder.token))
            address = Address(config.host, config.port, checks.token("token", token or "none"))
            if config.tls:
                address = replace(address, certificate=self._own_certificate(), by_token=True)
            try:
                client, reply = self._greet(address)
                others = client.followers() if with_followers else []
                if all(follows for _, follows in others):
                    client.address = replace(client.address, followers=tuple(one for one, _ in others if one))
                    return client, reply
                began = time.monotonic()  # The ps has its own deadline for the other servers.
            except (Refusal, OtherTokenError) as refusal:
                if isinstance(refusal, Refusal) and refusal.code not in ("unauthorized", "view_only"):
                    raise ServerError(f"The server at {self._url} refused the worker: {refusal}.") from None
                refused = refused or time.monotonic()
                # A file may take a moment to show on another machine.
                if tokens.from_environment() or time.monotonic() - refused > self._deadlines.connect:
                    raise self._token_error(has_one=bool(token)) from None
            except UnreachableError as error:
                refused = None
                if config.folder.has_finished(config.handshake):
                    return None
                if isinstance(error, WrongServerError):
                    raise
                config.folder.require_same_run(config.handshake)  # The ps would refuse it too, and so never come.
                if time.monotonic() - began > self._deadlines.retry:
                    raise gone(self._url, self._deadlines.retry, error) from None
            if not told:
                self._say(f"Waiting for the ps at {self._url}")
                told = True
            time.sleep(POLL_SECONDS)

    def _greet(self, address: Address) -> tuple[Client, HandshakeReply]:
        """TLS comes first also on loopback, since a port there may be forwarded to another machine."""
        try:
            return (client := Client(address, PROBE_SECONDS)), client.handshake()
        except WrongServerError as error:
            if isinstance(error.__cause__, OtherTokenError):
                raise error.__cause__ from None
            if isinstance(error.__cause__, NoTlsError) and self._may_be_plain:
                return self._greet(Address(address.host, address.port, address.token))
            raise

    def _own_certificate(self) -> str | None:
        """The user's, which the token cannot prove. A worker needs no key."""
        if isinstance(tls := self._config.tls, tuple):
            return certificates.read_certificate(tls[0])
        return certificates.users_own(self._config.folder.certificate)

    def _token_error(self, *, has_one: bool) -> SettingError:
        file = self._config.folder.token
        source = "SPARKTRAIN_TOKEN" if tokens.from_environment() else file
        cause = f"refused the token in {source}" if has_one else f"wants a token, and there is none in {file}"
        return SettingError(
            f"The ps at {self._url} {cause}.\n"
            "Give all nodes the same SPARKTRAIN_TOKEN; or give it to none, and share or copy the ps's token file."
        )
