import pytest

from tests.support.relay import is_gone, wait_until
from tests.support.scripted import Run


@pytest.fixture
def run(tmp_path, private_tmp):
    yield (run := Run(tmp_path))
    assert run.processes
    wait_until(lambda: all(map(is_gone, run.processes)), "the server to be gone", 5)
