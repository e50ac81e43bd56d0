"""Hide a dependency's warning that does not apply to how it is used here."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

# The workers held the optimizers' state, so a saved model rightly has none.
NOT_COMPILED = r"`compile\(\)` was not called"  # Keras's, on loading a model whose class overrides that.
NOT_BUILT = "You are saving a model that has not yet been built"
NO_OPTIMIZER_STATE = "Skipping variable loading for optimizer"

# The filters belong to the whole process. Two threads that overlap would each put back the other's.
_lock = threading.RLock()


@contextlib.contextmanager
def ignoring(message: str, category: type[Warning] = Warning) -> Iterator[None]:
    """For short work: other threads that call this wait."""
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, category)
        yield
