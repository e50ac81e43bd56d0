import sys

import pytest

from tests.support import drivers

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.version_info < (3, 11), reason="keras-hub needs Python 3.11")
def test_the_tests_of_pretrained_models_pass_in_their_own_environment(tmp_path):
    python = drivers.overlay("keras-hub") / "bin" / "python"
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'runs'}",
        "tests/pretrained",
    ]
    assert " passed" in drivers.run(command, tmp_path / "log", cwd=drivers.ROOT, env=drivers.variables(tmp_path))
