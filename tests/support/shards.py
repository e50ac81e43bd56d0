"""A run with shards, whose workers are played by hand or on its clock."""

import contextlib
import heapq
from collections import Counter, defaultdict

from sparktrain.protocol.claims import Claim, ShardsReady
from sparktrain.protocol.client import Client
from sparktrain.protocol.messages import Beat, Caller, Join
from sparktrain.state.workload import Workload
from tests.support.server import Run, serving

BATCH = 10


class ShardRun(Run):
    def __init__(self, sizes, *, workers, epochs=1, slots=None, frequency="auto", start=None, everywhere=True, **plan):
        workload, digest = Workload(BATCH, frequency), plan.pop("digest", "digest")
        options = {name: plan.pop(name) for name in ("epoch_rows", "streams", "shuffle") if name in plan}
        ready = ShardsReady(digest=digest, slots=slots or workers, everywhere=everywhere, **options)
        super().__init__(start, workers=workers, epochs=epochs, **{"workload": workload} | plan)
        if sizes:  # Otherwise they are nodes, which bring their own.
            self.state.set_shards(ready, sizes)
        self.ledger, self.names = self.state.ledger, list(map(str, range(workers)))
        self.claimed = defaultdict(list)  # By worker: (epoch, shard, position).
        self.order = defaultdict(list)  # The same, of what each has pushed.
        self.trained, self.pushes, self.fetches = Counter(), Counter(), Counter()
        for name in self.names[: slots or workers] if sizes else ():
            self.start(name)

    def start(self, name):
        self.claimed[name].clear()
        held = self.state.scheduler.place(name)
        self.join(name)
        return held

    def claim(self, name, rows=BATCH, **fields):
        grant = self.state.claim(Claim(**self.caller(name), have=len(self.claimed[name]), rows=rows, **fields))
        self.claimed[name] += [(grant.epoch, shard, row) for shard, *span in grant.spans for row in range(*span)]
        return grant

    def wait(self, seconds, beating):
        """Let time pass, in which these workers send heartbeats."""
        for _ in range(round(seconds)):
            self.now += 1
            for name in beating:
                self.state.beat(Beat(**self.caller(name)))

    def commit(self, name, rows=None, delta=0.0, **fields):
        claimed = self.claimed[name]
        pushed, rest = claimed[:rows], claimed[rows or len(claimed) :]
        self.push(name, delta, rows=len(pushed), epoch=pushed[0][0], offset=len(rest), metrics={"loss": 1.0}, **fields)
        self.claimed[name] = rest
        self.order[name] += pushed
        self.trained.update(pushed)
        self.pushes[name] += 1

    def finish(self, speeds=None, fetch_seconds=0.0):
        """Let workers run at `speeds`, in rows per second. A round is one grant, or with "epoch" all of them."""
        speeds = speeds or dict.fromkeys(self.names, 100.0)
        turns, by_epoch = [(self.now, name) for name in speeds], self.state.plan.workload.frequency == "epoch"
        while turns:
            self.now, name = heapq.heappop(turns)
            assert self.now < 1e5, "the run never ends"
            for other in [name, *(other for _, other in turns)]:
                self.state.beat(Beat(**self.caller(other)))
            if self.claimed[name] and not by_epoch:
                self.commit(name)
            before = len(self.claimed[name])
            grant = self.claim(name, rows_per_second=speeds[name], fetch_seconds=fetch_seconds)
            seconds = (len(self.claimed[name]) - before) / speeds[name]
            if before and not grant.spans:
                self.commit(name)
            elif grant.state == "fetch":
                self.start(name)
                self.fetches[name] += 1
                seconds = fetch_seconds
            elif grant.state == "wait":
                seconds = 0.05
            if grant.state != "finished":
                heapq.heappush(turns, (self.now + seconds, name))

    def rows_trained(self):
        return [one.rows_trained for one in self.status.workers]

    def each_row_once(self, sizes, epochs):
        rows = ((shard, row) for shard, size in enumerate(sizes) for row in range(size))
        return self.trained == Counter((epoch, *row) for row in rows for epoch in range(1, epochs + 1))


def synchronous(*rows, **plan):
    """Each worker has a stream of so many rows, and has claimed them all."""
    sizes = [*rows, *[0] * ((1 << (len(rows) - 1).bit_length()) - len(rows))]
    run = ShardRun(sizes, workers=len(rows), streams=len(rows), synchronous=True, **plan)
    for name, count in zip(run.names, rows, strict=True):
        run.claim(name, count)
    return run


@contextlib.contextmanager
def serving_synchronously():
    """A real server whose workers 0 and 1 have each joined, and claimed the rows of one push."""
    with serving(workers=2, epochs=2, synchronous=True, workload=Workload(BATCH, 1)) as http:
        client = Client(http.server.local, 30)
        client.set_shards(ShardsReady(digest="", slots=2, everywhere=True), [4 * BATCH])
        for name in "01":
            client.place(Caller(worker=name))
            client.claim(Claim(worker=name, generation=client.join(Join(worker=name)).generation))
        yield http
