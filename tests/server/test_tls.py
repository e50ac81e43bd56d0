"""A real server under TLS, and the clients that people point at it."""

import contextlib
import shutil
import socket
import subprocess
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sparktrain import certificates, cli, settings
from sparktrain.certificates import view_token
from sparktrain.errors import SettingError
from sparktrain.protocol import routes
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.client import Client, OtherTokenError, WrongServerError
from sparktrain.protocol.messages import Push
from tests.support.server import TOKEN, ones, serving

PATIENCE = 600.0  # A client that retried, where it should give up, would hang the test.


@contextlib.contextmanager
def started(tls, size=4):
    with serving(ones(size), tls=tls) as http:
        yield http.server


@pytest.fixture(scope="module")
def server():
    with started(certificates.make(["driver.example"], TOKEN)) as found:
        yield found


@pytest.fixture
def certfile(server, tmp_path):
    (path := tmp_path / "certificate.pem").write_text(server.address.certificate)
    return path


@contextlib.contextmanager
def tapped(address):
    """The same server at an address that its certificate does not name, and all bytes that pass."""
    seen = bytearray()

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as near, socket.create_connection((address.host, address.port)) as far:
                    threading.Thread(target=pump, args=(near, far), daemon=True).start()
                    pump(far, near)

    with socket.create_server(("127.0.0.9", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield replace(address, host="127.0.0.9", port=listener.getsockname()[1]), seen
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("tls", [False, True])
def test_token_and_weights_can_be_read_on_the_way_only_without_it(tls):
    with started(tls and certificates.make([], TOKEN)) as server, tapped(server.local) as (address, seen):
        client = Client(address, PATIENCE)
        delta = {key: 0.375 * tensor for key, tensor in client.weights().tensors.items()}
        fresh = client.push(Push(worker="0", seq=1, base=0, rows=1), delta, {}).tensors["0"]
    assert fresh == pytest.approx(1.375)
    assert [secret in seen for secret in (TOKEN.encode(), delta["0"].tobytes(), fresh.tobytes())] == [not tls] * 3


def test_a_body_of_many_records_arrives_whole_though_the_reader_falls_behind():
    delta = np.random.default_rng(0).random(3_000_001, np.float32)

    def late(reply):
        time.sleep(1)  # The sockets' buffers fill, and the server has to try a record again.
        return wire.decode(reply, reply.length)[0]

    with started(certificates.make([], TOKEN), delta.size) as server:
        client = Client(server.local, PATIENCE, alive=lambda: False)
        fresh = client.push(Push(worker="0", seq=1, base=0, rows=1), {"0": delta}, {}).tensors["0"]
        np.testing.assert_array_equal(fresh, 1 + delta)
        np.testing.assert_array_equal(client.call(routes.PULL, read=late)["0"], fresh)


def test_another_certificate_or_protocol_is_named_at_once(server):
    other = certificates.make(["driver.example"], TOKEN).certificate
    with pytest.raises(WrongServerError, match="has another certificate than the run's"):
        Client(replace(server.local, certificate=other), PATIENCE).status()
    with pytest.raises(WrongServerError, match=r"http://127\.0\.0\.1:\d+ takes only TLS"):
        Client(replace(server.local, certificate=None), PATIENCE).status()
    with started(False) as plain, pytest.raises(WrongServerError, match=r"https://127\.0\.0\.1:\d+ does not use TLS"):
        Client(replace(plain.local, certificate=other), PATIENCE).status()


def test_stalled_handshakes_block_nobody_and_are_dropped(server):
    with contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.local.port), 60)) for _ in range(40)
        ]
        for one in stalled[::2]:
            one.sendall(b"\x16\x03\x01\x02")
        assert Client(server.local, PATIENCE).status().version == 0
        assert {one.recv(100) for one in stalled} == {b""}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_checks_the_certificate_by_its_names(server, certfile):
    def curl(host, *options):
        command = ["curl", "-isS", "--noproxy", "*", "--resolve", f"{host}:{server.local.port}:127.0.0.1", *options]
        url = f"https://{host}:{server.local.port}/?token={view_token(TOKEN)}"
        return subprocess.run([*command, url], capture_output=True, text=True, timeout=60)

    for host in ("driver.example", "localhost"):
        head = curl(host, "--cacert", certfile).stdout[:2000]
        assert (head.split()[1], "; Secure" in head) == ("200", True)
    assert [curl("other.example", "--cacert", certfile).returncode, curl("localhost").returncode] == [60, 60]


def test_the_status_command_trusts_the_certificate_by_the_link_or_by_its_file(server, certfile, capsys):
    link = server.dashboard_url
    for more in ([], ["--tls-cert", str(certfile)]):
        assert cli.main(["status", link, "--json", *more]) == 0
        assert '"version": 0' in capsys.readouterr().out
    for url, words in ((link[:-1], "does not trust"), (link.replace("https", "http"), "takes only TLS")):
        assert cli.main(["status", url]) != 0
        assert words in capsys.readouterr().err


def test_the_token_proves_a_certificate_and_is_never_sent_to_one_that_it_does_not(server):
    assert Client(replace(server.local, certificate=None, by_token=True), PATIENCE).status().version == 0
    # Both of these would accept the token. One was made by a viewer, who has only the dashboard's.
    for token in ("another", view_token(TOKEN)):
        with started(certificates.make([], token)) as other, pytest.raises(OtherTokenError):
            Client(replace(other.local, certificate=None, by_token=True), PATIENCE).status()


def test_a_proof_that_is_copied_to_another_key_proves_nothing(server):
    real, key = (
        x509.load_pem_x509_certificate(server.address.certificate.encode()),
        ec.generate_private_key(ec.SECP256R1()),
    )
    dates = real.not_valid_before_utc, real.not_valid_after_utc
    copy = x509.CertificateBuilder(real.issuer, real.subject, key.public_key(), 1, *dates).sign(key, hashes.SHA256())
    found = [certificates.is_proved(one.public_bytes(serialization.Encoding.DER), TOKEN) for one in (real, copy)]
    assert found == [True, False]


@pytest.mark.parametrize(
    ("options", "encrypted"),
    [
        ({"host": "127.0.0.1"}, False),
        ({"host": "localhost", "bind_host": "127.0.0.2"}, False),
        ({"host": "::1"}, False),
        ({"host": "127.0.0.1", "bind_host": "0.0.0.0"}, True),
        ({"host": "::"}, True),
        ({"host": "192.0.2.1", "bind_host": "127.0.0.1"}, True),  # A port is forwarded.
        ({"host": "192.0.2.1", "tls": False}, False),
        ({"host": "127.0.0.1", "tls": True}, True),
    ],
)
def test_by_default_only_a_server_on_loopback_is_plain(options, encrypted):
    assert settings.listen(**options).lacks_certificate is encrypted


def test_ones_own_files_serve_however_they_were_saved_and_the_key_stays_here(tmp_path):
    own, issuer = certificates.make([], TOKEN), certificates.make([], TOKEN)
    both = tmp_path / "both.pem"
    both.write_bytes(
        f"\ufeffBag Attributes\n{own.key}{own.certificate}{issuer.certificate}".replace("\n", "\r\n").encode()
    )
    with started(settings.listen(tls=(both, str(both))).tls) as server:
        assert Client(server.local, PATIENCE).status().version == 0
        assert server.address.certificate == own.certificate + issuer.certificate


def test_files_that_will_not_serve_are_named(tmp_path):
    from cryptography.hazmat.primitives import serialization as pem

    own = certificates.make([], TOKEN)
    locked = pem.load_pem_private_key(own.key.encode(), None).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.BestAvailableEncryption(b"secret")
    )
    texts = {
        "cert": own.certificate,
        "key": own.key,
        "other": certificates.make([], TOKEN).key,
        "locked": locked.decode(),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for pair, words in {
        ("key", "cert"): "key holds no certificate as PEM",
        ("cert", "cert"): "cert holds no private key",
        ("cert", "other"): "does not belong to the first certificate",
        ("cert", "locked"): "has a password",
        ("cert", "absent"): "Cannot read the TLS key .*absent: No such file",
    }.items():
        with pytest.raises(SettingError, match=words):
            settings.listen(tls=tuple(tmp_path / name for name in pair))
    with pytest.raises(SettingError, match=r"tls must be 'auto', True, False, or the paths \(certfile, keyfile\)"):
        settings.listen(tls="cert.pem")


def test_a_kept_pair_is_replaced_once_it_is_readable_or_the_token_changes_but_never_a_users_own(tmp_path, monkeypatch):
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    first = certificates.kept(*files, [], TOKEN)
    assert certificates.kept(*files, [], TOKEN) == first
    files[1].chmod(0o640)
    second = certificates.kept(*files, [], TOKEN)
    assert second.key != first.key

    second = certificates.kept(*files, [], "a new token")
    assert certificates.is_proved(certificates.der(second.certificate), "a new token")

    files[1].chmod(0o640)
    monkeypatch.setattr(certificates, "_NAME", "another issuer")
    assert certificates.kept(*files, [], TOKEN) == second
