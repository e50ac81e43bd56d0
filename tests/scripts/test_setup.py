"""When the scripts set up, and what they say when they cannot. pip and the package managers are fakes."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def calls(clone):
    """Gives the clone an environment that only records its calls, and returns their reader."""
    log = clone.cwd / "calls"
    log.touch()
    clone.fake(
        clone.root / ".venv/bin/python",
        f"""echo "$*" >> '{log}'
        case "$*" in
          *install*) exit "${{PIP_STATUS:-0}}" ;;
          *find_spec*) echo '{clone.cwd}/pyspark' ;;
        esac""",
    )
    return lambda word: [line for line in log.read_text().splitlines() if word in line]


def java(version):
    return f"echo 'openjdk version \"{version}\"' >&2"


def test_packages_are_installed_once_and_again_when_pyproject_changes(clone, calls):
    clone.run("test", "--quick")
    clone.run("test", "--quick", "-x")
    assert calls("install") == ["-m pip install --quiet --editable .[dev]"]
    assert [call.partition("-reorder ")[2] for call in calls("pytest")] == ["-m not slow", "-m not slow -x"]

    with (clone.root / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    clone.run("test", "--quick")
    assert len(calls("install")) == 2


def test_an_interrupted_install_is_redone_without_its_half_written_package(clone, calls):
    assert clone.run("test", "--quick", PIP_STATUS="130").returncode != 0
    assert calls("pytest") == []
    packages = clone.root / ".venv/lib/python3.11/site-packages"
    (packages / "half-1.dist-info").mkdir(parents=True)
    (packages / "whole-1.dist-info").mkdir()
    (packages / "whole-1.dist-info/INSTALLER").touch()

    assert clone.run("test", "--quick").returncode == 0
    assert len(calls("install")) == 2
    assert [path.name for path in packages.iterdir()] == ["whole-1.dist-info"]


def test_quickstart_puts_the_model_in_the_clone(clone, calls):
    clone.fake(clone.bin / "java", java("21.0.4"))

    assert clone.run("quickstart").returncode == 0
    assert calls("digits") == [f"examples/digits.py --output {clone.root}/digits.keras"]


def test_quickstart_hides_banners_but_passes_on_errors_and_the_exit_code(clone, calls):
    clone.fake(clone.bin / "java", java("21.0.4"))
    assert clone.run("quickstart").returncode == 0
    script = "echo 'WARNING: Using incubator modules: x' >&2; echo Epoch; echo 'No such file' >&2; exit 3"
    clone.fake(clone.root / ".venv/bin/python", script)

    result = clone.run("quickstart")

    assert (result.returncode, result.stdout, result.stderr) == (3, "Epoch\n", "No such file\n")


def test_one_line_says_what_to_install_when_no_recent_java_can_be_had(clone, calls):
    clone.fake(clone.bin / "java", java("1.8.0_412"))
    for manager in ("apt-get", "micromamba", "mamba", "conda"):
        clone.fake(clone.bin / manager, "echo no such package >&2; exit 1")
    clone.run("quickstart")

    result = clone.run("quickstart")

    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "Install Java 17" in result.stderr
    assert calls("digits") == []


@pytest.mark.parametrize(("content", "accepted"), [("genuine", True), ("tampered", False)])
def test_a_jar_is_used_only_if_it_matches_its_checksum(clone, calls, content, accepted):
    checksum = hashlib.sha256(b"genuine").hexdigest()
    for listed in (clone.root / "scripts/lib").glob("*-jars.txt"):
        listed.write_text(f"org.example thing 1.0 {checksum}\n")
    clone.fake(clone.bin / "java", f'{java("17.0.1")}; [ "$1" = -version ] || printf {content} > thing-1.0.jar')
    for overlay in ("keras-hub", "torch"):
        clone.fake(clone.root / ".local" / overlay / "bin/python", f"echo '{clone.cwd}'")

    result = clone.run("test")

    assert bool(calls("pytest")) is accepted
    assert ("does not match its checksum" in result.stderr) is not accepted


@pytest.mark.slow
def test_java_reads_the_trust_store_that_an_unpacked_jdk_gets(tmp_path):
    script = Path(__file__).parents[2] / "scripts/lib/trust_store.py"
    subprocess.run([sys.executable, script, tmp_path / "cacerts"], check=True, timeout=60)

    listing = subprocess.run(
        ["keytool", "-list", "-keystore", tmp_path / "cacerts", "-storepass", "changeit"],
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert listing.stdout.count("trustedCertEntry") > 10
