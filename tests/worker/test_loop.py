from dataclasses import replace

import keras
import numpy as np
import pytest

from benchmarks.simulation import Simulation
from sparktrain import settings
from sparktrain.protocol.messages import Push, Refusal
from tests.support.worker import Bench, accuracy, blobs, take_turns

pytestmark = pytest.mark.slow
X, Y = blobs(640)


def classifier(rate=0.02, activation="relu"):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, activation), keras.layers.Dense(3)])
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def regressor(rate):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


@keras.saving.register_keras_serializable("tests")
def bounded(x):
    """NaN for large inputs, so that finite weights can be bad ones."""
    return x + 0 * keras.ops.sqrt(400 - x * x)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def advance(loop, bench, pushes):
    while bench.state.counters["applied"] < pushes:
        next(loop)


def spoil(bench):
    """Another client's push that passes every guard, and leaves weights whose loss is NaN."""
    current = bench.state.weights.current
    tensors = {key: np.full_like(value, 1e3) for key, value in current.tensors.items()}
    bench.state.push(Push(worker="other", seq=1, base=current.number, rows=640, verified=True), tensors, {})


def test_a_nan_costs_one_round_and_the_worker_goes_on_with_a_new_optimizer_at_half_the_rate():
    bench = Bench(classifier(), X, Y, epochs=4)
    trainer = bench.trainer()
    loop = bench.loop(trainer=trainer)
    advance(loop, bench, 1)  # It pauses just before each push, so epoch 2 is trained by now.
    trainer.model.optimizer.variables[2].assign(trainer.model.optimizer.variables[2] * np.nan)
    take_turns(loop)

    (lost,) = bench.events("round_failed")
    assert "epoch 3" in lost["message"]
    assert "kernel" in lost["tensor"]
    assert (bench.state.counters["applied"], bench.state.counters["rollbacks"]) == (4, 0)
    assert float(trainer.model.optimizer.learning_rate) == pytest.approx(0.01)
    assert (trainer.read_state(final=False)["0/step"], int(trainer.model.optimizer.iterations)) == (2 * 40, 4 * 40)
    assert accuracy(bench.merged(), X, Y) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_a_rate_that_diverges_in_keras_backs_off_until_it_trains(seed):
    """No half of this rate is near 0.25, at which the order of the rows decides whether SGD settles."""
    y = X @ np.array([1.0, -2, 3, 0.5], "float32")
    assert not regressor(1.4).fit(X, y, epochs=3, batch_size=16, verbose=0).history["loss"][-1] < 1e6
    bench = Bench(regressor(1.4), X, y, epochs=3)
    bench.config = replace(bench.config, seed=seed)
    take_turns(bench.loop())
    assert bench.events("round_failed")
    assert np.abs(np.ravel(bench.merged()(X)) - y).mean() < 0.05


def test_a_huge_move_that_lowers_the_loss_is_applied():
    y = 1e6 * (X @ np.array([1.0, -2, 3, 0.5], "float32"))
    bench = Bench(regressor(0.05), X, y, workers=2, epochs=8)
    take_turns(bench.loop(0), bench.loop(1))
    assert not bench.state.counters["rejected"]
    assert not bench.events("round_failed")
    assert np.abs(np.ravel(bench.merged()(X)) - y).mean() < 0.01 * np.abs(y).mean()


def test_merged_weights_that_fail_the_workers_are_rolled_back():
    bench = Bench(classifier(activation=bounded), X, Y, workers=2, epochs=6, frequency="epoch")
    loops = bench.loop(0), bench.loop(1)
    while bench.state.counters["applied"] < 4:
        for loop in loops:
            next(loop)
    spoil(bench)
    take_turns(*loops)
    assert bench.state.counters["rollbacks"] == 1
    pushed = sum(bench.state.ledger.records[name].progress.rows_trained for name in "01")
    assert pushed == 7 * len(X)  # One epoch's pushes were discarded, and their rows trained again.
    assert accuracy(bench.merged(), X, Y) > 0.95


def test_final_weights_that_give_nan_are_rolled_back_though_nobody_trains_from_them():
    bench = Bench(classifier(activation=bounded), X[:96], Y[:96], epochs=12)
    loop = bench.loop()
    advance(loop, bench, 11)
    spoil(bench)  # While the worker trains its last round.
    take_turns(loop)
    assert bench.state.counters["rollbacks"] == 1
    assert accuracy(bench.merged(), X, Y) > 0.9


def test_a_worker_that_always_fails_ends_the_run_with_worker_epoch_and_tensor():
    bench = Bench(classifier(activation=bounded), 1000 * X, Y)
    with pytest.raises(Refusal, match=r"Worker 0 .* epoch 1: .*tensor 0 \(.*kernel\)"):
        take_turns(bench.loop())
    for key, tensor in bench.start.weights.items():
        assert (bench.state.weights.current.tensors[key] == tensor).all()


def test_a_retry_in_mid_epoch_trains_the_remaining_rows_and_no_others():
    def trained(retry):
        bench = Bench(regressor(0.01), X, X[:, 0], epochs=2, frequency=7, optimizer="average")
        loop = bench.loop()
        if retry:
            advance(loop, bench, 2)
            zombie, loop = loop, bench.loop()
            with pytest.raises(Refusal, match="generation"):
                next(zombie)
        take_turns(loop)
        assert bench.state.counters["applied"] == 2 * 6
        return bench.merged().get_weights()[0]

    np.testing.assert_allclose(trained(retry=True), trained(retry=False), atol=1e-6)


def test_a_rate_at_its_limit_ends_well_although_workers_try_a_higher_one():
    def build():
        # On this parabola the best rate is 0.5, and any above 1 diverges.
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.8), "mse")
        return model

    x = np.resize(np.float32([[1], [-1]]), (25_600, 1))
    y = 3 * x[:, 0] + np.random.default_rng(0).normal(0, 1, len(x))
    model, state = Simulation(build, x, y, 16).run(settings.training(), [1.0] * 8, epochs=1, seed=0)
    assert not state.failure
    assert model.get_weights()[0].item() == pytest.approx(3, abs=0.3)


def test_moving_statistics_keep_up_although_each_worker_takes_few_steps():
    def build():
        layers = [keras.layers.BatchNormalization(epsilon=1e-6), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
        return model

    x, y = blobs(5120)
    x = 5 + x / 10
    model, _ = Simulation(build, x, y, 16).run(settings.training(), [1.0] * 8, epochs=5, seed=0)
    np.testing.assert_allclose(model.layers[0].moving_variance, x.var(0), rtol=0.25)
    assert accuracy(model, x, y) > 0.95


@pytest.fixture(scope="module")
def spiral():
    """A problem that a few epochs do not solve, so that a poor merge shows."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, 14_000)
    radius = rng.uniform(0.1, 1, len(y))
    angle = 5 * radius + 2.1 * y + rng.normal(0, 0.25, len(y))
    x = (2 * radius[:, None] * np.stack([np.sin(angle), np.cos(angle)], 1)).astype("float32")

    def build():
        dense = keras.layers.Dense
        model = keras.Sequential([keras.Input((2,)), dense(32, "relu"), dense(32, "relu"), dense(3, "softmax")])
        model.compile(keras.optimizers.Adam(0.002), "sparse_categorical_crossentropy", steps_per_execution=32)
        return model

    keras.utils.set_random_seed(0)
    reference = build()
    reference.fit(x[2000:], y[2000:], epochs=6, batch_size=16, verbose=0)
    return Simulation(build, x[2000:], y[2000:], 16), (x[:2000], y[:2000]), accuracy(reference, x[:2000], y[:2000])


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (1, {}),
        (2, {}),
        (8, {}),
        (16, {}),
        (8, {"optimizer": "adagrad"}),
        (8, {"optimizer": "nesterov"}),
        (8, {"optimizer": "average"}),
        (8, {"mode": "synchronous"}),
        (8, {"frequency": 16}),
        (8, {"max_staleness": 3}),
    ],
    ids=str,
)
def test_many_workers_end_within_two_points_of_one_keras_process(spiral, workers, options):
    simulation, test, reference = spiral
    throughputs = np.linspace(0.8, 1.2, workers)
    model, state = simulation.run(settings.training(**options), throughputs, epochs=6, seed=0)
    assert [record.progress.epoch for record in state.ledger.records.values()] == [6] * workers
    assert reference > 0.95
    assert accuracy(model, *test) > reference - 0.02
