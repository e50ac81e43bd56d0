import contextlib
import io
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from sparktrain.protocol import tensors as wire

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def arrays(draw, dtypes):
    """Any bit pattern, so NaN payloads and denormals too; scalars and empty tensors included."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


texts = st.text('01aZ/ "\\\n\x00\x7fé😀', max_size=4)


def models(dtypes):
    return st.dictionaries(texts, arrays(sorted(dtypes)), max_size=5)


any_model = models(wire.DTYPE_NAMES)
SAMPLE = bytes(wire.encode({"a": np.arange(3, dtype=np.float32), "b": np.array(7)}, {"note": "x"}))


def decode(data, **options):
    return wire.decode(io.BytesIO(data), len(data), **options)


def described(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def file_with(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


# One key at most, since the package writes several in no fixed order.
@quick
@given(any_model, st.dictionaries(texts, texts, max_size=1))
def test_writes_the_same_bytes_as_the_safetensors_package(tensors, metadata):
    assert bytes(wire.encode(tensors, metadata)) == safetensors.numpy.save(tensors, metadata or None)


@quick
@given(any_model, st.dictionaries(texts, texts, min_size=1, max_size=3))
def test_reads_what_the_safetensors_package_writes(tensors, metadata):
    found, found_metadata = decode(safetensors.numpy.save(tensors, metadata))
    assert (described(found), found_metadata) == (described(tensors), metadata)


@quick
@given(models(wire.DTYPE_NAMES - {"bfloat16"}))
def test_the_safetensors_package_reads_what_is_written(tensors):
    assert described(safetensors.numpy.load(bytes(wire.encode(tensors)))) == described(tensors)


@quick
@given(any_model, st.integers(1, 70))
def test_slices_are_bounded_and_add_up_to_the_file(tensors, limit):
    encoded = wire.encode(tensors)
    slices = list(encoded.slices(limit))
    assert all(0 < len(one) <= limit for one in slices)
    assert b"".join(slices) == bytes(encoded)
    assert encoded.size == len(bytes(encoded))


@settings(quick, max_examples=300)
@given(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_read_just_as_the_package_reads_it(position, value):
    data = SAMPLE[:position] + bytes([value]) + SAMPLE[position + 1 :]
    ours = theirs = None
    with contextlib.suppress(wire.WireError):
        ours = described(decode(data)[0])
    with contextlib.suppress(safetensors.SafetensorError):
        theirs = described(safetensors.numpy.load(data))
    assert ours == theirs


def test_a_stream_that_ends_anywhere_early_is_truncated():
    for length in range(len(SAMPLE)):
        with pytest.raises(wire.TruncatedError):
            wire.decode(io.BytesIO(SAMPLE[:length]), len(SAMPLE))


def test_a_stream_may_arrive_a_byte_at_a_time_and_is_not_read_past_its_size():
    class Drip(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:1])

    source = Drip(SAMPLE + b"next")
    assert wire.decode(source, len(SAMPLE))[0]["a"].tolist() == [0, 1, 2]
    assert source.read() == b"next"


def test_a_transposed_array_keeps_its_values():
    tensor = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T
    assert decode(bytes(wire.encode({"t": tensor})))[0]["t"].tolist() == tensor.tolist()


def test_a_big_endian_array_keeps_its_values():
    assert decode(bytes(wire.encode({"t": np.array([1, 2], ">f4")})))[0]["t"].tolist() == [1, 2]


def test_large_tensors_are_sent_without_a_copy():
    tensor = np.zeros(1 << 18, np.float32)
    _header, *slices = wire.encode({"t": tensor}).slices(1 << 19)
    assert [np.shares_memory(np.frombuffer(one), tensor) for one in slices] == [True, True]


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"\xff" * 64, id="huge header length"),
        pytest.param(file_with(b"[" * 100_000), id="deep nesting"),
        pytest.param(file_with([]), id="not an object"),
        pytest.param(file_with("{}".encode("utf-16")), id="not UTF-8"),
        pytest.param(file_with({"__metadata__": {"a": 1}}), id="metadata of numbers"),
        pytest.param(file_with({"t": None}), id="no fields"),
        pytest.param(file_with({"t": entry(dtype="O")}, bytes(4)), id="unknown type"),
        pytest.param(file_with({"t": entry(shape=[-1, -1])}, bytes(4)), id="negative shape"),
        pytest.param(file_with({"t": entry(shape=[True])}, bytes(4)), id="boolean shape"),
        pytest.param(file_with({"t": entry(shape=[2**40], offsets=[0, 2**42])}, bytes(4)), id="terabytes declared"),
        pytest.param(file_with({"t": entry(shape=[0, 2**62, 2**62], offsets=[0, 0])}), id="empty but vast"),
        pytest.param(file_with({"t": entry(), "u": entry()}, bytes(8)), id="overlap"),
        pytest.param(file_with({"t": entry(offsets=[4, 8])}, bytes(8)), id="gap"),
        pytest.param(file_with({"t": entry()}, bytes(5)), id="trailing bytes"),
    ],
)
def test_malformed_files_are_refused(data):
    with pytest.raises(wire.WireError):
        decode(data)


def test_the_check_runs_before_any_tensor_is_read():
    def check(entries):
        raise LookupError(sorted(one.name for one in entries))

    source = io.BytesIO(SAMPLE)
    with pytest.raises(LookupError, match=r"\['a', 'b'\]"):
        wire.decode(source, len(SAMPLE), check=check)
    assert len(source.read()) == 3 * 4 + 8
