"""The variables of a model's metrics, on their way from workers to the driver.

Results do not add up: the AUC of an epoch is not the mean of its rounds' AUCs. Variables do. So a push may carry
its round's, the server sums them by epoch, and the driver, which has Keras, works out the results.
"""

from __future__ import annotations

from collections.abc import Iterable

from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.tensors import TensorInfo

STATE = "metrics/state"  # All variables in one flat array.
DESCRIPTION = "metrics/description"  # What the driver needs to read that, as JSON. The server only keeps it.
MAX_STATE_VALUES = 1 << 22
MAX_DESCRIPTION_BYTES = 1 << 20
MAX_BYTES = 8 * MAX_STATE_VALUES + MAX_DESCRIPTION_BYTES

_FORMS = {STATE: ("float64", MAX_STATE_VALUES), DESCRIPTION: ("uint8", MAX_DESCRIPTION_BYTES)}


def other_entries(entries: Iterable[TensorInfo]) -> list[TensorInfo]:
    """A push's entries without those of its metrics, which are checked here."""
    others = []
    for entry in entries:
        if entry.name not in _FORMS:
            others.append(entry)
            continue
        dtype, most = _FORMS[entry.name]
        if entry.dtype.name != dtype or len(entry.shape) != 1 or entry.shape[0] > most:
            raise Refusal("wrong_tensors", f"{entry.name} must be a flat {dtype} array of at most {most} values")
    return others
