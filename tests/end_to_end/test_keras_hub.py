import sys

import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.version_info < (3, 11), reason="keras-hub needs Python 3.11")
def test_the_tests_of_pretrained_models_pass_in_their_own_environment(tmp_path):
    python = drivers.overlay("keras-hub") / "bin" / "python"
    assert " passed" in drivers.run_tests(python, "tests/pretrained", tmp_path)
