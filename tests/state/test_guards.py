import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.protocol.tensors import TensorInfo
from sparktrain.state.merging import guards
from tests.support.server import ADAM, Run, floats, model, normalized, refused

HALF = ["float16", "bfloat16"]


@pytest.mark.parametrize("synchronous", [False, True])
@pytest.mark.parametrize("earlier_pushes", [0, 3])
@pytest.mark.parametrize(
    ("values", "code", "key"),
    [
        (([[0, 0], [0, np.nan]], 0, 1), "not_finite", 0),
        ((-np.inf, 0, 1), "not_finite", 0),
        ((0, [0, np.nan], 1), "not_finite", 1),
        ((0, 0, np.inf), "not_finite", 2),
        (([[1e30, 0], [0, 0]], 0, 1), "absurd", 0),
        ((1000, 0, 1), "absurd", 0),
        ((0, 1e30, 1), "absurd", 1),
        ((0, 0, 1e30), "absurd", 2),
        ((0, 0, [1, -1e-9]), "negative_variance", 2),
    ],
)
def test_poison_is_refused_by_name_and_leaves_every_byte(values, code, key, earlier_pushes, synchronous):
    run = Run(normalized(), optimizer=ADAM, synchronous=synchronous)
    for _ in range(earlier_pushes):
        run.push("a", 0.01, 0.1, 0.9)
    before = run.frozen()
    with refused(code) as caught:
        run.push("a", *values, epoch=1, metrics={"loss": 1.0})
    assert caught.value.tensor == str(run.state.layout.weights[key])
    assert run.frozen() == before


def test_a_refused_push_has_no_effect_on_later_ones():
    clean, poisoned = Run(optimizer=ADAM), Run(optimizer=ADAM)
    for value in (0.01, 0.02, 3.0):
        with refused("absurd"):
            poisoned.push("a", 1e6)
        clean.push("a", value)
        poisoned.push("a", value)
    assert poisoned.frozen() == clean.frozen()


def test_a_verified_move_may_be_huge_but_not_without_limit():
    run = Run()
    run.push("a", 0.01)
    run.push("a", 1e6, verified=True)
    assert run.weights["0"] == pytest.approx(1e6 + 1.01)
    with refused("absurd"):
        run.push("a", 1e30, verified=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", *HALF])
def test_a_push_far_outside_recent_norms_is_clipped_to_ten_times_the_usual(dtype):
    run = Run(model(np.ones(4, dtype), np.zeros((), dtype)))
    for _ in range(3):
        run.push("a", 0.125, 0)
    run.push("a", 20, 0)
    assert run.weights["0"].tolist() == pytest.approx([1 + 3 * 0.125 + 1.25] * 4)
    assert [(one.dtype.name, one.shape) for one in run.weights.values()] == [(dtype, (4,)), (dtype, ())]
    assert run.state.counters["clipped"] == 1
    assert run.state.events[-1]["kind"] == "clipped"


def test_a_push_of_more_rows_may_move_further():
    run = Run()
    run.push("a", 0.125, rows=1)
    run.push("a", 20, rows=100)
    assert run.weights["0"].tolist() == [21.125] * 4


def test_a_run_of_empty_moves_does_not_pin_the_model():
    run = Run()
    for _ in range(5):
        run.push("a", 0)
    run.push("a", 0.0625)
    assert run.weights["0"].tolist() == [1.0625] * 4


def test_a_model_that_starts_at_zero_can_move():
    run = Run(model(floats(0, 0)))
    run.push("a", 0.5)
    assert run.weights["0"].tolist() == [0.5, 0.5]


def test_a_result_beyond_half_precision_is_refused_with_earlier_tensors_untouched():
    run = Run(model(floats(1, 1), np.full(2, 60_000, np.float16)), optimizer=ADAM)
    run.push("a", 0.5, 32)
    before = run.frozen()
    with refused("not_finite") as caught:
        run.push("a", 0.5, 60_000, verified=True)
    assert "tensor 1" in caught.value.tensor
    assert run.frozen() == before


@pytest.mark.parametrize("dtype", HALF)
def test_half_precision_weights_have_full_precision_moments(dtype):
    run = Run(model(np.full(4, 1024, dtype)), optimizer=ADAM)
    run.push("a", 512)  # Its square is beyond float16.
    assert run.weights["0"].tolist() == [1536] * 4
    assert run.state.snapshot().slots["0/v"].dtype == np.float32


@pytest.mark.parametrize("optimizer", [optimizers.Adagrad(learning_rate=1.0), optimizers.GradientAdagrad()])
def test_moments_that_would_overflow_are_refused(optimizer):
    first = Run(optimizer=optimizer)
    first.push("a", 1)
    start = first.state.snapshot()
    start.slots["0/v"] = np.full(4, np.finfo(np.float32).max)
    start.slots["0/v"][0] = 1
    run = Run(start, optimizer=optimizer)
    before = run.frozen()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guards, "CEILING", 1e19)  # With the real one it takes millions of pushes to get here.
        with refused("not_finite"):
            run.push("a", 1e17, verified=True)
    assert run.frozen() == before


def test_a_server_rate_that_overflows_the_weights_is_refused():
    run = Run(optimizer=optimizers.Average(learning_rate=1e38))
    with refused("not_finite"):
        run.push("a", 10)
    assert run.weights["0"].tolist() == [1] * 4


def test_statistics_are_blended_as_values_and_frozen_weights_never_change():
    run = Run(normalized())
    run.push("a", 0, [4, -4], [0, 9], 99)
    assert [run.weights[key].tolist() for key in "123"] == [[4, -4], [0, 9], 7]


def test_stale_small_variances_from_many_workers_never_go_negative():
    run = Run(normalized(), workers=8, optimizer=ADAM)
    for number in range(64):
        run.push(str(number % 8), 0, 0, [0, 1e-12], base=max(0, run.version - 8))
        assert (run.weights["2"] >= 0).all()
    assert (run.weights["2"] < 0.01).all()


def test_a_frozen_mask_may_be_sent_back_with_its_infinities_but_gain_none():
    run = Run(model(floats(1), ("fixed", floats(0, -np.inf))))
    run.push("a", 1, [0, -np.inf])
    with refused("not_finite"):
        run.push("a", 1, [np.nan, -np.inf])
    assert run.version == 1


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        ([], "tensor 0 (tiny/trainable_0) is missing"),
        ([("0", "float32", (2, 1))], "must be float32[2], not float32[2, 1]"),
        ([("0", "float64", (2,))], "must be float32[2], not float64[2]"),
        ([("0", "float32", (2,)), ("kernel", "float32", ())], "no tensor 'kernel'"),
    ],
)
def test_tensors_that_are_not_the_models_are_refused(entries, fault):
    with refused("wrong_tensors") as caught:
        guards.check_entries(model(floats(1, 1)).layout, [TensorInfo(n, np.dtype(d), s) for n, d, s in entries])
    assert fault in str(caught.value)


@pytest.mark.parametrize("synchronous", [False, True])
def test_the_first_statistics_may_have_any_scale_and_later_ones_are_held_to_it(synchronous):
    run = Run(normalized(), workers=2, synchronous=synchronous)
    run.join("a", "b")
    for worker in "ab":
        run.push(worker, 0.01, [3e7, 0], [6.49e14, 1], base=0)
    assert run.weights["2"][0] > 1e14
    with refused("absurd"):
        run.push("a", 0.01, [3e7, 0], [1e22, 1])
    run.push("a", 0.01, [1.7e18, 0], [1e32, 1], verified=True)


@pytest.mark.parametrize(
    ("delta", "variance", "improves", "verified"),
    [
        (0.1, 3, True, False),  # Nothing unusual, so it stays subject to clipping.
        (0.1, 1e9, False, True),
        (5, 1e9, False, False),
        (5, 1e9, True, True),
        (1e4, 3, False, False),
        (1e4, 3, True, True),
        (np.nan, 3, True, False),
    ],
)
def test_a_worker_verifies_a_huge_push_only_if_it_is_no_blow_up(delta, variance, improves, verified):
    base = {**normalized().weights, "2": floats(2, 2)}
    pushed = {"0": np.full((2, 2), delta, np.float32), "1": floats(0, 0), "2": floats(variance, 1)}
    assert guards.Verifier(normalized().layout, gradients=False)(pushed, base, lambda: improves) is verified


@pytest.mark.parametrize("improves", [True, False])
def test_a_worker_verifies_a_large_move_after_small_ones_if_it_helps(improves):
    verify, base = guards.Verifier(normalized().layout, gradients=False), normalized().weights
    moves = [{**base, "0": np.full((2, 2), delta, np.float32)} for delta in (0.5, 1e-4, 0.5)]
    assert [verify(move, base, lambda: improves) for move in moves] == [False, False, improves]
