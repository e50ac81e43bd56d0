"""The suite may be started with `&`, with `nohup`, or by a script that ignores SIGINT."""

import subprocess
import sys
from pathlib import Path

PROBE = """
import signal, subprocess
import tests.conftest

print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
print(subprocess.run(["sh", "-c", "kill -INT $$"]).returncode == -signal.SIGINT)
"""


def test_sigint_reaches_the_tests_and_their_children_though_the_shell_ignores_it():
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-c", PROBE]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True, timeout=60)
    assert printed.split() == ["True", "True"]
