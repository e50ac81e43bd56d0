"""A real weight server on loopback, with the default optimizer and every guard, for the server's benchmarks."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator

import numpy as np
import psutil

from sparktrain import certificates, optimizers
from sparktrain.driver.server_process import ServerProcess
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Listen
from sparktrain.state.plan import Plan
from sparktrain.state.snapshot import Snapshot

LAYERS = 6
WIDTH_OF_MB = {25: 1024, 100: 2048}
PATIENCE = 120.0


def dense_tensors(width: int, scale: float, seed: int) -> Tensors:
    """Random kernels and biases of a stack of Dense layers."""
    rng = np.random.default_rng(seed)
    shapes = itertools.chain(*[[(width, width), (width,)]] * LAYERS)
    return {str(key): scale * rng.standard_normal(shape, np.float32) for key, shape in enumerate(shapes)}


def megabytes(tensors: Tensors) -> float:
    return sum(tensor.nbytes for tensor in tensors.values()) / 1e6


@contextlib.contextmanager
def serving(tensors: Tensors, workers: int, *, tls: bool = False, **plan: object) -> Iterator[ServerProcess]:
    weights = tuple(Weight(key, key, tensor.shape, "float32", "trainable") for key, tensor in tensors.items())
    start = Snapshot(Layout("dense", ("Dense",) * LAYERS, weights), tensors)
    listen = Listen(host="127.0.0.1", token=secrets.token_hex(), tls=tls and certificates.make([], "token"))
    server = ServerProcess(listen, Plan("", workers, optimizers.Adam(), **plan), start)
    try:
        yield server
    finally:
        server.stop()


def processes(server: ServerProcess) -> list[psutil.Process]:
    """gunicorn's arbiter and its worker."""
    arbiter = psutil.Process(server.pid)
    return [arbiter, *arbiter.children()]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
