"""The certificate and key of a server under TLS: made for the run, or read from the user's files.

One that is made carries a proof for each of the run's tokens, so whoever has a token can trust it at first sight.
"""

import contextlib
import datetime
import functools
import hashlib
import hmac
import ipaddress
import os
import re
import socket
import ssl
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparktrain.errors import SettingError

VALID_DAYS = 397  # The most that browsers take. Workers do not look at the dates.
_NAME = "sparktrain "  # How the subject of one that is made begins.
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Credentials:
    """A server's certificate and private key, both as PEM."""

    certificate: str  # The server's own comes first, and may be followed by its issuers'.
    key: str = field(repr=False)


def view_token(token: str) -> str:
    """The token that can only look. It is derived one way, so links and scrapers outlast a restart of the server."""
    return hmac.new(token.encode(), b"sparktrain: view only", "sha256").hexdigest()[:32]


def is_loopback(host: str) -> bool:
    """Whether `host` names only this machine, in a way that no other can use."""
    try:
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, 0))
    except (OSError, ValueError):
        return False


def make(hosts: Iterable[str | None], token: str) -> Credentials:
    """Make a self-signed certificate. It names these hosts and this machine, so that curl and browsers can check it."""
    from cryptography import x509  # Executors do without it.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def general_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host.partition("%")[0]))
        except ValueError:
            return x509.DNSName(host if host.isascii() else host.encode("idna").decode())

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    proofs = [_proof(key.public_key(), one) for one in (token, view_token(token))]
    units = [x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, proof) for proof in proofs]
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME + os.urandom(4).hex()), *units])
    names = dict.fromkeys(filter(None, [*hosts, socket.gethostname(), "localhost", "127.0.0.1", "::1"]))
    start = now - datetime.timedelta(days=1)  # Clocks differ.
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + datetime.timedelta(days=VALID_DAYS))
        .add_extension(x509.SubjectAlternativeName(list(map(general_name, names))), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    return Credentials(certificate.public_bytes(pem).decode(), private.decode())


def is_made(certificate: bytes) -> bool:
    """Whether `make` made this certificate, which is in binary."""
    from cryptography import x509

    names = x509.load_der_x509_certificate(certificate).subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return any(re.fullmatch(_NAME + "[0-9a-f]{8}", str(name.value)) for name in names)


@functools.lru_cache(maxsize=16)
def is_proved(certificate: bytes, token: str) -> bool:
    """Whether the key of this certificate, in binary, was made by a server that has `token`."""
    from cryptography import x509

    parsed = x509.load_der_x509_certificate(certificate)
    units = parsed.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATIONAL_UNIT_NAME)
    return _proof(parsed.public_key(), token) in [unit.value for unit in units]


def _proof(public_key: Any, token: str) -> str:
    """Anyone who connects sees it, so it is a password hash: each guess at a short token takes time and memory."""
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    salt = public_key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.scrypt(token.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=24).hex()


def read(certfile: Path, keyfile: Path) -> Credentials:
    certificate, key = read_certificate(certfile), _text(keyfile, "key")

    def no_password() -> bytes:
        raise SettingError(f"The TLS key {keyfile} has a password. Remove it: openssl pkey -in KEY -out PLAIN")

    credentials = Credentials(certificate, key)
    try:
        load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), credentials, no_password)
    except ssl.SSLError as error:
        if "MISMATCH" in str(error) or "NO_CERTIFICATE_ASSIGNED" in str(error):
            raise SettingError(
                f"The TLS key {keyfile} does not belong to the first certificate in {certfile}."
            ) from None
        raise SettingError(f"{keyfile} holds no private key as PEM that suits {certfile}: {error.reason}.") from None
    return credentials


def read_certificate(file: Path) -> str:
    """The certificates in a file, without any key that it holds too, since they go to every worker."""
    blocks = _PEM.findall(_text(file, "certificate"))
    with contextlib.suppress(ssl.SSLError, ValueError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=(pem := "\n".join(blocks) + "\n"))
        return pem
    raise SettingError(f"{file} holds no certificate as PEM, which starts with -----BEGIN CERTIFICATE-----.")


def users_own(certfile: Path) -> str | None:
    """The certificate in a file, unless there is no file or `make` made it."""
    found = read_certificate(certfile) if certfile.exists() else None
    return found if found and not is_made(der(found)) else None


def kept(certfile: Path, keyfile: Path, hosts: Iterable[str | None], token: str) -> Credentials:
    """Credentials that outlast a restart, since others hold the certificate. The user's own are never replaced."""
    if users_own(certfile) or (keyfile.exists() and not certfile.exists()):
        return read(certfile, keyfile)
    if is_private(keyfile):
        with contextlib.suppress(SettingError):
            if is_proved(der((found := read(certfile, keyfile)).certificate), token):
                return found
    credentials = make(hosts, token)
    try:
        write_whole(certfile, credentials.certificate, 0o644)
        write_whole(keyfile, credentials.key, 0o600)
    except OSError as error:
        raise SettingError(f"Cannot write the TLS certificate to {certfile.parent}: {error.strerror}.") from None
    return credentials


def is_private(file: Path) -> bool:
    """Whether a file exists, and only this user can have read it."""
    return file.exists() and (status := file.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077


def write_whole(file: Path, text: str, mode: int) -> None:
    """Write a file under another name and rename it into place, because others may be waiting to read it."""
    with tempfile.NamedTemporaryFile("w", prefix=f".{file.name}.", dir=file.parent, delete=False) as staged:
        staged.write(text)
    os.chmod(staged.name, mode)
    os.replace(staged.name, file)


def load_into(context: ssl.SSLContext, credentials: Credentials, password: Callable[[], bytes] | None = None) -> None:
    """Give a context its credentials. OpenSSL reads only files, so they pass through a nameless one, in /dev/shm."""
    with tempfile.TemporaryFile("w", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as stream:
        stream.write(f"{credentials.certificate}\n{credentials.key}")
        stream.flush()
        context.load_cert_chain(f"/proc/self/fd/{stream.fileno()}", password=password)


def der(certificate: str) -> bytes:
    """The server's own certificate in binary, as a handshake gives it."""
    return ssl.PEM_cert_to_DER_cert(_PEM.findall(certificate)[0])


def fingerprint(certificate: bytes) -> str:
    """A certificate's SHA-256, as browsers and `openssl x509 -fingerprint -sha256` show it."""
    return hashlib.sha256(certificate).digest().hex(":").upper()


def _text(file: Path, what: str) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SettingError(f"Cannot read the TLS {what} {file}: {error.strerror}.") from None
