"""Drivers in processes of their own, and Python environments that lack something."""

import contextlib
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import psutil

from tests.support.relay import kill

ROOT = Path(__file__).parents[2]
STARTUP = Path(__file__).with_name("startup")


def overlay(name):
    """The folder of an environment that scripts/test has set up."""
    assert (ROOT / ".local" / name / ".installed").exists(), "Run this through scripts/test."
    return ROOT / ".local" / name


def environment(folder, without=(), plus=None):
    """A virtual environment that links to the packages of this one, less sparktrain. Returns its Python."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    added = overlay(plus).glob("lib/python*/site-packages/*") if plus else ()
    for entry in {one.name: one for one in (*Path(sysconfig.get_path("purelib")).iterdir(), *added)}.values():
        if not any(word in entry.name for word in ("sparktrain", "base.pth", *without)):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def variables(folder, **extra):
    """For a process that must find nothing through the checkout, and leave nothing outside `folder`."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYSPARK_PYTHON"}
    own = {"TMPDIR": folder, **extra}
    own["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [STARTUP, extra.get("PYTHONPATH")])))
    return inherited | {name: str(value) for name, value in own.items()}


def copy_support(folder):
    """So that a driver outside the checkout can import `tests.support`."""
    (folder / "tests").mkdir()
    for name in ("__init__.py", "support"):
        (folder / "tests" / name).symlink_to(ROOT / "tests" / name)


@contextlib.contextmanager
def started(command, log, **options):
    """However the block ends, the process and its children are gone."""
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                kill(psutil.Process(process.pid).children(recursive=True))
            process.kill()
            process.wait()


def run(command, log, **options):
    """Returns what the command printed."""
    with started(command, log, **options) as process:
        process.wait(840)  # Only against a hang: the longest takes a few minutes on two busy cores.
    assert process.returncode == 0, log.read_text()[-6000:]
    return log.read_text()


def run_tests(python, tests, folder, **extra):
    """Returns what pytest printed for these tests of the checkout, in another environment."""
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={folder / 'runs'}", tests]
    return run(command, folder / "log", cwd=ROOT, env=variables(folder, **extra))
