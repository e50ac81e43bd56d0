import _thread
import contextlib
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import sparktrain
from sparktrain import cli
from tests.support.server import TOKEN, Http, body_of, gone, wait_until


@contextlib.contextmanager
def command(*arguments, printed=None):
    with subprocess.Popen(
        [sys.executable, "-m", "sparktrain", "server", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            lines = [] if printed is None else printed
            while not lines or not lines[-1].startswith("Serving"):
                lines.append(process.stdout.readline())
                assert lines[-1], "".join(lines)
            yield process, Http(int(lines[-1].rpartition(":")[2]))
        finally:
            process.kill()


@pytest.mark.slow
def test_the_server_serves_a_keras_file_stops_on_a_signal_and_resumes(tmp_path, monkeypatch):
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.save(tmp_path / "model.keras")
    kernel, bias = model.get_weights()
    delta = body_of(np.full_like(kernel, 0.5), np.full_like(bias, 0.5))
    flags = ["--model", tmp_path / "model.keras", "--workers", "2", "--optimizer", "average"]
    flags += ["--checkpoint-dir", tmp_path / "checkpoints"]

    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    with command(*flags) as (process, http):
        children = psutil.Process(process.pid).children(recursive=True)
        np.testing.assert_array_equal(http.get("/v1/weights").tensors["0"], kernel)
        pushed = http.push(delta)
        np.testing.assert_allclose(pushed.tensors["0"], kernel + 0.25, atol=1e-6)
        process.terminate()
        assert TOKEN not in process.communicate(timeout=60)[0]
        assert process.returncode == 0
        wait_until(lambda: all(map(gone, children)))
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert TOKEN.encode() not in checkpoint.read_bytes()

    token_file = tmp_path / "token"
    with command(*flags, "--port", str(http.port), "--token-file", token_file) as (process, again):
        token = token_file.read_text().strip()
        assert (again.port, token_file.stat().st_mode & 0o777) == (http.port, 0o600)
        assert again.get("/v1/weights").status == 401
        repeated = again.push(delta, token=token)
        assert (repeated.version, repeated.body) == (1, pushed.body)
        assert again.push(delta, token=token, seq=2, base=1).version == 2
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("private_tmp")
@pytest.mark.parametrize("flags", [[], ["--checkpoint-dir", "checkpoints"]], ids=["no_folder", "broken_folder"])
def test_weights_that_no_checkpoint_holds_go_to_a_file_that_is_named(tmp_path, monkeypatch, caplog, capsys, flags):
    import keras

    layer = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")
    keras.Sequential([keras.Input((3,)), layer]).save(tmp_path / "model.keras")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The test process keeps its own handlers.
    caplog.set_level("INFO", "sparktrain")

    def push_and_stop():
        try:
            wait_until(lambda: "Serving" in caplog.text)
            shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
            (tmp_path / "checkpoints").touch()
            Http(int(re.search(r"Serving .*:(\d+)", caplog.text)[1])).push(body_of(np.ones((3, 2), "float32")))
        finally:
            _thread.interrupt_main()

    threading.Thread(target=push_and_stop, daemon=True).start()
    assert cli.main(["server", "--model", "model.keras", "--optimizer", "average", *flags]) == bool(flags)
    assert ("stopped at version 1, and could not write that" in capsys.readouterr().err) == bool(flags)
    kept = keras.saving.load_model(re.search(r"The model is kept .* at (\S+)", caplog.text)[1])
    assert kept.get_weights()[0].tolist() == [[2, 2]] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "0"], "--workers must be a whole number of 1 or more"),
        (["--port", "http"], "port must be a whole number"),
        (["--host", "http://localhost"], "with no scheme or port"),
        (["--token-file", "."], "Cannot use . as the token file"),
        (["--token-file", "no/such/folder/token"], "Cannot use no/such/folder/token as the token file"),
        pytest.param([], "no such file", marks=pytest.mark.slow),
    ],
)
def test_a_bad_value_is_a_short_message_and_exit_code_1(flags, message, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")  # So that what the command sets is undone.
    assert cli.main(["server", "--model", "missing.keras", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_server_does_not_start_without_a_token(monkeypatch, capsys):
    monkeypatch.delenv("SPARKTRAIN_TOKEN", raising=False)
    assert cli.main(["server", "--model", "model.keras"]) == 1
    assert "Set SPARKTRAIN_TOKEN" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [[], ["server"], ["server", "--model", "m", "--token", "t"], ["server", "--model", "m", "--optimizer", "sgd"]],
)
def test_bad_flags_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "usage: sparktrain" in capsys.readouterr().err


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"sparktrain {sparktrain.__version__}\n"


@pytest.mark.slow
def test_under_tls_the_server_prints_the_certificate_that_it_serves(tmp_path, monkeypatch, capsys):
    import keras

    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save(model := tmp_path / "model.keras")
    monkeypatch.setenv("SPARKTRAIN_TOKEN", TOKEN)
    with command("--model", model, "--tls", printed=(lines := [])):
        (certfile := tmp_path / "printed").write_text("".join(lines))
        assert cli.main(["status", lines[-1].split()[-1], "--tls-cert", str(certfile)]) == 0
    assert cli.main(["server", "--model", str(model), "--tls-cert", str(certfile)]) != 0
    assert "--tls-cert and --tls-key go together" in capsys.readouterr().err
