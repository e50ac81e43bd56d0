"""What the status says about throughput, and the bounds on all that is kept to be looked at."""

import math
from dataclasses import asdict

import numpy as np
import pytest

from sparktrain.monitoring import monitor, summary, timeline
from sparktrain.monitoring.report import report_from
from sparktrain.monitoring.tensor_statistics import TensorStatistics
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.messages import Beat, Checkpoint, Refusal
from sparktrain.state import history
from sparktrain.state.ledger import ABSENT_SECONDS, SILENT_SECONDS
from sparktrain.state.run import MAX_EVENTS
from sparktrain.state.workload import Workload
from tests.support.server import ADAM, Run, floats, model, normalized
from tests.support.shards import BATCH, ShardRun, synchronous

ROWS = 1000


def begin(names, **plan):
    run = Run(workers=len(names), epochs=10, **plan)
    run.join(*names, rows=ROWS)
    run.now += 20  # Importing TensorFlow is not training.
    for name in names:
        run.pull(name)
    return run


def beat(run, name, **fields):
    run.state.beat(Beat(**run.caller(name), **fields))


def train(run, seconds, **rates):
    for second in range(1, seconds + 1):
        run.now += 1
        for name, rate in rates.items():
            beat(run, name, epochs_done=second * rate / ROWS)


def of_workers(run, key):
    return {one.worker: getattr(one, key) for one in run.status.workers}


def test_a_slow_worker_is_marked_before_its_first_push_and_sets_the_time_left():
    run = begin("abc")
    train(run, 10, a=50, b=45, c=20)
    assert of_workers(run, "rows_per_second") == pytest.approx({"a": 50, "b": 45, "c": 20})
    assert of_workers(run, "straggler") == {"a": False, "b": False, "c": True}
    assert run.status.seconds_left == pytest.approx((10 * ROWS - 200) / 20)


def completion(run):
    return run.status.completion


def test_the_percentage_fits_the_time_though_one_worker_is_slow_and_is_retried():
    run = begin("abc")
    for tenth in range(1, 11):
        for name in "ab" if tenth <= 5 else "":
            run.push(name, 0, rows=ROWS, epoch=2 * tenth)
        if tenth == 7:
            run.join("c", rows=ROWS)
        run.push("c", 0, rows=ROWS, epoch=tenth)
        assert completion(run) == pytest.approx(tenth / 10)


def test_the_percentage_passes_over_a_worker_with_no_rows_and_in_a_pool_goes_by_all_rows():
    for streams, shown in ((3, 0.2), (0, 0.6)):
        run = ShardRun([100, 100, 0, 0], workers=3, slots=streams or 2, streams=streams)
        for name, rows in (("0", 100), ("1", 20)):
            run.claim(name, 2 * rows), run.commit(name, rows)
        assert completion(run) == pytest.approx(shown)


def test_a_moment_is_too_short_to_mark_a_worker_slow():
    run = begin("ab")
    train(run, 2, a=50, b=5)
    assert of_workers(run, "straggler") == {"a": False, "b": False}


def test_a_slow_worker_stands_out_though_the_others_wait_for_it():
    run = synchronous(3 * ROWS, 3 * ROWS)
    for _ in range(3):
        run.pull("0"), run.pull("1")
        for name, seconds in (("0", 2), ("1", 8)):
            run.now += seconds
            run.commit(name, ROWS)
            run.pull(name)
    assert of_workers(run, "rows_per_second") == pytest.approx({"0": ROWS / 2, "1": ROWS / 10})
    assert of_workers(run, "straggler") == {"0": False, "1": True}


def test_a_worker_that_is_stuck_turns_slow_and_then_silent():
    run = begin("ab")
    train(run, 10, a=20, b=20)
    for second in range(11, 31):
        run.now += 1
        beat(run, "a", epochs_done=second * 20 / ROWS, loss=1.0)
        beat(run, "b", epochs_done=10 * 20 / ROWS, loss=3.0)
    assert (of_workers(run, "rows_per_second")["b"], of_workers(run, "straggler")["b"]) == (0, True)
    assert run.status.loss == 2.0

    run.now += SILENT_SECONDS + 1
    beat(run, "a", loss=1.0)
    assert (of_workers(run, "state")["b"], of_workers(run, "straggler")["b"]) == ("silent", False)
    assert run.status.loss == 1.0


def test_rows_count_once_whether_a_beat_or_a_push_tells_of_them():
    run = begin("a")
    beat(run, "a", epochs_done=0.5)
    assert run.monitor.rows == ROWS / 2
    run.push("a", 0, rows=ROWS, epoch=1)
    beat(run, "a", epochs_done=0.9)  # Sent before the push, and overtaken by it.
    assert run.monitor.rows == ROWS


def test_the_timeline_spans_a_long_run_in_few_points_and_keeps_its_peaks():
    run = Run()
    for second in range(3000):
        run.now = second * 7.0
        run.monitor.queued(9 if second == 1234 else 1)
        run.push("a", 0.5, metrics={"loss": 3000 - second})
    columns = run.monitor.timeline.columns()
    assert timeline.MAX_POINTS / 2 <= len(columns["seconds"]) <= timeline.MAX_POINTS
    assert (columns["seconds"][0], columns["seconds"][-1]) == (0, pytest.approx(run.now, rel=0.01))
    assert columns["push_norm"] == columns["step_norm"] == pytest.approx([1.0] * len(columns["seconds"]))
    assert sorted(columns["queue_depth"])[-2:] == [1, 9]
    assert columns["loss"] == [3000 - second / 7 for second in columns["seconds"]]


@pytest.mark.parametrize(("planned", "kept"), [(None, range(16, 21)), (12, range(1, 13))])
def test_the_history_holds_every_planned_epoch_or_else_the_latest(planned, kept, monkeypatch):
    monkeypatch.setattr(history, "MAX_EPOCHS", 5)
    run = Run(epochs=planned)
    for epoch in range(1, 21):
        run.push("a", 0, epoch=epoch, metrics={"loss": epoch})
    assert run.state.history.between(0, 20) == [{"epoch": epoch, "metrics": {"loss": epoch}} for epoch in kept]


def test_only_the_latest_events_and_checkpoints_are_kept_and_a_repeat_counts_once():
    run = Run()
    for number in range(1, 151):
        run.state.reject("a", Refusal("absurd", "too large"))
        for _ in range(2):
            run.monitor.checkpointed(Checkpoint(version=number, epoch=0))
    now = run.status
    assert [one.number for one in now.events] == list(range(151 - MAX_EVENTS, 151))
    assert [one.version for one in now.checkpoints] == list(range(151 - monitor.MAX_CHECKPOINTS, 151))


def figures(statistics, run):
    tensors = statistics.of(run.state.weights.current).tensors
    return [(one.norm, one.largest, one.change, one.changed_version) for one in tensors]


def test_each_tensor_has_its_size_and_last_change_also_after_a_rollback():
    run = Run(normalized())
    statistics, root = TensorStatistics(run.state.layout), math.sqrt(2)
    assert figures(statistics, run) == [
        (2, 1, None, None),
        (0, 0, None, None),
        (root, 1, None, None),
        (7, 7, None, None),
    ]
    run.push("a", -3, [3, -4], 1, base=0)
    run.push("a", 0.5, [3, -4], 1, base=0)
    assert figures(statistics, run) == [(3, 1.5, 1, 2), (5, 4, 5, 1), (root, 1, None, None), (7, 7, None, None)]
    run.fail("a", untouched=True)
    assert figures(statistics, run)[:3] == [(2, 1, 5, 3), (0, 0, 5, 3), (root, 1, None, None)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_the_figures_are_numpys_for_a_tensor_of_several_pieces(dtype):
    rng = np.random.default_rng(0)
    before = rng.normal(size=(300, 300)).astype(dtype)
    run = Run(model(before), optimizer=ADAM)
    run.push("a", rng.normal(size=before.shape) / 2)
    after = run.weights["0"].astype(float)
    expected = np.linalg.norm(after), np.abs(after).max(), np.linalg.norm(after - before.astype(float)), 1
    assert figures(TensorStatistics(run.state.layout), run) == [pytest.approx(expected, rel=1e-3)]


def test_masks_and_empty_and_huge_tensors_have_figures_that_json_can_hold():
    run = Run(model(floats(), ("fixed", floats(0, -np.inf)), ("variance", floats(3e28, 4e28))))
    assert [one[:2] for one in figures(TensorStatistics(run.state.layout), run)] == [
        (0, 0),
        (None, None),
        pytest.approx((5e28, 4e28)),
    ]


def test_a_retried_worker_that_trains_its_lost_rows_again_is_not_slow():
    run = begin("ab")
    train(run, 16, a=50, b=50)
    run.join("b", rows=ROWS)
    run.pull("b")
    for second in range(1, 9):
        run.now += 1
        beat(run, "a", epochs_done=(16 + second) * 50 / ROWS)
        beat(run, "b", epochs_done=second * 50 / ROWS)
    assert of_workers(run, "rows_per_second") == pytest.approx({"a": 50, "b": 50})


def test_there_is_no_time_left_while_a_worker_stands_still():
    run = begin("ab")
    train(run, 10, a=20, b=20)
    assert run.status.seconds_left == pytest.approx(490)
    for second in range(11, 18):
        run.now += 1
        beat(run, "a", epochs_done=second * 20 / ROWS)
        beat(run, "b", epochs_done=10 * 20 / ROWS)
    assert run.status.seconds_left is None


@pytest.mark.parametrize(("round_seconds", "limit"), [(1, 6), (30, 60)])
@pytest.mark.parametrize("beating", ["01", ""])
def test_there_is_no_time_left_while_a_pool_stands_still_for_longer_than_is_usual(round_seconds, limit, beating):
    run = ShardRun([ROWS], workers=2)

    def train_a_round():
        for name in "01":
            run.claim(name), run.commit(name, BATCH)

    for _ in range(5):
        run.wait(round_seconds, "01")
        train_a_round()
    run.wait(limit, beating)
    assert run.status.seconds_left == pytest.approx(45 * round_seconds, rel=0.05)
    run.wait(1, beating)
    assert run.status.seconds_left is None
    train_a_round()
    assert run.status.seconds_left > 0


def test_a_spark_fit_reads_waits_compiles_and_trains_and_so_does_its_resumed_run():
    start = None
    for _ in range(2):
        run = Run(start, workers=2, epochs=2, workload=Workload(BATCH, "auto"))
        assert run.status.phase == "reading"
        run.state.set_shards(ShardsReady(digest="rows", slots=2, everywhere=True), [ROWS])
        assert run.status.phase == "waiting_for_executors"
        run.join("0")
        for _ in range(3):
            run.now += 2
            beat(run, "0", steps=2, rows_trained=run.status.workers[0].rows_trained + 2 * BATCH)
            assert run.status.phase == "compiling"  # Keras takes a few batches first.
        beat(run, "0", steps=3, rows_trained=run.status.workers[0].rows_trained + 3 * BATCH)
        assert run.status.phase == "training"
        run.now += SILENT_SECONDS + 1
        assert run.status.phase == "waiting_for_executors"

        earlier = ShardRun([ROWS], workers=2, epochs=2, digest="rows")
        earlier.claim("0"), earlier.commit("0")
        start = earlier.state.snapshot()


def test_workers_whose_rows_keep_arriving_are_reading():
    run, phases = ShardRun([ROWS], workers=1), []
    for received_at in (2, 4, 6, 8, 8, 13):
        run.now += 2
        beat(run, "0", startup_seconds=received_at)
        phases.append(run.status.phase)
    assert phases == ["compiling", "compiling", "reading", "reading", "compiling", "compiling"]


def test_nodes_wait_for_each_other_and_a_standalone_server_serves():
    run = ShardRun(None, workers=2, handshake={"seed": 0})
    assert run.status.phase == "waiting_for_workers"
    run.state.set_shards(ShardsReady(digest="rows", node="0"), [3 * BATCH])
    run.join("0")
    assert run.status.phase == "compiling"
    for _ in range(3):
        run.now += 1
        run.claim("0"), run.commit("0")
        assert (run.status.phase, run.status.seconds_left) == ("training", None)
    run.claim("0")
    assert run.status.phase == "waiting_for_workers"
    assert Run().status.phase == "serving"


def test_workers_that_never_came_or_have_gone_are_not_moved_on_by_the_others_epochs():
    run = ShardRun([10 * BATCH], workers=3, slots=2, epochs=3)
    run.claim("1", 2 * BATCH), run.commit("1", BATCH)
    before = of_workers(run, "epochs_done")["1"]
    run.wait(2 * ABSENT_SECONDS, "0")
    run.finish({"0": 100.0})
    run.state.close()
    assert of_workers(run, "epochs_done") == {"0": 3, "1": before, "2": 0}
    assert summary.workers(run.status)[-1][1:] == ("never joined", None)
    report = report_from({"status": asdict(run.status)}, restores=0, seconds=0)
    assert [one.epochs for one in report.workers] == [3, 0, 0]


def test_a_client_that_never_joined_can_fall_silent_too():
    run = Run()
    run.push("a", 0)
    assert of_workers(run, "state") == {"a": "not_joined"}
    run.now += SILENT_SECONDS + 1
    assert of_workers(run, "state") == {"a": "silent"}


def test_the_live_loss_smooths_short_rounds_and_follows_a_trend():
    run, rng, shown = Run(epochs=1), np.random.default_rng(0), []
    run.join("a", rows=200_000)
    for done in range(100, 40_000, 100):
        true = 2 - done / 40_000
        run.push("a", 0, rows=100, epoch=1, offset=done, metrics={"loss": true + rng.normal(0, 0.5)})
        beat(run, "a", epochs_done=(done + 20) / 200_000, loss=true + rng.normal(0, 1))
        shown.append(run.status.loss - true)
    assert np.sqrt(np.mean(np.square(shown[20:]))) < 0.15
