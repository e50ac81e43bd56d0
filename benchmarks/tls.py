"""A push and the fresh weights on loopback, with TLS against without; and what a handshake adds to a small request."""

import argparse
import functools
import ssl
import statistics

from benchmarks.push import WARM_UP, timed
from benchmarks.serving import PATIENCE, WIDTH_OF_MB, dense_tensors, megabytes, serving, verdict
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Push

TARGET = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--workers", type=int, default=8, help="that the server merges for; 1 has no gain (default: 8)")
    options = parser.parse_args()
    weights, delta = dense_tensors(WIDTH_OF_MB[100], 0.03, 0), dense_tensors(WIDTH_OF_MB[100], 1e-4, 1)
    with serving(weights, options.workers) as plain, serving(weights, options.workers, tls=True) as encrypted:
        clients, turns = [Client(server.local, PATIENCE) for server in (plain, encrypted)], []
        # They take turns, so that a busy moment on the machine costs both alike.
        for seq in range(1, WARM_UP + options.rounds + 1):
            push = Push(worker="0", seq=seq, base=seq - 1, rows=1000)
            turns.append([timed(functools.partial(client.push, push, delta, {"loss": 1.0})) for client in clients])
        small = [[timed(client.health) for client in clients] for _ in range(200)]
    without, with_tls = (1000 * statistics.median(column) for column in zip(*turns[WARM_UP:], strict=True))
    print(ssl.OPENSSL_VERSION)
    print(f"{megabytes(weights):.0f} MB: {without:.0f} ms without TLS, {with_tls:.0f} ms with")
    print(f"  {with_tls / without:.2f}x (target {TARGET:g}x: {verdict(with_tls / without <= TARGET)})")
    without, with_tls = (1000 * statistics.median(column) for column in zip(*small, strict=True))
    print(f"A small request: {without:.2f} ms without TLS, {with_tls:.2f} ms with")


if __name__ == "__main__":
    main()
