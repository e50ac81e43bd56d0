"""From Arrow columns and Python pairs to checked records, with no Spark running."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparktrain.data import records
from sparktrain.data.feeding import Feeder
from sparktrain.data.signature import Field, Signature
from sparktrain.errors import DataError
from sparktrain.spark.sources import arrow, pairs

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
VECTOR = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)
PAIR, SQUARE = Field("features", (2,), "float32"), Field("features", (2, 3), "float32")
CLASS = Field("label", (), "int32", classes=3)
SEQUENCE, STEPS = Field("features", (None,), "int32", classes=10), Field("features", (None, 2), "float32")
MASKED = Field("features", (3,), "int32", padded=True)


def unpacked(field, parts, skip):
    packed, skipped = records.pack(signature := Signature((field,)), [parts], skip=skip)
    return Feeder(signature).from_records(packed)[0].tolist() if len(packed) else [], skipped


def from_arrow(array, field, *, skip):
    part = arrow.to_part(array, "Column 'c'", field)
    return unpacked(field, [part], skip)


def from_list(rows, field, *, skip):
    return from_arrow(pa.array(rows), field, skip=skip)


def from_pairs(rows, field, *, skip):
    return unpacked(field, pairs.rdd_part(field, tuple(rows)), skip)


def dense(values):
    return {"type": 1, "values": values}


def sparse(values):
    indices = np.flatnonzero(values).tolist()
    return {"type": 0, "size": len(values), "indices": indices, "values": [values[n] for n in indices]}


@pytest.mark.parametrize("read", [from_list, from_pairs])
@pytest.mark.parametrize(
    ("field", "good", "bad", "cause"),
    [
        (PAIR, [1, 2], None, "holds a null"),
        (PAIR, [1, 2], [1, None], "holds a null|other than an array of numbers"),
        (PAIR, [1, 2], [1, np.nan], "holds NaN"),
        (PAIR, [1, 2], [-np.inf, 1], "holds infinity"),
        (PAIR, [1, 2], [1e39, 1], r"holds 1e\+39, which overflows float32"),
        (PAIR, [1, 2], [1], r"has shape \(1,\), where the model takes \(2,\)"),
        (PAIR, [1, 2], [], r"has shape \(0,\)"),
        (SQUARE, [[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]], r"has shape \(3, 2\)"),
        (SQUARE, [[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4, 5, 6]], "unequal lengths|other than an array of numbers"),
        (Field("features", (), "float16"), 1, 70000, "overflows float16"),
        (Field("features", (), "bfloat16"), 1, 1e39, "overflows bfloat16"),
        (Field("features", (), "int32"), 1, 2**31, "overflows int32"),
        (Field("features", (), "uint8"), 1, -1, "overflows uint8"),
        (CLASS, 2, None, "holds a null"),
        (CLASS, 2, np.nan, "holds NaN"),
        (CLASS, 2, 1.5, "holds 1.5, where a whole number is needed"),
        (CLASS, 2, 3, "holds class 3, but the model's classes are 0 to 2"),
        (CLASS, 2, -1, "holds class -1"),
        (Field("label", (), "float32", unit=True), 1, 2, "holds 2, where a binary loss takes 0 to 1"),
        (SEQUENCE, [1, 2], None, "holds a null"),
        (SEQUENCE, [1, 2], [1, 2, 0.5], "holds 0.5, where a whole number is needed"),
        (SEQUENCE, [1, 2], [10], "holds id 10, but the Embedding's ids are 0 to 9"),
        (STEPS, [[1, 2]], [[1, 2], [np.nan, 1]], "holds NaN"),
        (STEPS, [[1, 2]], [[1, 2, 3], [4, 5, 6]], r"has shape \(2, 3\), where the model takes \(None, 2\)"),
        (MASKED, [1, 2, 3], [1, 2, 3, 4], r"has shape \(4,\), where the model takes at most \(3,\)"),
        (Field("features", (), "float32", exact=True), 7, 2**24 + 1, 'id 16777217, which float32 would round.*"int64"'),
    ],
)
def test_an_invalid_value_is_named_or_skipped(read, field, good, bad, cause):
    with pytest.raises(DataError, match=f"^(Column 'c'|The RDD's [xy]) .*({cause}).* in 1 of the 3 rows"):
        read([good, bad, good], field, skip=False)
    assert read([good, bad, good], field, skip=True) == ([good, good], 1)
    assert read([bad, good], field, skip=True) == ([good], 1)


@pytest.mark.parametrize("read", [from_list, from_pairs])
def test_one_hot_labels_become_indexes_unless_they_are_soft_or_short(read):
    field = Field("label", (3,), "float32", one_hot=True)
    assert read([[0, 1, 0], [0.5, 0.5, 0], [0, 0, 0], [0, 0, 1]], field, skip=True) == ([1, 2], 2)
    with pytest.raises(DataError, match="OneHotEncoder needs dropLast=False"):
        read([[0, 1]], field, skip=False)


@pytest.mark.parametrize("read", [from_list, from_pairs])
def test_sequences_are_padded_at_their_end(read):
    assert read([[1, 2], [], [3]], SEQUENCE, skip=False)[0] == [[1, 2], [0, 0], [3, 0]]
    assert read([[1, 2], [], [3]], MASKED, skip=False)[0] == [[1, 2, 0], [0, 0, 0], [3, 0, 0]]
    assert read([[[1, 2], [3, 4]], [[5, 6]]], STEPS, skip=False)[0] == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
    assert read([[1, 2, 3, 4], [5, 6]], STEPS, skip=False)[0] == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]


def test_vectors_of_any_size_are_sequences():
    vectors = pa.array([sparse([0, 4, 5]), None, dense([7]), sparse([0, 2])], VECTOR)
    assert from_arrow(vectors, SEQUENCE, skip=True) == ([[0, 4, 5], [7, 0, 0], [0, 2, 0]], 1)


@pytest.mark.parametrize("read", [from_list, from_pairs])
def test_strings_and_bytes_keep_every_byte(read):
    word, words = Field("features", (1,), "string"), Field("features", (None,), "string")
    assert read(["ÿé", None, "", "a\0"], word, skip=True) == ([["ÿé".encode()], [b""], [b"a\0"]], 1)
    assert read([b"\xff\0", b"\xff\xff"], Field("features", (), "bytes"), skip=False)[0] == [b"\xff\0", b"\xff\xff"]
    assert read([["a", "ÿ"], ["c"], ["d", None]], words, skip=True) == ([[b"a", "ÿ".encode()], [b"c", b""]], 1)
    assert read([["a", "b"], ["c"]], Field("features", (2,), "string"), skip=True) == ([[b"a", b"b"]], 1)


def test_the_class_that_the_loss_ignores_is_valid():
    field = Field("label", (), "int32", classes=3, ignored_class=-1)
    assert from_list([-1, -2, 2], field, skip=True) == ([-1, 2], 1)


@pytest.mark.parametrize("read", [from_list, from_pairs])
def test_64_bit_ids_keep_every_digit_beside_a_null(read):
    ids = [[2**62 + 1, -(2**63)], None, [2**53 + 1, 7]]
    assert read(ids, Field("features", (2,), "int64"), skip=True) == ([ids[0], ids[2]], 1)


@pytest.mark.parametrize("read", [from_list, from_pairs])
@pytest.mark.parametrize("row", [[1, 2, 3, 4, 5, 6], [[1, 2, 3], [4, 5, 6]], [[[1], [2], [3]], [[4], [5], [6]]]])
def test_flat_and_nested_arrays_both_feed_an_image(read, row):
    image = [[[1], [2], [3]], [[4], [5], [6]]]
    assert read([row, row], Field("features", (2, 3, 1), "float32"), skip=False) == ([image, image], 0)


def test_booleans_are_numbers():
    assert from_list([[True, False], [None, True]], PAIR, skip=True) == ([[1, 0]], 1)


def test_a_vector_of_another_size_names_both_sizes():
    with pytest.raises(DataError, match=r"has shape \(3,\), where the model takes \(2,\)"):
        from_arrow(pa.array([dense([1, 2]), sparse([0, 0, 5])], VECTOR), PAIR, skip=False)


def test_several_columns_join_in_order_and_a_row_with_two_faults_counts_once():
    signature = Signature((PAIR, CLASS))
    a, b, label = (np.array(values)[:, None] for values in ([1, np.nan, 5], [2, np.inf, 6], [0, 9, 1]))
    fields = [[records.Part("a", a), records.Part("b", b)], [records.Part("label", label)]]
    packed, skipped = records.pack(signature, fields, skip=True)
    assert (packed["0"].tolist(), packed["1"].tolist(), skipped) == ([[1, 2], [5, 6]], [0, 1], 1)


NUMBERS = st.integers(-9, 9).map(float)
ANY_VALUE = NUMBERS | st.sampled_from([None, np.nan, np.inf, 1e300])
GOOD_MATRIX = st.lists(st.lists(NUMBERS, min_size=3, max_size=3), min_size=2, max_size=2)
ANY_MATRIX = st.none() | st.lists(st.none() | st.lists(ANY_VALUE, max_size=3), max_size=2)
VALUES = st.lists(st.just(0.0) | NUMBERS | st.just(np.nan), min_size=2, max_size=4)


def sliced(data, rows):
    start = data.draw(st.integers(0, len(rows) - 1))
    return slice(start, data.draw(st.integers(start + 1, len(rows))))


@SEEDED
@given(
    st.lists(GOOD_MATRIX | ANY_MATRIX, min_size=1, max_size=8), st.sampled_from([pa.list_, pa.large_list]), st.data()
)
def test_any_slice_of_nested_arrays_gives_just_its_valid_rows(rows, list_of, data):
    def is_valid(row):
        lines = [line for line in row or [] if line and len(line) == 3 and None not in line]
        return len(lines) == 2 and bool((np.abs(lines) < 10).all())

    span = sliced(data, rows)
    valid = list(filter(is_valid, rows[span]))
    array = pa.array(rows, list_of(list_of(pa.float64())))[span]
    assert from_arrow(array, SQUARE, skip=True) == (valid, len(array) - len(valid))


@SEEDED
@given(st.lists(st.tuples(st.none() | VALUES, st.sampled_from([dense, sparse])), min_size=1, max_size=8), st.data())
def test_any_slice_of_dense_and_sparse_vectors_reads_as_its_dense_copy(rows, data):
    span = sliced(data, rows)
    valid = [values for values, _ in rows[span] if values and len(values) == 3 and np.isfinite(values).all()]
    array = pa.array([values and kind(values) for values, kind in rows], VECTOR)[span]
    assert from_arrow(array, Field("features", (3,), "float32"), skip=True) == (valid, len(array) - len(valid))


@SEEDED
@given(st.lists(st.none() | st.lists(ANY_VALUE, max_size=4), min_size=1, max_size=8), st.data())
def test_any_slice_of_sequences_gives_just_its_valid_rows(rows, data):
    span = sliced(data, rows)
    valid = [row for row in rows[span] if row is not None and None not in row and (np.abs(row) < 10).all()]
    longest = max([1, *map(len, valid)])
    found = from_arrow(pa.array(rows, pa.list_(pa.float64()))[span], Field("features", (None,), "float32"), skip=True)
    assert found == ([row + [0] * (longest - len(row)) for row in valid], len(rows[span]) - len(valid))
