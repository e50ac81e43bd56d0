import numpy as np
import pytest

from sparktrain.data import ragged
from sparktrain.data.fingerprint import Fingerprint

RECORD = np.dtype([("0", "uint8", (3,)), ("1", "float32", (2,)), ("2", "int64")], align=True)


def fixed(count=50):
    records, numbers = np.zeros(count, RECORD), np.arange(count)
    records["0"], records["1"], records["2"] = numbers[:, None] + [0, 1, 2], numbers[:, None] / [2, 4], numbers % 3
    return records


def varying():
    return ragged.objects([b"row" * length for length in range(50)])


@pytest.mark.parametrize(("rows", "stored"), [(fixed(), "50-066f0545dfddfd87"), (varying(), "50-6b75ecb6d67db38a")])
def test_it_is_what_checkpoints_hold_in_any_order_and_any_pieces(rows, stored):
    pieces = np.split(rows[np.random.default_rng(0).permutation(50)], [0, 7, 8, 31])
    assert str(Fingerprint.of(rows)) == str(sum(map(Fingerprint.of, pieces), Fingerprint())) == stored
    assert Fingerprint.parse(stored) == Fingerprint.of(rows)


def test_every_bit_of_a_field_counts_and_none_of_the_padding():
    rows, found = fixed(2), []
    for bit in range(8 * RECORD.itemsize):
        flipped = bytearray(rows.tobytes())
        flipped[bit // 8] ^= 1 << bit % 8
        found.append(Fingerprint.of(np.frombuffer(flipped, RECORD)))
    padding = RECORD.itemsize - 3 - 8 - 8
    assert found.count(Fingerprint.of(rows)) == 8 * padding > 0
    assert len(set(found)) == 8 * (RECORD.itemsize - padding) + 1


def test_values_that_change_places_make_other_rows():
    rows, labels_swapped, columns_swapped = fixed(), fixed(), fixed()
    labels_swapped["2"][[0, 1]] = rows["2"][[1, 0]]
    columns_swapped["1"] = rows["1"][:, ::-1]
    assert len({Fingerprint.of(one) for one in (rows, labels_swapped, columns_swapped)}) == 3
