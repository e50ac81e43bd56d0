"""A fingerprint of a set of packed rows: their count, and the sum of a hash of each. Order plays no part in a sum.

Checkpoints keep it, so the hash must never change. It tells mistakes apart, and is no defence against forgery.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparktrain.data.signature import Piece
from sparktrain.protocol.tensors import raw


@dataclass(frozen=True)
class Fingerprint:
    rows: int = 0
    total: int = 0

    @classmethod
    def of(cls, records: np.ndarray) -> Fingerprint:
        return cls.of_hashes(hashes(records))

    @classmethod
    def of_hashes(cls, values: np.ndarray) -> Fingerprint:
        return cls(len(values), int(values.sum(dtype=np.uint64)))

    @classmethod
    def of_pieces(cls, _partition: int, pieces: Iterable[Piece]) -> Fingerprint:
        """For `Source.scan`."""
        return sum((cls.of(records) for records, _ in pieces), cls())

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        rows, _, total = text.partition("-")
        return cls(int(rows), int(total, 16))

    def __add__(self, other: Fingerprint) -> Fingerprint:
        return Fingerprint(self.rows + other.rows, (self.total + other.total) % 2**64)

    def __str__(self) -> str:
        return f"{self.rows}-{self.total:016x}"


def hashes(records: np.ndarray) -> np.ndarray:
    if not (count := len(records)):
        return np.zeros(0, np.uint64)
    if records.dtype == object:
        lengths = np.fromiter(map(len, records), np.uint64, count)
        return mixed(lengths << np.uint64(32) | np.fromiter(map(zlib.crc32, records), np.uint64, count))
    found = np.zeros(count, np.uint64)
    for name in records.dtype.names or ():  # One by one, since the padding between fields may hold anything.
        raw = np.ascontiguousarray(records[name]).reshape(count, -1).view(np.uint8)
        words = raw if raw.shape[1] % 4 else raw.view("<u4")
        keys = mixed(np.arange(words.shape[1], dtype=np.uint64)) | np.uint64(1)
        found = mixed(found + np.einsum("ij,j->i", words, keys))
    return found


def mixed(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64. Without it, two rows could swap a value and leave the sum as it was."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def checksum(tensors: Iterable[np.ndarray]) -> int:
    """A CRC of weights, in their order."""
    return functools.reduce(lambda crc, tensor: zlib.crc32(raw(np.asarray(tensor)), crc), tensors, 0)
