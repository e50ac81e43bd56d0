"""For workers that bring their own rows, as nodes do."""

import numpy as np

from sparktrain.data import shards
from sparktrain.data.signature import Signature
from sparktrain.protocol.claims import ShardsReady
from sparktrain.worker.rows import Rows


def add_rows(client, index: int, signature: Signature, x: np.ndarray, y: np.ndarray) -> Rows:
    """Make these rows the worker's stream in the run's account."""
    records = np.zeros(len(x), signature.record)
    records["0"], records["1"] = x, y.reshape(records["1"].shape)
    manifest, cells = shards.in_one_stream(lambda: iter([(records, 0)]), shuffle=True)
    rows = Rows(signature, manifest, range(len(manifest.sizes)), 1 << 40)
    rows.receive(cells)
    client.set_shards(ShardsReady(digest="", node=str(index)), manifest.sizes)
    return rows
