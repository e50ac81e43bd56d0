"""Tables through a run's life cycle, with the real server and a scripted job."""

import numpy as np
import pytest
import safetensors.numpy

import sparktrain
from sparktrain.driver.checkpointing import checkpointer
from sparktrain.errors import DivergenceError
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Failure, Join, Push, RowPush
from tests.support.relay import PATIENCE, kill, servers
from tests.support.scripted import forever
from tests.support.tables import recommender, rows_of


@pytest.fixture
def tabled(run, monkeypatch):
    monkeypatch.setattr(checkpointer, "INTERVAL_SECONDS", 0.0)
    run.model = recommender(lambda name: sparktrain.layers.ServerEmbedding(None, 2, "zeros", name=name), dense=False)
    return run


def row_of(model):
    return float(np.asarray(model.get_layer("users")(np.array(5)))[0])


class Worker:
    def __init__(self, config):
        self.client = Client(config.address, PATIENCE)
        self.place = dict(vars(self.client.join(Join(worker="0", rows=10))))
        self.caller = {"worker": "0", "generation": self.place["generation"]}

    def move(self, by):
        push = RowPush(**self.caller, seq=self.place["row_seq"], rows=1, verified=True)
        self.client.push_rows(push, rows_of([5], by))
        self.place["row_seq"] += 1

    def fail(self, times=6):
        for _ in range(times):
            self.client.fail(Failure(**self.caller, base=0, epoch=1, reason="the loss turned nan", untouched=True))

    def finish(self):
        self.client.push(Push(**self.caller, seq=1, base=0, rows=10, epoch=1), {}, {"loss": 1.0})


def test_rows_are_checkpointed_in_mid_epoch_and_outlive_the_server(tabled):
    def script(config):
        worker = Worker(config)
        if worker.place["row_seq"] == 1:
            worker.move(1)
            yield from tabled.wait_for_checkpoint()
            kill(servers())
            yield from forever()
        worker.move(2)
        worker.finish()
        yield True

    tabled(script, epochs=1, checkpoints=True)
    assert (row_of(sparktrain.load(tabled.output).model), tabled.fit.report.restores) == (3, 1)


def test_rows_that_keep_failing_roll_back_from_a_checkpoint_at_half_the_rate(tabled, caplog):
    rates = []

    def script(config):
        worker = Worker(config)
        rates.append(worker.place["back_off"])
        if len(rates) == 1:
            worker.move(1)
            yield from tabled.wait_for_checkpoint()
            worker.move(1000)
            worker.fail(1)
            for _ in zip(range(20), forever(), strict=False):  # No checkpoint takes these rows meanwhile.
                yield
            worker.fail(5)
            yield from forever()
        worker.move(2)
        worker.finish()
        yield True

    tabled(script, epochs=1, checkpoints=True)
    assert (row_of(tabled.model), rates, len(list(tabled.folder.glob("run/*")))) == (3, [1, 0.5], 2)
    assert "The tables may be to blame" in caplog.text
    assert tabled.fit.report._page_data["ending"]["outcome"] == "finished"


def test_when_rolling_back_does_not_help_the_model_and_the_checkpoint_have_the_sound_rows(tabled):
    def script(config):
        worker = Worker(config)
        if worker.place["row_seq"] == 1:
            worker.move(1)
            yield from tabled.wait_for_checkpoint()
        worker.move(1000)
        worker.fail()
        yield from forever()

    with pytest.raises(DivergenceError, match="keeps failing"):
        tabled(script, epochs=1, checkpoints=True)
    assert (row_of(tabled.model), len(tabled.jobs), len(list(tabled.folder.glob("run/*")))) == (1, 2, 1)


def test_a_run_goes_back_as_far_as_its_oldest_checkpoint_and_would_resume_from_there(tabled):
    def script(config):
        worker = Worker(config)
        for count, by in enumerate([1, 1000, 1] if worker.place["row_seq"] == 1 else [], 1):
            worker.move(by)
            while len(worker.client.status().checkpoints) < count:
                yield
        worker.fail()
        yield from forever()

    with pytest.raises(DivergenceError):
        tabled(script, epochs=1, checkpoints=True)
    assert safetensors.numpy.load_file(max(tabled.folder.glob("run/*")))["tables/0/vectors"].tolist() == [[1, 1]]


def test_ctrl_c_while_a_worker_fails_keeps_the_rows_of_before(tabled):
    def script(config):
        worker = Worker(config)
        worker.move(1)
        yield from tabled.wait_for_checkpoint()
        worker.move(1000)
        worker.fail(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tabled(script, epochs=1, checkpoints=True)
    assert (row_of(tabled.model), len(list(tabled.folder.glob("run/*")))) == (1, 1)
