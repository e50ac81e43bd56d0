"""Tensors into and out of the request at hand."""

from __future__ import annotations

from collections.abc import Callable

from flask import Response, g, request

from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import Refusal

HEADER_BYTES, HEADER_BYTES_PER_TENSOR = 64 << 10, 512
MOST_JSON_BYTES = 64 << 20


def most_header_bytes(tensors: int) -> int:
    return HEADER_BYTES + HEADER_BYTES_PER_TENSOR * tensors


def read(
    limit: int, max_header: int, admit: Callable[[list[wire.TensorInfo]], None], keep: wire.Keep | None = None
) -> tuple[wire.Tensors, dict[str, str]]:
    """`admit` sees the header before any tensor is read, and raises to refuse it."""
    if (size := request.content_length) is None:
        raise Refusal("length_required", "a body needs a Content-Length")
    if size > limit:
        raise Refusal("too_large", f"for this model, the body takes at most {limit} bytes, not {size}")
    try:
        return wire.decode(g.connection, size, check=admit, max_header=max_header, keep=keep)
    except wire.WireError as error:
        code = "truncated" if isinstance(error, wire.TruncatedError) else "malformed"
        raise Refusal(code, f"the body is not a whole safetensors file: {error}") from None


def read_bytes(limit: int) -> bytearray:
    if (size := request.content_length or 0) > limit:
        raise Refusal("too_large", f"the body takes at most {limit} bytes, not {size}")
    try:
        return wire.read_exactly(g.connection, size)
    except wire.TruncatedError:
        raise Refusal("truncated", "the body ends before its declared length") from None


def stream(encoded: wire.Encoded, headers: dict[str, str] | None = None) -> Response:
    headers = {**(headers or {}), "Content-Length": str(encoded.size)}
    return Response(g.connection.send(encoded), headers=headers, mimetype="application/octet-stream")
