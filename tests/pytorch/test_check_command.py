import sys

from tests.support import drivers


def test_the_check_for_gpu_machines_passes_on_a_cpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.worker", "--case", "pytorch", "--rows", "640", "--epochs", "1"]
    printed = drivers.run(command, tmp_path / "log", cwd=drivers.ROOT)
    assert "pytorch, mlp, on cpu" in printed
    assert "in bfloat16, the weights differ" in printed
