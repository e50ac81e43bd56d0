import io
import socket
from types import SimpleNamespace

import numpy as np

from sparktrain.protocol import tensors as wire
from sparktrain.server import transfer
from tests.support.server import body_of

BODY = body_of(np.arange(4, dtype=np.float32))


def test_a_gunicorn_that_hides_its_read_ahead_is_read_through_its_stream():
    with socket.socket() as unused:
        environ = {"gunicorn.socket": unused, "wsgi.input": io.BytesIO(BODY)}
        tensors, _ = wire.decode(transfer.Connection(environ, len(BODY), lambda: False), len(BODY))
    assert tensors["0"].tolist() == [0, 1, 2, 3]


def test_time_that_the_server_spent_on_others_is_not_held_against_a_peer(monkeypatch):
    now, source = 0.0, io.BytesIO(BODY)

    def after_a_long_step(buffer):
        nonlocal now
        now += 2 * transfer.MIB_SECONDS
        return source.readinto(buffer)

    monkeypatch.setattr(transfer, "time", SimpleNamespace(monotonic=lambda: now))
    environ = {
        "gunicorn.socket": SimpleNamespace(settimeout=lambda seconds: None, recv_into=after_a_long_step),
        "wsgi.input": SimpleNamespace(reader=SimpleNamespace(unreader=SimpleNamespace(buf=io.BytesIO()))),
    }
    tensors, _ = wire.decode(transfer.Connection(environ, len(BODY), lambda: True), len(BODY))
    assert tensors["0"].tolist() == [0, 1, 2, 3]
