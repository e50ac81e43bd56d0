import numpy as np
import pytest

from sparktrain import optimizers
from sparktrain.state.merging import rules
from tests.support.server import ADAM, AVERAGE, Run, floats, model, normalized, through_bytes

ADAGRAD = optimizers.Adagrad(learning_rate=1.0)
NESTEROV = optimizers.Nesterov(learning_rate=0.5, momentum=0.5)
GRADIENT_ADAM = optimizers.GradientAdam(learning_rate=0.02, beta_1=0.5)
GRADIENT_ADAGRAD = optimizers.GradientAdagrad(learning_rate=0.5)
STATEFUL = [ADAM, ADAGRAD, NESTEROV, GRADIENT_ADAM, GRADIENT_ADAGRAD]


def named(optimizer):
    return type(optimizer).__name__


def steps(optimizer, *pushes):
    """The move that each push makes, with one worker."""
    run, moves = Run(model(floats(8, 8)), optimizer=optimizer), []
    for pushed in pushes:
        before = run.weights["0"]
        run.push("a", pushed)
        moves.append(run.weights["0"] - before)
    return np.array(moves)


def grafted(g, v):
    """g / (sqrt(v) + offset), at the length of g."""
    g, v = np.array(g), np.array(v)
    shaped = g / (np.sqrt(v) + rules.OFFSET * np.sqrt(v.mean()))
    return shaped * np.linalg.norm(g) / np.linalg.norm(shaped)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_average_follows_the_delta_at_its_rate():
    close(steps(optimizers.Average(learning_rate=0.5), [2, -4], [1, 0]), [[1, -2], [0.5, 0]])


def test_nesterov_by_hand():
    # m = (2, 0), then (1, 4). A step is 0.5 (d + 0.5 m).
    close(steps(NESTEROV, [2, 0], [0, 4]), [[1.5, 0], [0.25, 3]])


def test_adagrad_by_hand():
    close(steps(ADAGRAD, [3, 4], [4, 0], [1, 1]), [grafted([3, 4], [9, 16]), [4, 0], grafted([1, 1], [26, 17])])


def test_adam_by_hand():
    # The mean of the deltas is (3, 0), then (0.5 (3, 0) + (0, 3)) / 1.5 = (1, 2); g is halfway from the delta to it.
    close(steps(ADAM, [3, 0], [0, 3]), [[3, 0], grafted([0.5, 2.5], [0.9 * 9, 9])])


def test_gradient_adam_by_hand():
    # The first step has the size of the rate. Then m = 0.5 and v = 3, over corrections of 0.75 each.
    adam = optimizers.GradientAdam(learning_rate=0.1, beta_1=0.5, beta_2=0.5)
    close(steps(adam, [-2, 2], [2, 2]), [[0.1, -0.1], [-0.1 * (0.5 / 0.75) / 2, -0.1]])


def test_gradient_adagrad_by_hand():
    adagrad = optimizers.GradientAdagrad(learning_rate=1.0, initial_accumulator_value=16.0)
    close(steps(adagrad, [3, 0], [12, -3]), [[-3 / 5, 0], [-12 / 13, 3 / 5]])


@pytest.mark.parametrize("optimizer", STATEFUL, ids=named)
def test_state_lasts_between_pushes_and_through_a_checkpoint(optimizer):
    run = Run(model(floats(8, 8)), optimizer=optimizer)
    run.push("a", [3, 0.1])
    restored = Run(through_bytes(run.state.snapshot()), optimizer=optimizer)
    forgetful = Run(model(run.weights["0"]), optimizer=optimizer)
    for one in (run, restored, forgetful):
        one.push("a", [-1, 1])
    assert restored.weights["0"].tobytes() == run.weights["0"].tobytes()
    assert np.abs(forgetful.weights["0"] - run.weights["0"]).max() > 0.001


def test_another_optimizers_state_is_not_taken_over():
    run = Run(optimizer=ADAM)
    run.push("a", 0.5)
    assert not Run(run.state.snapshot(), optimizer=NESTEROV).state.snapshot().slots


@pytest.mark.parametrize("optimizer", [AVERAGE, *STATEFUL], ids=named)
def test_published_weights_and_moments_are_never_written_to(optimizer):
    run = Run(optimizer=optimizer)
    run.push("a", 0.5)
    held = run.state.snapshot()
    before = bytes(held.encode(checksum=False))
    for _ in range(rules.FLUSH_EVERY):
        run.push("a", 0.25)
    assert bytes(held.encode(checksum=False)) == before


@pytest.mark.parametrize("optimizer", [AVERAGE, *STATEFUL], ids=named)
def test_scalars_empty_tensors_and_zero_pushes_are_taken(optimizer):
    run = Run(model(np.array(1, np.float32), np.ones((0, 3), np.float32), np.ones(2)), optimizer=optimizer)
    run.push("a", 0, 0, 0)
    assert [one.tolist() for one in run.weights.values()] == [1, [], [1, 1]]
    run.push("a", 0.0625, 0, 0)
    assert run.weights["0"].shape == ()
    assert run.weights["0"] != 1


@pytest.mark.parametrize("optimizer", STATEFUL, ids=named)
def test_working_in_pieces_does_not_change_the_result(optimizer, monkeypatch):
    pushes, results = np.random.default_rng(0).normal(0, 0.1, (3, 50)), []
    for piece in (1000, 7):
        monkeypatch.setattr(rules, "PIECE", piece)
        run = Run(model(np.ones(50, np.float32)), optimizer=optimizer)
        for pushed in pushes:
            run.push("a", pushed)
        results.append(run.weights["0"])
    close(*results)


@pytest.mark.parametrize("synchronous", [False, True])
@pytest.mark.parametrize("optimizer", [AVERAGE, *STATEFUL, optimizers.Adam()], ids=named)
def test_every_optimizer_solves_least_squares_with_four_workers(optimizer, synchronous):
    rng = np.random.default_rng(0)
    x, solution = rng.normal(size=(4, 50, 5)), rng.normal(size=5)
    run = Run(model(np.zeros(5, np.float32)), workers=4, optimizer=optimizer, synchronous=synchronous)
    run.join(*"0123", rows=50)
    pulled = [run.pull(worker) for worker in "0123"]
    for turn in range(600):
        worker = turn % 4
        base = pulled[worker] or run.pull(str(worker))
        gradient = x[worker].T @ x[worker] @ (base.tensors["0"] - solution) / 50
        raw = isinstance(optimizer, optimizers.GradientOptimizer)
        run.push(str(worker), gradient if raw else -0.2 * gradient, base=base.number)
        pulled[worker] = run.pull(str(worker))
    np.testing.assert_allclose(run.weights["0"], solution, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"learning_rate": 0.001}),
        ("Adam", {"learning_rate": 0.1, "beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.01}),
        ("Adagrad", {"learning_rate": 0.001}),
        ("Adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.01, "epsilon": 0.01}),
    ],
)
def test_gradient_optimizers_match_keras(name, options):
    import keras

    rng = np.random.default_rng(0)
    start = rng.normal(0, 0.1, (3, 4)).astype(np.float32)
    variable, theirs = keras.Variable(start), getattr(keras.optimizers, name)(**options)
    run = Run(model(start), optimizer=getattr(optimizers, f"Gradient{name}")(**options))
    for gradient in (rng.normal(size=(20, 3, 4)) * [1e-6, 1e-2, 1, 0]).astype(np.float32):
        theirs.apply([keras.ops.convert_to_tensor(gradient)], [variable])
        run.push("a", gradient)
    np.testing.assert_allclose(run.weights["0"] - start, variable.numpy() - start, rtol=1e-3, atol=1e-7)


def test_a_worker_that_finishes_last_brings_the_moving_statistics_up_to_date():
    """Its first push is from the starting variance of 1, long after the others have found that to be near 0."""
    run = Run(normalized(), workers=4, epochs=12)
    run.join(*"abcd", rows=10)
    for epoch in range(1, 13):
        for worker in "abc":
            run.push(worker, 0, 0, 1e-7, epoch=epoch)
    run.push("d", 0, 0, 1 / 16, epoch=1, base=0)
    assert run.weights["2"].min() > 1e-3
    for epoch in range(2, 13):
        run.push("d", 0, 0, 1e-7, epoch=epoch)
    np.testing.assert_allclose(run.weights["2"], 1e-7, rtol=0.01)
