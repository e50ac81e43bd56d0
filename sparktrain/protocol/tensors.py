"""Named tensors to and from the safetensors format, as a stream.

The format is eight bytes of header length, a JSON header, and the tensors' raw bytes. The `safetensors`
package is not used here because it needs the whole file in memory, copies it both ways, and cannot load
bfloat16 into NumPy. The tests hold this module to that package, byte for byte.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Tensors = dict[str, np.ndarray]
Keep = Callable[[str, np.ndarray], Any]  # Takes each tensor as it is read, and gives what is to stand for it.

MAX_HEADER_BYTES = 64 << 20
_SMALL_BYTES = 32 << 10
_STREAMED_BYTES = 1 << 20

# In the order in which a file holds them: widest first, so that a reader that maps it finds every tensor aligned.
_NAMES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_RANKED_CODES = {name: (rank, code) for rank, (code, name) in enumerate(_NAMES.items())}
DTYPE_NAMES = frozenset(_NAMES.values())


class WireError(ValueError):
    """The bytes are not a well-formed safetensors file."""


class TruncatedError(WireError):
    """The stream ended before the file did."""


class Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


@dataclass(frozen=True)
class TensorInfo:
    """One tensor, as the header declares it."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Streamed:
    """Stands in for a tensor that is too large to copy at once. `read` gives a slice along its first axis."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(slice(0, self.shape[0])), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Streamed:
        start, stop, _ = rows.indices(len(self))
        shape = (stop - start, *self.shape[1:])
        return Streamed(self.dtype, shape, lambda some: self.read(slice(start + some.start, start + some.stop)))

    def pieces(self) -> Iterator[memoryview]:
        length = self.shape[0]
        count = max(1, _STREAMED_BYTES * length // max(1, self.nbytes))
        return (raw(self.read(slice(first, min(first + count, length)))) for first in range(0, length, count))


@dataclass(frozen=True)
class Encoded:
    """A safetensors file in parts. All but the first are views of the tensors, not copies."""

    parts: list[memoryview | Streamed]

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def pieces(self) -> Iterator[memoryview]:
        for part in self.parts:
            yield from part.pieces() if isinstance(part, Streamed) else [part]

    def slices(self, limit: int) -> Iterator[memoryview]:
        """The file in runs of at most `limit` bytes. Small tensors are joined, to save a system call for each."""
        joined = bytearray()
        for piece in self.pieces:
            small = len(piece) < min(limit, _SMALL_BYTES)
            if joined and (not small or len(joined) + len(piece) > limit):
                yield memoryview(joined)
                joined = bytearray()
            if small:
                joined += piece
            else:
                yield from (piece[start : start + limit] for start in range(0, len(piece), limit))
        if joined:
            yield memoryview(joined)

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)


@functools.cache
def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # Only here, since it can take longer to load than all the rest of the server.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def raw(tensor: np.ndarray) -> memoryview:
    """The tensor's bytes in C order: a view where it is contiguous, otherwise a copy."""
    return np.asarray(tensor, order="C").reshape(-1).view(np.uint8).data


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    """The tensors as a group within a file: each name begins with `prefix/`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Any]) -> Tensors:
    """The group that `prefixed` made, with its own names again."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}


def encode(tensors: Mapping[str, np.ndarray | Streamed], metadata: Mapping[str, str] | None = None) -> Encoded:
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    parts: list[memoryview | Streamed] = []
    offset = 0
    for (_, code), name in sorted((_RANKED_CODES[tensor.dtype.name], name) for name, tensor in tensors.items()):
        if not isinstance(tensor := tensors[name], Streamed):
            tensor = np.asarray(tensor, dtype_named(_NAMES[code]))
        end = offset + tensor.nbytes
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (offset, end)}
        parts.append(tensor if isinstance(tensor, Streamed) else raw(tensor))
        offset = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return Encoded([memoryview(len(text).to_bytes(8, "little") + text), *parts])


def decode(
    source: Readable,
    size: int,
    *,
    check: Callable[[list[TensorInfo]], None] | None = None,
    max_header: int = MAX_HEADER_BYTES,
    keep: Keep | None = None,
    allocate: Callable[[TensorInfo], np.ndarray] = lambda entry: np.empty(entry.shape, entry.dtype),
) -> tuple[Tensors, dict[str, str]]:
    """Read a file of `size` bytes straight into new arrays, and return them with its metadata.

    `check` sees what the header declares before anything is allocated, and raises to refuse it. No more
    than `size` bytes are ever read or allocated.
    """
    if size < 8:
        raise WireError("it is too short to be a safetensors file")
    length = int.from_bytes(read_exactly(source, 8), "little")
    if length > min(size - 8, max_header):
        raise WireError("it does not start with a safetensors header")
    entries, metadata = _parse_header(read_exactly(source, length), size - 8 - length)
    if check:
        check(entries)
    tensors = {}
    for entry in entries:
        try:
            tensors[entry.name] = tensor = allocate(entry)
        except (ValueError, OverflowError):  # An empty tensor may still declare absurd dimensions.
            raise WireError(f"tensor {entry.name[:80]!r} has an impossible shape") from None
        _fill(source, raw(tensor))
        if keep:
            tensors[entry.name] = tensor = keep(entry.name, tensor)
    return tensors, metadata


def read_exactly(source: Readable, size: int) -> bytearray:
    buffer = bytearray(size)
    _fill(source, memoryview(buffer))
    return buffer


def _fill(source: Readable, buffer: memoryview) -> None:
    while len(buffer):
        count = source.readinto(buffer)
        if not count:
            raise TruncatedError("it ends before its declared length")
        buffer = buffer[count:]


def _parse_header(text: bytearray, data_size: int) -> tuple[list[TensorInfo], dict[str, str]]:
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError):
        raise WireError("its header is not JSON") from None
    if not isinstance(header, dict):
        raise WireError("its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise WireError("its metadata is not a map of strings")

    spans = sorted((_parse_entry(*item) for item in header.items()), key=lambda item: item[:2])
    offset = 0
    for start, end, entry in spans:
        if start != offset or end - start != math.prod(entry.shape) * entry.dtype.itemsize:
            raise WireError(f"the offsets of tensor {entry.name[:80]!r} do not match its shape and place")
        offset = end
    if offset != data_size:
        raise WireError(f"its tensors take {offset} bytes, but {data_size} follow the header")
    return [entry for _, _, entry in spans], metadata


def _parse_entry(name: str, fields: Any) -> tuple[int, int, TensorInfo]:
    try:
        dtype, shape, (start, end) = dtype_named(_NAMES[fields["dtype"]]), fields["shape"], fields["data_offsets"]
        sound = isinstance(shape, list) and len(shape) <= 32
        if sound and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)):
            return start, end, TensorInfo(name, dtype, tuple(shape))
    except (KeyError, TypeError, ValueError):
        pass
    raise WireError(f"tensor {name[:80]!r} has no valid dtype, shape and data_offsets")
