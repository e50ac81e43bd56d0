"""Hide a dependency's warning that does not apply to how it is used here."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

# The workers held the optimizers' state, so a saved model rightly has none.
NO_OPTIMIZER_STATE = "Skipping variable loading for optimizer"

# The filters belong to the whole process. Two threads that overlap would each put back the other's.
_lock = threading.RLock()


@contextlib.contextmanager
def ignoring(message: str, category: type[Warning] = Warning) -> Iterator[None]:
    """For short work: other threads that call this wait."""
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, category)
        yield
