"""Snapshots between the model, the driver and its server. The rest of the driver takes them as a whole."""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain.driver import memory
from sparktrain.framework.handle import ModelHandle
from sparktrain.protocol import routes
from sparktrain.protocol.client import NO_FIXED, Client
from sparktrain.protocol.layout import Layout
from sparktrain.protocol.messages import Slots
from sparktrain.protocol.sliced_client import SlicedClient
from sparktrain.protocol.spool import Spool
from sparktrain.protocol.tensors import Readable, under
from sparktrain.state import snapshot_slices
from sparktrain.state.snapshot import SPOOLED, Snapshot


def spooled(snapshot: Snapshot) -> Snapshot:
    spool = Spool()
    groups: dict[str, Any] = {
        group: {key: spool.keep(key, tensor) for key, tensor in getattr(snapshot, group).items()} for group in SPOOLED
    }
    return replace(snapshot, **groups)


def read(source: Readable, size: int, *, checksum: bool = False) -> Snapshot:
    """Each tensor is spooled as it arrives. Tables that would crowd the memory stay on the disk too."""
    return Snapshot.decode(source, size, checksum=checksum, spooled=True, mapped=size > memory.available() / 2)


def of_model(model: ModelHandle, seed: int | None) -> Snapshot:
    seed = secrets.randbits(32) if seed is None else seed
    return spooled(Snapshot(*model.starting_point(), seed=seed, tables=model.read_tables()))


def restore(model: ModelHandle, checkpoint: Snapshot) -> None:
    model.restore(checkpoint.weights)
    model.write_tables(checkpoint.tables)
    write_unmerged(model, checkpoint)


def write_unmerged(model: ModelHandle, snapshot: Snapshot) -> None:
    """Write the frozen weights that workers found changed at their end. The server has their mean, as floats."""
    for key, mean in under("weights", snapshot.local_state).items():
        dtype = snapshot.layout.by_key[key].dtype
        model.write({key: np.asarray(mean if "float" in dtype else np.rint(np.asarray(mean)), dtype)})


def write(model: ModelHandle, snapshot: Snapshot, *, merged: bool = True) -> None:
    model.write(snapshot.weights, merged=merged)
    model.write_tables(snapshot.tables)


def with_weights_of(model: ModelHandle, snapshot: Snapshot) -> Snapshot:
    """If the model's differ, the optimizers' state goes, since it belongs to the snapshot's."""
    spool, own_tables = Spool(), model.read_tables()
    own = {one.key: spool.keep("weights", model.read([one])[one.key]) for one in snapshot.layout.weights}
    same = all(np.array_equal(own[key], snapshot.weights[key]) for key in own)
    if same and all(one.vectors is snapshot.tables[key].vectors for key, one in own_tables.items()):
        return snapshot
    return replace(snapshot, weights=own, tables=own_tables, good={}, slots={})


def has_moved(start: Snapshot, latest: Snapshot) -> bool:
    moved = not all(np.array_equal(latest.weights[one.key], start.weights[one.key]) for one in start.layout.trainable)
    return moved or latest.table_version > start.table_version


def may_be_huge(snapshot: Snapshot) -> bool:
    """Tables can take most of a machine's memory, and minutes to copy."""
    return bool(snapshot.layout.tables)


def fetch(client: Client, *, slots: bool = True) -> Snapshot:
    """It leaves out the frozen weights, unless a callback has set them."""
    if isinstance(client, SlicedClient):
        parts = client.exchange(routes.SNAPSHOT, Slots(slots), NO_FIXED, read=snapshot_slices.read_part)
        return snapshot_slices.joined(parts, client.slicing)
    return client.snapshot(read, slots=slots, fixed=False)


def fetch_epoch(client: Client, layout: Layout, epoch: int) -> Snapshot:
    """The server keeps an epoch's weights, but not its tables. Unless the workers wait, those have moved on."""
    latest = fetch(client, slots=False).tables if layout.tables else {}
    return Snapshot(layout, client.epoch_weights(epoch).tensors, tables=latest)
