"""A server's state with one small table, and a recommender that learns in a few epochs."""

from dataclasses import replace

import numpy as np

from sparktrain.embeddings.contents import Contents, Distribution, Table
from sparktrain.embeddings.server import pushes
from sparktrain.embeddings.server.tables import TablePlan
from sparktrain.protocol import tensors as wire
from sparktrain.protocol.messages import RowPush
from sparktrain.protocol.tensors import prefixed, under
from tests.support.server import Run, ones

WIDTH = 2
SLOTS = {"momentum": 0.0, "accumulator": 0.5}
HUGE_IDS = np.random.default_rng(5).integers(-(2**63), 2**63, 40)


def with_tables(*tables, start=None):
    """Each argument overrides fields of a table of any ids, whose rows start at one."""
    start = start or ones()
    usual = {"name": "items", "input_dim": None, "output_dim": WIDTH, "start": Distribution("constant", 1.0)}
    made = tuple(Table(**usual | {"key": str(key)} | fields) for key, fields in enumerate(tables or [{}]))
    contents = {one.key: Contents.empty(7, one.output_dim) for one in made}
    return replace(start, layout=replace(start.layout, tables=made), tables=contents)


def rows_of(ids, deltas, key="0", width=WIDTH, **more):
    """The tensors of a push to one table. Values are broadcast."""
    ids = np.array(ids, np.int64)
    shapes = {"decays": ids.shape}
    tensors = {"ids": ids}
    for name, value in {"deltas": deltas, **more}.items():
        shape = shapes.get(name, (len(ids), width))
        tensors[f"slots/{name}" if name in SLOTS else name] = np.array(np.broadcast_to(value, shape), np.float32)
    return prefixed(key, tensors)


def entries(tensors):
    return [wire.TensorInfo(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


class TableRun(Run):
    def __init__(self, start=None, *, memory=1 << 30, slots=SLOTS, **plan):
        super().__init__(start or with_tables(), tables=TablePlan(memory, slots), **plan)

    def fetch(self, ids, key="0"):
        return under(key, self.state.tables.prefetch({f"{key}/ids": np.array(ids, np.int64)}, slots=True))

    def vectors(self, ids, key="0"):
        """The first value of each."""
        return self.fetch(ids, key)["vectors"][:, 0].tolist()

    def push_rows(self, worker, tensors, **fields):
        record = self.state.ledger.records.get(worker)
        usual = {"seq": record.progress.row_seq + 1 if record else 1, "rows": 10}
        self.state.tables.check_push(entries(tensors))
        pushes.apply(self.state, RowPush(**self.caller(worker) | usual | fields), tensors)


def ratings(count=1600, seed=0, ids=None):
    """A user's taste times an item's, with ids from `ids`. Always guessing the mean has an error of about 1."""
    tastes, picks = (
        np.random.default_rng(3).choice([-1.0, 1.0], 40),
        np.random.default_rng(seed).integers(0, 20, (2, count)),
    )
    picks[1] += 20
    return list((np.arange(40) if ids is None else ids)[picks]), tastes[picks].prod(axis=0).astype("float32")


def recommender(make=None, optimizer=None, dense=True):
    """`make(name)` gives each of its two tables."""
    import keras

    from sparktrain.layers import ServerEmbedding

    keras.utils.set_random_seed(0)
    inputs = [keras.Input((), dtype="int64", name=name) for name in ("user", "item")]
    make = make or (lambda name: ServerEmbedding(None, 4, name=name))
    score = keras.layers.Dot(1)([make(f"{one.name}s")(one) for one in inputs])
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(score) if dense else score)
    model.compile(optimizer or keras.optimizers.Adam(0.02), "mse")
    return model


def error(model, ids=None):
    """On pairs drawn anew."""
    import keras

    x, y = ratings(500, seed=9, ids=ids)
    return float(np.mean((keras.ops.convert_to_numpy(model(x))[:, 0] - y) ** 2))
