import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow


def test_the_tests_of_pytorch_models_pass_with_no_keras_or_tensorflow_installed(tmp_path):
    python = drivers.environment(tmp_path / "environment", without=["tensorflow", "keras"], plus="torch")
    assert " passed" in drivers.run_tests(python, "tests/pytorch", tmp_path, PYTHONPATH=drivers.ROOT)
