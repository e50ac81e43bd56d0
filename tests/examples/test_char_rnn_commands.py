"""The example's commands as real processes, in an environment without Spark."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import safetensors
import saves
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.graph.keras_util import keras_model_to_graph_def
from tensorboard.util.tensor_util import make_ndarray

from sparktrain.protocol.client import Address, Client
from tests.support import drivers
from tests.support.nodes import WORDS, free_port, small_text
from tests.support.relay import PATIENCE, is_gone, wait_until
from tests.support.versions import IS_OLDEST_KERAS

pytestmark = pytest.mark.slow

EXAMPLE = drivers.ROOT / "examples" / "char_rnn"
SMALL = "--rnn_size 32 --num_layers 1 --seq_length 16 --batch_size 8 --learning_rate 0.02"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return drivers.environment(tmp_path_factory.mktemp("environment"), without=("pyspark", "py4j", "pyarrow", "pandas"))


@pytest.fixture
def start(tmp_path, python, monkeypatch):
    """Starts a command, whose output is then in `output(name)`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SPARKTRAIN_TOKEN", raising=False)
    Path("data/tinyshakespeare").mkdir(parents=True)
    Path("data/tinyshakespeare/input.txt").write_text(small_text(), encoding="utf-16", newline="\r\n")
    variables = drivers.variables(tmp_path, PYTHONPATH=drivers.ROOT, PYTHON=python, PORT=free_port())
    with contextlib.ExitStack() as undo:

        def start(name, line, servers=1, **options):
            script, *arguments = line.split()
            command = [python] * script.endswith(".py") + [EXAMPLE / script, *arguments]
            return undo.enter_context(
                drivers.started(command, f"{name}.log", env=variables | {"SERVERS": str(servers)}, **options)
            )

        yield start


def output(name):
    return Path(f"{name}.log").read_text(encoding="utf-8")


def wait_for(name, words):
    wait_until(lambda: words in output(name), f"{words!r} from {name}")


def checkpoint():
    """The state in the newest one."""
    for path in sorted(Path("distrib-train/checkpoints").glob("checkpoint-*"))[-1:]:
        with safetensors.safe_open(path, "np") as file:
            return json.loads(file.metadata()["state"])
    return None


def test_a_run_outlives_its_saving_worker_and_its_ps(start):
    """The ps's callbacks let no worker get an epoch ahead, so a missing worker holds the run while a fault strikes."""
    split = start("split", "data_splitter.py --data_dir data/tinyshakespeare --num_parts 2 --out_dir sharded_data")
    assert split.wait(PATIENCE) == 0
    port = free_port()
    node = (
        f"train.py --distributed --ps_hosts 127.0.0.1:{port} --worker_hosts 127.0.0.1:9000,127.0.0.1:9001 "
        f"--data_dir sharded_data --save_dir distrib-train {SMALL} --job_name"
    )
    first, ps = start("first", f"{node} worker --task_index 0"), start("ps", f"{node} ps --task_index 0")
    wait_for("first", "Saved version")
    client = Client(Address("127.0.0.1", port, Path("distrib-train/token").read_text().strip()), PATIENCE)
    wait_until(lambda: client.status().workers[0].epoch == 1)
    assert saves.load_model(Path("distrib-train")).name == "char_rnn"  # As sample.py would, in mid-run.
    first.kill()

    second = start("second", f"{node} worker --task_index 1")
    wait_for("second", "Saved version")  # It has taken over the lease.
    wait_until(checkpoint)
    ps.kill()
    again = {"ps": start("ps", f"{node} ps --task_index 0"), "first": start("first", f"{node} worker --task_index 0")}
    for name, process in (again | {"second": second}).items():
        assert process.wait(PATIENCE) == 0, output(name)
    assert "going on after 1 epochs and 0 rows" in output("first")
    assert "The ps has started again" in output("second")
    last, worker = (
        checkpoint(),
        checkpoint()["progress"]["0"],
    )  # Every round of 32 batches since the restart counted once.
    assert (last["epoch"], worker["seq"], worker["rows_trained"]) == (
        4,
        3 * -(-worker["rows"] // (32 * 8)),
        3 * worker["rows"],
    )
    assert Path("distrib-train/token").stat().st_mode & 0o777 == 0o600

    assert start("sample", "sample.py --save_dir distrib-train -n 500 --prime ROMEO: --seed 1").wait(PATIENCE) == 0
    words = output("sample").partition("ROMEO:")[2].split()
    assert sum(word in (*WORDS, "ROMEO:") for word in words) > len(words) / 2 > 30

    events = EventAccumulator(str(max(Path("logs").iterdir()) / "train"), {"tensors": 0}).Reload()
    losses = [float(make_ndarray(event.tensor_proto)) for event in events.Tensors("epoch_loss")]
    assert losses[-1] < losses[0]
    # The oldest Keras tags them by name alone, so two kernels are one, and two biases.
    assert len(events.PluginTagToContent("histograms")) == (4 if IS_OLDEST_KERAS else 6)
    graph = keras_model_to_graph_def(json.loads(events.Tensors("keras")[0].tensor_proto.string_val[0]))
    assert any(b"LSTM" in part.attr["keras_class"].s for part in graph.node)


def test_launch_trains_until_ctrl_c_ends_every_process(start):
    launch = start("launch", f"launch.sh {SMALL} --num_epochs 10000", start_new_session=True)
    wait_for("launch", "Epoch 1/")
    processes = psutil.Process(launch.pid).children(recursive=True)
    os.killpg(launch.pid, signal.SIGINT)
    assert launch.wait(PATIENCE) == 130
    wait_until(lambda: all(map(is_gone, processes)))
    assert "Traceback" not in output("launch")
    assert checkpoint()["epoch"] >= 1


def test_launch_trains_with_two_servers(start):
    assert start("launch", f"launch.sh {SMALL} --num_epochs 2", servers=2).wait(PATIENCE) == 0, output("launch")
    assert "Server 1 of 2 holds its slice" in output("launch")
    losses = [metrics["loss"][0] for metrics in checkpoint()["history"].values()]
    assert losses[1] < losses[0]


def test_launch_fails_when_a_node_does(start):
    assert start("launch", "launch.sh --task_index 7").wait(PATIENCE) == 2
    assert "--task_index of a" in output("launch")
