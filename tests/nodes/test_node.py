"""Whole runs, with the real server and each node on a thread. tests/examples kills real processes."""

import http.server
import signal
import threading
from concurrent.futures import Future

import keras
import numpy as np
import pytest

from sparktrain import tokens
from sparktrain.driver.checkpointing import checkpointer
from sparktrain.driver.checkpoints import Checkpoints
from sparktrain.errors import (
    CheckpointError,
    ClusterError,
    DivergenceError,
    ModelError,
    ServerError,
    SettingError,
    StorageError,
)
from sparktrain.model import weights
from sparktrain.nodes import Node, ps_node, saver, session
from sparktrain.protocol.client import Address, Client
from sparktrain.storage import locate
from tests.support import tables, task
from tests.support.nodes import free_port
from tests.support.relay import PATIENCE, kill, servers, wait_until

pytestmark = pytest.mark.slow


class Run:
    def __init__(self, folder, **options):
        self.port, self.folder = free_port(), folder
        usual = {"num_workers": 2, "epochs": 3, "batch_size": 16, "jit_compile": False, "verbose": 2}
        self.options = {"ps": f"127.0.0.1:{self.port}", "save_dir": folder} | usual | options

    def serve(self, model=None, **arguments):
        return in_background(Node(model or task.classifier(), **self.options).serve, **arguments)

    def work(self, index, model=None, **options):
        x, y = task.data()
        return in_background(
            Node(model or task.classifier(), **self.options | options).work, index, x[index::2], y[index::2]
        )

    def status(self):
        wait_until((self.folder / "token").exists)
        return Client(Address("127.0.0.1", self.port, tokens.read(self.folder / "token")), PATIENCE).status()

    def wait_for_epoch_of(self, index):
        wait_until(lambda: any(one.worker == str(index) and one.epoch for one in self.status().workers))

    def saved(self):
        return keras.saving.load_model(self.folder / "model.keras")


def in_background(function, *arguments, **options):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def results(*futures):
    return [future.result(PATIENCE) for future in futures]


def lockstep(**hooks):
    """Under a callback of the user's own, no worker gets an epoch ahead. So one that is missing holds the run."""
    return [keras.callbacks.LambdaCallback(**hooks)]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, private_tmp):
    monkeypatch.delenv("SPARKTRAIN_TOKEN", raising=False)
    monkeypatch.setattr(session, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(ps_node, "ABSENT_SECONDS", 0.5)
    yield
    assert not servers()


def test_workers_come_first_find_a_stale_token_and_all_end_with_the_same_trained_model(tmp_path, capsys, caplog):
    run = Run(tmp_path, must_match={"vocabulary": ["a", "b"]})
    (tmp_path / "token").write_text("of-an-earlier-run")
    (tmp_path / "token").chmod(0o644)
    # Each node's frozen layer starts differently, and the ps's must win.
    starts = map(keras.initializers.GlorotUniform, range(4))
    models = [task.classifier(keras.layers.Dense(16, kernel_initializer=one, trainable=False)) for one in starts]
    first = run.work(0, models[0])
    wait_until(lambda: "Waiting for the ps" in capsys.readouterr().out)
    ps = run.serve(models[2], validation_data=task.data(100, seed=5), callbacks=lockstep())
    wait_until((tmp_path / "model.keras").exists)  # The elected worker's, since the run cannot end yet.
    assert np.array_equal(run.saved().get_weights()[0], models[2].get_weights()[0])

    with pytest.raises(SettingError, match=r"Worker 1 does not match the ps .*: batch_size is 16 there and 8 here"):
        results(run.work(1, batch_size=8))
    with pytest.raises(ClusterError, match="Worker 0 is already running"):
        results(run.work(0, models[3]))

    history, *_ = results(ps, first, run.work(1, models[1]))
    assert "was refused this index: batch_size is 16 on the ps and 8 on it" in caplog.text
    assert "was refused this index: Worker 0 is already running" in caplog.text
    assert " left" not in caplog.text
    assert len(history.history["val_loss"]) == 3
    assert task.keeps_up_with_keras(run.saved())
    assert all(task.same_weights(model.get_weights(), run.saved().get_weights()) for model in models[:3])
    assert not list(tmp_path.glob(".drafts/*"))

    results(run.work(1, models[3]))  # After the ps has gone.
    assert task.same_weights(models[3].get_weights(), models[2].get_weights())
    with pytest.warns(UserWarning, match="none of the 3 is left to train.*another save_dir"):
        results(run.serve(models[3]))
    with pytest.raises(CheckpointError, match=r"(?s)another model.*a save_dir of its own"):
        results(run.serve())


def test_nodes_that_share_no_folder_outlive_the_server_and_a_saver_whose_disk_is_full(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "shared-by-hand")
    run, publish = Run(tmp_path / "ps"), saver.Folder.publish

    def unless_full(folder, *arguments):
        if folder.path.name == "full":
            raise StorageError("No space left on device.")
        return publish(folder, *arguments)

    def strike(epoch, _):
        if epoch == 1:
            wait_until((tmp_path / "roomy" / "model.keras").exists)
            wait_until(lambda: list((run.folder / "checkpoints").glob("checkpoint-*")))
            kill(servers())

    monkeypatch.setattr(saver.Folder, "publish", unless_full)
    monkeypatch.setattr(
        checkpointer, "PATIENCE_SECONDS", 3.0
    )  # For which the ps goes on calling a server that has died.
    ps = run.serve(callbacks=lockstep(on_epoch_end=strike))
    first = run.work(0, save_dir=tmp_path / "full")
    wait_until(lambda: "another worker gets the turn" in caplog.text)
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "mistyped")
    with pytest.raises(SettingError, match="refused the token in SPARKTRAIN_TOKEN"):
        results(run.work(1))
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "shared-by-hand")
    results(ps, first, run.work(1, save_dir=tmp_path / "roomy"))
    assert "The weight server died" in caplog.text
    assert task.keeps_up_with_keras(run.saved())
    assert not (run.folder / "token").exists()


def test_every_node_says_that_the_run_has_diverged(tmp_path):
    run, (x, y) = Run(tmp_path), task.data()
    ps, sound = run.serve(callbacks=lockstep()), run.work(0)
    run.wait_for_epoch_of(0)
    huge = Node(task.classifier(), **run.options)
    for node in (in_background(huge.work, 1, x, y, sample_weight=np.full(len(x), 3e38)), sound, ps):
        with pytest.raises(DivergenceError, match="Worker 1 keeps failing in epoch 1"):
            results(node)


def test_a_callback_that_stops_the_run_ends_every_node_well(tmp_path):
    run = Run(tmp_path, epochs=1000, num_workers=1)
    stop = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=2)
    history, _ = results(run.serve(callbacks=[stop]), run.work(0))
    assert history.epoch == [0, 1, 2]
    assert task.keeps_up_with_keras(run.saved())


def test_the_final_model_stands_though_the_holder_stalls_across_the_flush(tmp_path, monkeypatch, capsys):
    run, model, publish = Run(tmp_path, num_workers=1), task.classifier(), saver.Folder.publish
    stalled, published = threading.Event(), []

    def stalling(folder, lease, approved):
        def then_stall():
            answer = approved()
            stalled.set()
            wait_until(lambda: "Saved the model" in capsys.readouterr().out)
            return answer

        published.append(publish(folder, lease, then_stall))

    monkeypatch.setattr(saver.Folder, "publish", stalling)
    results(run.serve(model, callbacks=lockstep(on_epoch_end=lambda *_: stalled.wait(PATIENCE))), run.work(0))
    assert published == [False]
    assert task.same_weights(model.get_weights(), run.saved().get_weights())


def test_ctrl_c_on_the_ps_saves_the_flushed_model_and_breaks_off_the_workers(tmp_path):
    def interrupt(epoch, _):
        if epoch == 2:
            raise KeyboardInterrupt

    run, model = Run(tmp_path, epochs=1000, num_workers=1), task.classifier()
    ps, worker = run.serve(model, callbacks=lockstep(on_epoch_end=interrupt)), run.work(0)
    with pytest.raises(ServerError, match="The ps was interrupted"):
        results(worker)
    assert isinstance(ps.exception(PATIENCE), KeyboardInterrupt)
    assert task.keeps_up_with_keras(run.saved())
    assert task.same_weights(model.get_weights(), run.saved().get_weights())


def test_sigterm_to_the_ps_leaves_a_checkpoint_and_the_flushed_model(tmp_path):
    run, model = Run(tmp_path, epochs=1000, num_workers=1), task.classifier()
    worker = run.work(0)
    hooks = lockstep(on_epoch_end=lambda epoch, _: epoch == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        Node(model, **run.options).serve(callbacks=hooks)
    with pytest.raises(ServerError, match="The ps was interrupted"):
        results(worker)
    assert task.keeps_up_with_keras(run.saved())
    assert task.same_weights(model.get_weights(), run.saved().get_weights())
    assert Checkpoints(locate(tmp_path / "checkpoints"), weights.layout_of(model)).resume().epoch == 3


def test_a_ps_refuses_a_callback_that_could_not_reach_the_workers_recurrent_state(tmp_path):
    model = keras.Sequential([keras.Input((3, 1), batch_size=16), keras.layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    with pytest.raises(SettingError, match="cannot read or reset the workers' state"):
        results(Run(tmp_path, shuffle=False).serve(model, callbacks=lockstep()))


def test_nobody_waits_for_ever_for_a_node_that_never_comes(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "3")
    alone, lonely = Run(tmp_path / "ps").serve(), Run(tmp_path / "worker").work(0)
    with pytest.raises(ClusterError, match="Worker 0 has not come in 3 s"):
        results(alone)
    with pytest.raises(ServerError, match=r"The ps at http://127.0.0.1:\d+ gave no answer in 3 s"):
        results(lonely)


def test_a_worker_that_finds_another_server_at_the_address_says_so_at_once(tmp_path):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    run, asked = Run(tmp_path), []
    with http.server.HTTPServer(("127.0.0.1", run.port), NotFound) as server:
        in_background(server.serve_forever, 0.05)
        error = run.work(0).exception(PATIENCE)
        server.shutdown()
    assert (isinstance(error, ServerError), "HTTP 404" in str(error), asked) == (True, True, ["/v1/terms"])


def test_a_run_goes_on_only_with_its_own_must_match_whether_it_has_finished_or_not(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("run/**/*") if path.is_file()}

    def refuses_another():
        other, before = Run(tmp_path / "run", num_workers=1, epochs=3, must_match={"vocabulary": "ac"}), files()
        for node in (other.serve(), other.work(0)):
            with pytest.raises(CheckpointError, match="another must_match: vocabulary is 'ab' there and 'ac' here"):
                results(node)
        assert files() == before

    run = Run(tmp_path / "run", num_workers=1, epochs=1, must_match={"vocabulary": "ab"})
    results(run.serve(), run.work(0))
    refuses_another()
    (run.folder / "checkpoints" / "finished.json").unlink()  # As if the ps had been killed.
    refuses_another()
    run.options["epochs"] = 2
    history, _ = results(run.serve(), run.work(0))
    assert history.epoch == [0, 1]


def test_a_worker_that_comes_back_with_other_rows_is_warned_of_and_trains_them_all(tmp_path, monkeypatch, caplog):
    run, (x, y) = Run(tmp_path, num_workers=1, epochs=1, batch_size=10, frequency="batch"), task.data()
    push, offsets, statuses = Client.push, [], []

    def die_at_row_60(client, message, *rest):
        reply = push(client, message, *rest)
        offsets.append(message.offset)
        if message.offset == 60:
            raise SystemExit
        return reply

    def work(rows, weight):
        node = Node(task.classifier(), **run.options)
        return in_background(node.work, 0, x[rows], y[rows], sample_weight=np.full(len(y[rows]), weight))

    monkeypatch.setattr(Client, "push", die_at_row_60)
    ps = run.serve(callbacks=lockstep(on_epoch_end=lambda *_: statuses.append(run.status())))
    assert isinstance(work(slice(100), 100.0).exception(PATIENCE), SystemExit)
    history, _ = results(ps, work(slice(100, 120), 1.0))

    assert "Worker 0: its rows are not the ones that it had" in caplog.text
    assert offsets == [10, 20, 30, 40, 50, 60, 10, 0]
    (worker,) = statuses[0].workers
    assert (worker.rows, worker.epoch, worker.offset) == (20, 1, 0)
    assert history.history["loss"][0] < 2  # Of these 20 rows alone. The 60 before them had losses of about 100.


def test_tables_train_on_nodes_and_only_the_ps_gets_all_vectors(tmp_path, capsys):
    run, (x, y) = Run(tmp_path), tables.ratings()
    models = [tables.recommender() for _ in range(3)]
    ps = run.serve(models[2], table_memory="1m")
    workers = [
        in_background(Node(models[n], **run.options).work, n, [ids[n::2] for ids in x], y[n::2]) for n in range(2)
    ]
    assert run.status().table_memory == 1 << 20
    results(ps, *workers)
    assert tables.error(run.saved()) == tables.error(models[2]) < 0.05
    assert "Saved version" not in capsys.readouterr().out
    with pytest.raises(ModelError, match="A worker does not get the trained tables"):
        models[0].save(tmp_path / "stale.keras")


def test_under_tls_workers_need_only_the_token_and_the_certificate_outlasts_the_ps(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "shared")
    run, apart = Run(tmp_path, tls=True), tmp_path / "apart"
    workers = [run.work(0, save_dir=apart), run.work(1, save_dir=apart, tls="auto")]
    results(run.serve(), *workers)
    assert task.keeps_up_with_keras(run.saved())
    assert "through https://" in capsys.readouterr().out
    certificate = (tmp_path / "certificate.pem").read_text()
    assert (tmp_path / "key.pem").stat().st_mode & 0o777 == 0o600

    run.options["epochs"] = 4
    ps = run.serve()
    with pytest.raises(ServerError, match="takes only TLS"):
        results(run.work(0, tls=False))
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "another")
    with pytest.raises(SettingError, match="refused the token in SPARKTRAIN_TOKEN"):
        results(run.work(0))
    monkeypatch.setenv("SPARKTRAIN_TOKEN", "shared")
    results(run.work(0), run.work(1), ps)
    assert (tmp_path / "certificate.pem").read_text() == certificate


def test_a_further_ps_that_comes_first_holds_a_slice_and_every_worker_ends_with_the_whole_model(tmp_path):
    run = Run(tmp_path, tls=True)
    run.options["ps"] = [run.options["ps"], f"127.0.0.1:{free_port()}"]
    models = [task.classifier(keras.layers.Dense(16)) for _ in range(4)]
    further, workers = run.serve(models[0], index=1), [run.work(index, models[1 + index]) for index in range(2)]
    history, nothing, *_ = results(run.serve(models[3]), further, *workers)
    assert (len(history.history["loss"]), nothing) == (3, None)
    assert task.keeps_up_with_keras(models[3])
    for model in (*models[1:3], run.saved()):
        assert task.same_weights(model.get_weights(), models[3].get_weights())
    assert results(run.serve(models[0], index=1)) == [None]  # It finds that the run has finished.


def test_a_further_ps_with_another_list_of_servers_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "8")
    run = Run(tmp_path)
    run.options["ps"] = f"{run.options['ps']},127.0.0.1:{free_port()}"
    ps = run.serve()
    run.options["ps"] += ",127.0.0.1:1"
    with pytest.raises(ServerError, match="the run has 2 servers, and not 3"):
        results(run.serve(index=1))
    with pytest.raises(ClusterError, match="Weight server 1 has not come in 8 s"):
        results(ps)
