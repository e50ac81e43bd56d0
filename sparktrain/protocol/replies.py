"""The JSON replies other than the status and those for nodes. The OpenAPI document quotes the annotations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from sparktrain.protocol.layout import Role
from sparktrain.protocol.status import Blamed, Metrics, Version

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Empty:
    pass


@dataclass(frozen=True)
class Health:
    status: Literal["ok"] = "ok"


@dataclass(frozen=True)
class Waiting:
    waiting: Annotated[bool, "Always true."] = True


@dataclass(frozen=True)
class Flushed:
    version: Version


@dataclass(frozen=True)
class EpochMetrics:
    epoch: Annotated[int, "Counts from 1."]
    metrics: Metrics


@dataclass(frozen=True)
class HistoryReply:
    epochs: Annotated[list[EpochMetrics], "Those that every worker has pushed."]


@dataclass(frozen=True, kw_only=True)
class TensorStatus:
    name: Annotated[str, "Its position, and its name in a safetensors body."]
    path: Annotated[str, "Keras's name for it."]
    shape: Annotated[list[int], "Empty for a scalar."]
    dtype: Annotated[str, "NumPy's name for its type."]
    role: Annotated[Role, "How it is merged."]
    norm: Annotated[float | None, "Euclidean. Null if it holds an infinity, as a fixed mask may."]
    largest: Annotated[float | None, "The largest magnitude in it. Null likewise."]
    change: Annotated[float | None, "The norm of its last change. Null if this server has seen none."]
    changed_version: Annotated[int | None, "The version that made that change."]


@dataclass(frozen=True)
class TensorsReply:
    version: Version
    tensors: Annotated[list[TensorStatus], "In the order of `model.weights`."]


@dataclass(frozen=True)
class ErrorReply:
    code: Annotated[str, "Names the cause."]
    message: Annotated[str, "For people."]
    tensor: Blamed = None


def from_json(kind: type[Reply], fields: Any) -> Reply:
    """Unknown keys are passed over. Raises ValueError for JSON of another shape."""
    import msgspec  # Here, because executors import this module, and need not have it.

    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
