"""`scripts/test-spark35` runs the tests on the oldest Keras that is allowed."""

import keras
import pytest

IS_OLDEST_KERAS = keras.__version__.startswith("3.7.")


def skip_on_oldest_keras(fault):
    """Skips the rest of the test, for a fault that is Keras's own."""
    if IS_OLDEST_KERAS:
        pytest.skip(f"In Keras 3.7, {fault}")
