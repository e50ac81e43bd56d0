"""The life cycle of a run, with the real server and a scripted job in place of Spark's."""

import socket
import threading

import keras
import numpy as np
import psutil
import pytest

import sparktrain
from sparktrain.driver import recovery
from sparktrain.driver.watchdog import is_preparing
from sparktrain.errors import ClusterError, DivergenceError, ServerError
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import Failure
from tests.support import task
from tests.support.relay import PATIENCE, kill, servers, wait_until
from tests.support.scripted import STEP, Worker, forever, pushes_in
from tests.support.server import Run, status_of


def test_a_push_still_in_flight_when_the_flush_begins_is_in_the_saved_model(run):
    threads = []

    def script(config):
        worker = Worker(config)
        worker.push()
        body = b"".join(wire.encode(worker.delta(), {}).pieces)
        head = (
            "POST /v1/updates?worker=0&generation=1&seq=2&base=1&rows=10&epoch=2 HTTP/1.1\r\nHost: test\r\n"
            f"Authorization: Bearer {config.address.token}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        connection = socket.create_connection((config.address.host, config.address.port), PATIENCE)
        connection.sendall(head.encode() + body[:-8])
        wait_until(lambda: worker.client.status().queue_depth == 1, "the push to begin")

        def send_the_rest():
            with connection:
                wait_until(lambda: worker.client.status().closed, "the flush to begin")
                connection.sendall(body[-8:])
                connection.recv(1 << 16)

        threads.append(threading.Thread(target=send_the_rest))
        threads[0].start()
        yield True

    run(script, epochs=2)
    threads[0].join(PATIENCE)
    assert pushes_in(sparktrain.load(run.output).model) == 2
    assert run.fit.report.pushes_applied == 2


def test_a_job_that_fails_leaves_its_pushes_in_the_model_and_in_a_kept_copy(run):
    def script(config):
        Worker(config).push()
        yield
        raise ClusterError("The job failed.")

    with pytest.raises(ClusterError, match=r"The job failed\.\nThe last good weights are in the model") as caught:
        run(script)
    kept = sparktrain.load(str(caught.value).rpartition(" at ")[2]).model
    assert (pushes_in(run.model), pushes_in(kept), run.output.exists()) == (1, 1, False)


def test_an_interrupt_writes_a_checkpoint_that_the_same_call_goes_on_from(run):
    def script(config):
        worker = Worker(config)
        worker.push()
        worker.push()
        yield
        if len(run.jobs) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(script, epochs=4, checkpoints=True)
    assert (run.jobs[0].cancelled, pushes_in(run.model)) == (True, 2)

    run.model = task.classifier()
    assert run(script, epochs=4, checkpoints=True).history["loss"] == [1, 1 / 2, 1 / 3, 1 / 4]
    assert (pushes_in(run.model), run.fit.report.pushes_applied) == (4, 2)


def test_a_job_that_ends_early_is_not_a_success(run):
    def script(config):
        Worker(config).push()
        yield

    with pytest.raises(ClusterError, match="before worker 0 had pushed every epoch"):
        run(script)
    assert not run.output.exists()


@pytest.mark.parametrize("victim", ["arbiter", "worker"])
def test_a_server_that_dies_comes_back_from_its_checkpoint(run, victim):
    def script(config):
        worker = Worker(config)
        if len(run.jobs) == 1:
            worker.push()
            yield from run.wait_for_checkpoint()
            worker.push()  # Lost with the server, and so trained again.
            arbiter = psutil.Process(run.fit.server.pid)
            kill([arbiter] if victim == "arbiter" else arbiter.children())
            yield from forever()
        while worker.place["seq"] <= 3:
            worker.push()

    assert run(script, checkpoints=True).epoch == [0, 1, 2]
    assert pushes_in(sparktrain.load(run.output).model) == 3
    assert (run.fit.report.restores, run.fit.report.pushes_applied, run.jobs[0].cancelled) == (1, 3, True)


def test_a_server_that_keeps_dying_at_the_same_point_ends_the_run(run, monkeypatch):
    monkeypatch.setattr(recovery, "MAX_RESTORES", 1)

    def script(config):
        if len(run.jobs) == 1:
            Worker(config).push()
            yield from run.wait_for_checkpoint()
        kill(servers())
        yield from forever()

    with pytest.raises(ServerError, match="died 2 times at the same point"):
        run(script, checkpoints=True)
    assert (pushes_in(run.model), run.fit.report.restores) == (1, 1)


def test_a_server_that_freezes_is_ended_after_the_retry_deadline(run, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "0.5")
    monkeypatch.setattr(recovery, "MAX_RESTORES", 0)

    def script(_config):
        for process in servers():
            process.suspend()
        yield from forever()

    with pytest.raises(ServerError, match="stopped answering"):
        run(script)


@pytest.mark.parametrize(("joins", "cause"), [(False, "0 of 1 workers have started"), (True, "by worker 0")])
def test_a_run_in_which_nothing_moves_ends_at_the_idle_deadline(run, monkeypatch, joins, cause):
    monkeypatch.setenv("SPARKTRAIN_IDLE_SECONDS", "0.5")

    def script(config):
        if joins:
            Worker(config)
        yield from forever()

    with pytest.raises(ClusterError, match=f"(?s)Nothing has moved for 0.5 s: .*{cause}.*SPARKTRAIN_IDLE_SECONDS"):
        run(script, tasks=int(joins))
    assert run.jobs[0].cancelled


def test_tasks_that_are_still_reading_rows_are_not_idle(run, monkeypatch):
    monkeypatch.setenv("SPARKTRAIN_IDLE_SECONDS", "0.2")

    def script(config):
        for _ in zip(range(40), forever(), strict=False):
            yield
        Worker(config).push()

    run(script, epochs=1, tasks=1)
    assert pushes_in(run.model) == 1


def test_the_task_of_a_frozen_worker_does_not_put_off_the_idle_deadline():
    scene = Run(workers=2, epochs=1)
    scene.join("0", "1")
    scene.push("1", 0, epoch=1)
    scene.now += 600
    status = status_of(scene.state)
    assert [one.state for one in status.workers] == ["silent", "finished"]
    assert not is_preparing(status, tasks=1)
    assert is_preparing(status, tasks=2)


def test_a_run_that_ends_rolled_back_to_its_start_raises_and_saves_nothing(run):
    def script(config):
        worker = Worker(config)
        worker.push()
        worker.client.fail(Failure(worker="0", generation=1, base=1, epoch=1, reason="nan", untouched=True))
        yield

    with pytest.raises(DivergenceError, match="Nothing was trained"):
        run(script, epochs=1)
    assert not run.output.exists()


def test_the_merged_model_keeps_to_its_constraints(run):
    def script(config):
        Worker(config).push()
        yield

    class Capped(keras.constraints.Constraint):
        def __call__(self, kernel):
            return keras.ops.minimum(kernel, STEP / 2)

    run.model.layers[0].kernel.constraint = Capped()
    run(script, epochs=1)
    assert [np.unique(weight).tolist() for weight in run.model.get_weights()] == [[STEP / 2], [STEP]]


def test_a_task_that_hangs_after_its_last_push_does_not_cost_the_model(run, monkeypatch):
    def script(config):
        Worker(config).push()
        yield from forever()

    monkeypatch.setenv("SPARKTRAIN_RETRY_SECONDS", "2")
    run(script, epochs=1, tasks=1)
    assert run.jobs[0].cancelled
    assert pushes_in(sparktrain.load(run.output).model) == 1
