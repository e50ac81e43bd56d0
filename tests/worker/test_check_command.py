"""`python -m benchmarks.worker`, on a machine with little more than Keras and JAX."""

import re

import pytest

from tests.support import drivers

ABSENT = ["tensorflow", "pyspark", "py4j", "pyarrow", "pandas", "h5py", "safetensors", "cryptography", "psutil"]


@pytest.mark.slow
def test_every_check_passes_on_a_cpu_and_says_where_it_ran(tmp_path):
    python = drivers.environment(tmp_path / "environment", without=[*ABSENT, "gevent", "greenlet", "msgspec"])
    variables = drivers.variables(
        tmp_path, CUDA_VISIBLE_DEVICES=-1, JAX_DISABLE_MOST_OPTIMIZATIONS=1, PYTHONPATH=drivers.ROOT
    )
    command = [python, "-m", "benchmarks.worker", "--rows", 640, "--epochs", 1, "--batch-size", 16]
    printed = drivers.run(command, tmp_path / "log", cwd=tmp_path, env=variables)
    assert re.findall(r"(?m)^ok +(\w+)", printed) == ["right_device", "same_result", "mixed_precision", "two_workers"]
    assert re.search(r"throughput +[\d.]+% of fit's.*\nThis ran on the CPU", printed)
