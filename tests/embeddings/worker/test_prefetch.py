"""The worker loop on models with embedding tables, against the server's real state."""

from collections import Counter
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.simulation import DirectClient
from sparktrain import optimizers
from sparktrain.embeddings.worker import prefetch
from sparktrain.errors import DataError, ModelError
from sparktrain.layers import ServerEmbedding
from sparktrain.model import tables
from sparktrain.protocol.messages import Refusal
from tests.support.tables import HUGE_IDS, error, ratings, recommender
from tests.support.worker import Bench, take_turns

MATRIX = np.random.default_rng(0).uniform(-0.3, 0.3, (40, 4)).astype("float32")


def bench_for(model, x, y, **options):
    return Bench(model, x, y, **{"jit_compile": False} | options)


def trained(model, x, y, **options):
    bench = bench_for(model, x, y, **options)
    take_turns(*map(bench.loop, range(bench.plan.workers)))
    bench.merged()
    return bench


def counter():
    """A row counts how often its id has been trained on: each look-up adds one, whatever the row holds."""
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(None, 1, "zeros")])
    model.compile(keras.optimizers.SGD(1 / 1024), Minus(reduction="sum"))
    return model


class Minus(keras.Loss):
    def call(self, _labels, outputs):
        return -outputs


def counts(model, ids):
    return np.round(np.asarray(model(np.asarray(ids)))[:, 0] * 1024, 2).tolist()


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: keras.optimizers.Adam(0.02), {}),
        (lambda: keras.optimizers.Adagrad(0.5), {"frequency": 7}),
        (lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 200), 0.5), {"jit_compile": True}),
    ],
)
def test_a_lone_worker_whose_windows_hold_every_row_trains_exactly_as_keras_does(optimizer, options):
    """So each row's state goes to the server and back, and a prefetch that is one push behind is made up for."""
    user, item = np.arange(1600) % 20, 20 + np.arange(1600) * 7 % 19
    x, y = [user, item], np.sin(user * item).astype("float32")
    ours, theirs = (
        recommender(lambda name, kind=kind: kind(40, 4, weights=[MATRIX], name=name), optimizer(), dense=False)
        for kind in (ServerEmbedding, keras.layers.Embedding)
    )
    trained(ours, x, y, epochs=2, shuffle=False, **options)
    theirs.jit_compile = options.get("jit_compile", False)
    theirs.fit(x, y, epochs=2, batch_size=16, shuffle=False, verbose=0)
    for name in ("users", "items"):
        expected = theirs.get_layer(name).get_weights()[0]
        assert np.abs(expected - MATRIX).max() > 0.1
        np.testing.assert_allclose(ours.get_layer(name).get_weights()[0], expected, atol=2e-3)


def test_rows_of_one_worker_are_neither_diluted_nor_boosted_among_four():
    ids = np.arange(4 * 1024) % 64  # Worker w gets the ids that leave w when divided by four.
    bench = bench_for(counter(), ids, np.zeros(len(ids)), workers=4, pinned=True, scale_learning_rate=True)
    loops, rates = list(map(bench.loop, range(4))), []
    with pytest.MonkeyPatch.context() as patch:
        train = prefetch.Prefetching.train
        patch.setattr(prefetch.Prefetching, "train", lambda *passed: rates.append(passed[2]) or train(*passed))
        take_turns(*loops)
    assert max(rates) > 1.5
    assert counts(bench.merged(), range(64)) == pytest.approx([64] * 64, rel=0.1)
    assert np.mean(counts(bench.model, range(64))) == pytest.approx(64, rel=0.001)


def test_a_worker_that_dies_in_mid_round_leaves_no_row_out_and_repeats_only_that_rounds_windows(monkeypatch):
    ids = np.arange(1700)
    bench, push = bench_for(counter(), ids, np.zeros(len(ids)), epochs=2, frequency=64), DirectClient.push_rows

    def die_after_the_seventh(client, message, tensors):
        push(client, message, tensors)
        if message.seq == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(DirectClient, "push_rows", die_after_the_seventh)
    with pytest.raises(KeyboardInterrupt):
        take_turns(bench.loop())
    assert sorted(set(counts(bench.merged(), ids))) == [1, 2]
    take_turns(bench.loop())
    assert Counter(counts(bench.merged(), ids)) == {2: 1700 - 512, 3: 512}


def test_rounds_of_changing_length_end_where_a_window_does(monkeypatch):
    """Otherwise a checkpoint would count rows of data whose table rows it does not hold."""
    ids, push, lengths = np.arange(20_000), DirectClient.push, set()
    push_rows, ahead = DirectClient.push_rows, Counter()
    monkeypatch.setattr(
        DirectClient, "push_rows", lambda c, m, t: ahead.update({m.worker: m.rows}) or push_rows(c, m, t)
    )
    bench = bench_for(counter(), ids, np.zeros(len(ids)), workers=2, epochs=2, scale_learning_rate=False)

    def checked(client, message, tensors, metrics):
        pulled = push(client, message, tensors, metrics)
        assert ahead.pop(message.worker) == message.rows
        lengths.add(message.rows)
        return pulled and replace(
            pulled, guidance=replace(pulled.guidance, round_steps=[70, 3, 40, 9][message.seq % 4])
        )

    monkeypatch.setattr(DirectClient, "push", checked)
    take_turns(bench.loop(0), bench.loop(1))
    assert len(lengths) > 4
    assert set(counts(bench.merged(), ids)) == {2}


def test_windows_are_bounded_are_fetched_ahead_and_push_only_what_they_touched(monkeypatch):
    monkeypatch.setattr(prefetch, "WINDOW_BYTES", 4 * 16 * (4 + 8 + 4))
    log, fetch, push = [], DirectClient.prefetch, DirectClient.push_rows
    monkeypatch.setattr(DirectClient, "prefetch", lambda c, ids, **o: log.append(("in", ids)) or fetch(c, ids, **o))
    monkeypatch.setattr(DirectClient, "push_rows", lambda c, m, rows: log.append(("out", rows)) or push(c, m, rows))
    trained(counter(), np.arange(192) // 2, np.zeros(192), shuffle=False)
    spans = [(way, tensors["0/ids"][0], len(tensors["0/ids"])) for way, tensors in log[:6]]
    assert spans == [("in", 0, 32), ("in", 32, 32), ("out", 0, 32), ("in", 64, 32), ("out", 32, 32), ("out", 64, 32)]


def test_two_workers_learn_with_any_64_bit_ids():
    ids = np.concatenate([HUGE_IDS[:-2], [2**63 - 1, -(2**63)]])
    bench = trained(recommender(), *ratings(ids=ids), workers=2, epochs=3, frequency="epoch")
    assert error(bench.model, ids) < 0.05
    assert bench.state.counters["applied"] == 6
    assert [table["rows"] for table in bench.state.tables.describe()["tables"]] == [20, 20]


def test_the_servers_own_adam_learns_from_gradients():
    bench = trained(recommender(), *ratings(), optimizer=optimizers.GradientAdam(learning_rate=0.03), frequency="batch")
    assert error(bench.model) < 0.1
    assert bench.state.tables.describe()["tables"][0]["slots"] == ["m", "v"]


def test_the_gradient_of_a_batch_that_is_trained_again_reaches_no_other_row(monkeypatch):
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(None, 1, "zeros")])
    model.compile("sgd", "mse")
    options = {"optimizer": optimizers.GradientAdam(), "frequency": "batch", "batch_size": 2, "shuffle": False}
    bench = bench_for(model, np.arange(4), np.array([1.0, 1, 0, 0]), **options)
    loop = bench.loop()
    next(loop)  # The first batch's rows are pushed, and its weights are not.
    take_turns(bench.loop())
    assert np.asarray(bench.merged()(np.arange(4)))[:, 0] == pytest.approx([0.002, 0.002, 0, 0], abs=1e-6)


def test_a_frozen_table_is_only_fetched():
    frozen = ServerEmbedding(8, 8, weights=[np.eye(8)], trainable=False)
    model = keras.Sequential([keras.Input((), dtype="int64"), frozen, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    bench = trained(model, np.arange(1024) % 8, np.arange(1024) % 8 / 8)
    assert np.asarray(model(np.arange(8)))[:, 0] == pytest.approx(np.arange(8) / 8, abs=0.01)
    assert bench.state.tables.version == 0


def test_a_shared_table_of_masked_sequences_grows_its_window_beside_a_frozen_table():
    """A row's label says whether it has ids below 100. Later rows are longer, and so need a larger window."""
    rng, labels = np.random.default_rng(0), np.arange(1200) % 2
    rows = [rng.integers(1, 100, 1 + n // 100) + 100 * (1 - label) for n, label in enumerate(labels)]
    first, second = (keras.Input((None,), dtype="int64") for _ in range(2))
    shared, pool = ServerEmbedding(None, 4, mask_zero=True), keras.layers.GlobalAveragePooling1D
    frozen = ServerEmbedding(200, 2, mask_zero=True, trainable=False)
    joined = keras.layers.Concatenate()([pool()(shared(first)), pool()(shared(second)), pool()(frozen(first))])
    model = keras.Model([first, second], keras.layers.Dense(1, "sigmoid")(joined))
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    ragged = np.array(rows, object)
    bench = trained(model, [ragged, ragged], labels, shuffle=False, frequency=4)

    ids = np.arange(1, 200)[:, None]
    assert np.mean((np.asarray(model([ids, ids]))[:, 0] > 0.5) == (ids[:, 0] < 100)) > 0.95
    assert bench.state.tables.describe()["tables"][1]["rows"] == 0
    assert np.asarray(shared(np.array(0))).tolist() == np.asarray(_unseen(bench, 0)).tolist()  # Padding is masked.


def _unseen(bench, id_):
    return bench.start.layout.tables[0].initial_vectors(bench.start.tables["0"].seed, np.array([id_]))[0]


class TwoTowers(keras.Model):
    """Its labels are ids too, which only its train_step looks up."""

    def __init__(self, negatives=False, **options):
        super().__init__(**options)
        self.negatives, self.seed = negatives, keras.random.SeedGenerator(1)
        self.hashing, self.table = keras.layers.Hashing(1 << 40), ServerEmbedding(None, 4, name="things")

    def call(self, names):
        return self.table(self.hashing(names[:, 0]))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        ids = keras.random.randint(keras.ops.shape(y), 0, 10**6, seed=self.seed) if self.negatives else y
        return keras.ops.mean((keras.ops.sum(y_pred * self.table(keras.ops.reshape(ids, (-1,))), -1) - 1) ** 2)

    def get_config(self):
        return {"negatives": self.negatives}


def towers(**options):
    model = TwoTowers(**options)
    model.compile(keras.optimizers.Adam(0.05))
    return model, np.array([[f"user {n % 9}"] for n in range(800)], object), np.arange(800) % 9


def test_ids_may_be_computed_from_strings_and_come_from_labels():
    model, x, y = towers()
    assert trained(model, x, y, epochs=2).state.tables.describe()["tables"][0]["rows"] == 18
    assert model.compute_loss(None, y, model(keras.ops.convert_to_tensor(x.tolist()))) < 0.01


def test_ids_that_are_drawn_inside_the_model_are_an_error_and_not_a_wrong_row():
    bench = bench_for(*towers(negatives=True))
    with pytest.raises(ModelError, match="'things' met ids in training that could not be known"):
        take_turns(bench.loop())
    assert bench.state.tables.version == 0


def test_a_call_that_is_a_tf_function_is_refused_before_training():
    class Traced(TwoTowers):
        call = tf.function(TwoTowers.call)

    with pytest.raises(ModelError, match=r"Traced\.call uses a ServerEmbedding, so it cannot be a tf\.function"):
        tables.require_retraceable(Traced())


def test_a_computed_id_outside_a_fixed_size_is_named():
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, ServerEmbedding(10, 1, name="items")(ids * 2))
    model.compile("sgd", "mse")
    with pytest.raises(DataError, match="'items' was given the id 10, but its ids are 0 to 9"):
        trained(model, np.arange(6), np.zeros(6), shuffle=False)


def test_ids_that_a_float_has_rounded_do_not_train_each_others_rows():
    ids = keras.Input((1,), dtype="int64")
    model = keras.Model(ids, keras.Sequential([ServerEmbedding(None, 1), keras.layers.Flatten()])(ids))
    model.compile("sgd", "mse")
    with pytest.raises(DataError, match="as float32, which rounds ids"):
        trained(model, 2**30 + np.arange(64), np.zeros(64))


def test_a_window_that_turns_nan_or_is_refused_is_not_in_the_table_and_the_round_is_trained_again(monkeypatch):
    ids, faults, push = np.arange(1700), ["refuse", "nan"], DirectClient.push_rows
    bench = bench_for(counter(), ids, np.zeros(len(ids)))
    trainer = bench.trainer()
    train = trainer.steps.train_on

    def refuse_once(client, message, tensors):
        if message.seq == 2 and faults == ["refuse", "nan"]:
            faults.pop(0)
            raise Refusal("not_finite", "injected")
        push(client, message, tensors)

    def spoil_once(*passed):
        metrics = train(*passed)
        if faults == ["nan"] and bench.state.tables.version == 2 and faults.pop():
            (vectors,) = trainer.model.trainable_weights
            vectors.assign(vectors * np.nan)
        return metrics

    monkeypatch.setattr(DirectClient, "push_rows", refuse_once)
    monkeypatch.setattr(trainer.steps, "train_on", spoil_once)
    take_turns(bench.loop(trainer=trainer))
    assert (faults, len(bench.events("round_failed"))) == ([], 2)
    # Each failure halves the rate. Every id has been counted, and once only.
    assert set(counts(bench.merged(), ids)) == {1, 0.5, 0.25}


def test_a_window_that_was_thrown_away_does_not_count_as_other_workers_doing(monkeypatch):
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(None, 1, "zeros")])
    model.compile(keras.optimizers.SGD(1.5), "mse")  # Each step doubles the error. At half the rate, it halves it.
    decays, push = [], DirectClient.push_rows
    monkeypatch.setattr(
        DirectClient, "push_rows", lambda c, m, rows: decays.append(rows["0/decays"]) or push(c, m, rows)
    )
    bench = trained(model, np.zeros(1024, int), np.ones(1024))
    assert len(bench.events("round_failed")) == 1
    assert decays[0] == pytest.approx(0.75, abs=0.01)


def test_a_huge_move_of_rows_is_kept_if_it_lowers_the_loss():
    model = keras.Sequential([keras.Input((), dtype="int64"), ServerEmbedding(None, 1, "zeros")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    bench = trained(model, np.arange(640) % 4, np.full(640, 1e6))
    assert np.asarray(model(np.arange(4))) == pytest.approx(1e6, rel=1e-3)
    assert not list(bench.state.events)
