"""The real state under a hostile network: requests and replies are lost, repeated, late and poisoned.

Each push that a worker makes moves one weight of its own, so the weights show how often each was applied.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from sparktrain.protocol.messages import Join, Push, Refusal
from sparktrain.state import ledger
from sparktrain.state.plan import Plan
from sparktrain.state.run import RunState
from tests.support.server import ADAM, AVERAGE, model, through_bytes

WORKERS, STEPS, MOVE = "abc", 500, 2.0**-4


@dataclass
class Attempt:
    worker: str
    generation: int
    run: str
    seq: int
    base: int
    mark: int | None = None  # The weight that its unanswered push moves.


class Simulation:
    def __init__(self, seed, optimizer):
        self.rng, self.optimizer = random.Random(seed), optimizer
        self.saved = model(np.zeros(STEPS, np.float32), ("variance", np.ones(1, np.float32)))
        self.saved_marks, self.met = {}, Counter()
        self.in_transit, self.attempts = [], []
        self.marks_used = 0
        self.restore()

    def restore(self):
        self.met["restore"] += 1
        plan = Plan(f"run{self.met['restore']}", len(WORKERS), self.optimizer)
        self.state = RunState(plan, through_bytes(self.saved), lambda: 0.0)
        self.acknowledged = dict(self.saved_marks)  # Weight -> how far its push had moved it by then.
        for worker in WORKERS:
            self.join(worker)

    def checkpoint(self):
        self.saved, self.saved_marks = self.state.snapshot(), dict(self.acknowledged)

    def join(self, worker=None):
        """The attempt that this one replaces is not told, and goes on sending as a zombie."""
        worker = worker or self.rng.choice(WORKERS)
        record, run = self.state.join(Join(worker=worker, rows=10)), self.state.plan.run
        self.attempts.append(Attempt(worker, record.generation, run, record.progress.seq + 1, self.version))

    @property
    def version(self):
        return self.state.weights.current.number

    @property
    def weights(self):
        return self.state.weights.current.tensors["0"]

    def send(self):
        attempt = self.rng.choice(self.attempts)
        if attempt.mark is None:
            attempt.mark, self.marks_used = self.marks_used, self.marks_used + 1
        poison = self.rng.choice([np.nan, np.inf, 1e30]) if self.rng.random() < 0.15 else None
        copies = self.rng.choice([0, 1, 1, 2, 3])
        self.in_transit += [(attempt, replace(attempt), poison)] * copies

    def deliver(self):
        if not self.in_transit:
            return
        attempt, sent, poison = self.in_transit.pop(self.rng.randrange(len(self.in_transit)))
        delta = np.zeros(STEPS, np.float32)
        delta[sent.mark] = poison or MOVE
        push = Push(worker=sent.worker, generation=sent.generation, run=sent.run, seq=sent.seq, base=sent.base, rows=10)
        before = self.state.weights.current
        try:
            self.state.push(push, {"0": delta, "1": np.zeros(1, np.float32)}, {})
        except Refusal as refusal:
            self.met[refusal.code] += 1
            assert self.state.weights.current is before, "a refusal changed the weights"
            if refusal.code in ("superseded", "wrong_run") and attempt in self.attempts:
                self.attempts.remove(attempt)
            return
        assert sent.run == self.state.plan.run, "a push from before a crash was taken"
        assert sent.generation == self.state.ledger.records[sent.worker].generation, "a zombie's push was taken"
        self.met["repeat" if sent.mark in self.acknowledged else "applied"] += 1
        self.acknowledged.setdefault(sent.mark, self.weights[sent.mark])
        if attempt.mark == sent.mark and self.rng.random() < 0.7:  # Otherwise the reply is lost.
            attempt.seq, attempt.base, attempt.mark = sent.seq + 1, self.version, None

    def check(self):
        snapshot = self.state.snapshot()
        assert all(np.isfinite(one).all() for one in [*snapshot.weights.values(), *snapshot.slots.values()])
        assert snapshot.weights["1"] >= 0
        assert set(np.flatnonzero(self.weights)) == set(self.acknowledged), "a push is missing, or was never taken"
        if self.optimizer is AVERAGE:  # With momentum, a weight rightly goes on moving.
            assert all(self.weights[mark] == moved for mark, moved in self.acknowledged.items()), "applied twice"
        assert snapshot.counters["applied"] == snapshot.version == len(self.acknowledged), "counted wrongly"

    def run(self):
        events = {self.send: 35, self.deliver: 58, self.join: 3, self.checkpoint: 3, self.restore: 1}
        for event in self.rng.choices(list(events), list(events.values()), k=STEPS):
            event()
            self.check()
        return self.met


@pytest.mark.parametrize("optimizer", [AVERAGE, ADAM], ids=["average", "adam"])
def test_every_acknowledged_push_is_in_the_weights_exactly_once(optimizer):
    met = sum((Simulation(seed, optimizer).run() for seed in range(8)), Counter())
    faults = ["applied", "repeat", "not_finite", "absurd", "superseded", "wrong_run", "restore"]
    assert min(met[fault] for fault in faults) >= 10, met


def forget_the_last_seq(patch):
    push = RunState.push

    def renumbered(state, message, *rest):
        push(state, replace(message, seq=state.ledger.identify(message).progress.seq + 1), *rest)

    patch.setattr(RunState, "push", renumbered)


def ignore_generations(patch):
    patch.setattr(ledger.Ledger, "identify", ledger.Ledger._find)


def save_older_weights(patch):
    snapshot = RunState.snapshot
    patch.setattr(Simulation, "checkpoint", lambda self: older(self, snapshot(self.state)))

    def older(simulation, saved):
        simulation.saved = replace(saved, weights=saved.weights | saved.good)
        simulation.saved_marks = dict(simulation.acknowledged)


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [(forget_the_last_seq, "applied twice"), (ignore_generations, "zombie"), (save_older_weights, "missing")],
)
def test_the_simulation_finds_a_planted_fault(sabotage, finding, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        Simulation(0, AVERAGE).run()
