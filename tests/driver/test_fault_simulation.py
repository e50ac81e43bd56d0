"""A few seconds of `benchmarks/faults`, and proof that it finds what it looks for."""

import copy
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.faults.scenario import simulate, surroundings
from benchmarks.faults.world import FAULTS, World
from sparktrain.driver.finishing.result import Result
from sparktrain.driver.launcher import Launcher
from sparktrain.driver.run import Run
from sparktrain.spark.fitting import triage
from sparktrain.state.replica import Replica
from sparktrain.state.run import RunState
from sparktrain.state.scheduling.account import Account

SEEDS = range(60)


def worlds(seeds):
    with surroundings():
        for seed in seeds:
            simulate(world := World(seed))
            yield world


def test_every_run_ends_with_each_push_counted_once_and_stores_what_it_reports():
    met = sum((world.met for world in worlds(SEEDS)), Counter())
    assert met.keys() >= {*FAULTS, "request lost", "reply lost", "late repeat", "callback failed"}
    assert met.keys() >= {"fenced", "fetch", "host given up", "upload lost"}


def test_a_seed_replays():
    logs = [[line[:10] for line in world.log] for world in worlds([3, 4, 3, 4])]
    assert logs[:2] == logs[2:]
    assert logs[0] != logs[1]


def take_repeats(state, message, *rest, push=RunState.push):
    push(state, replace(message, seq=state.ledger.identify(message).progress.seq + 1), *rest)


def forget_claims(account, progress=Account.progress):
    bare = copy.copy(account)
    bare.claims = {}
    return progress(bare)


def steal_a_copy(account, epoch, victim, *rest, steal=Account.steal):
    before = account.queue(epoch, victim)
    steal(account, epoch, victim, *rest)
    account.queues[epoch][victim] = before


@pytest.mark.parametrize(
    ("owner", "name", "planted", "finding"),
    [
        (RunState, "push", take_repeats, "twice|disagree|lacks pushes|refused"),
        (
            Account,
            "release",
            lambda account, worker: account.claims.pop(worker, None),
            "ended|finished|disagree|missing|no fault",
        ),
        (Account, "progress", forget_claims, "shard account disagree"),
        (Account, "steal", steal_a_copy, "trained twice|ended|missing"),
        (Replica, "add", lambda *given, clip, add=Replica.add, **rest: add(*given, clip=0, **rest), "disagree|missing"),
        (Replica, "drop", lambda *_: None, "twice|disagree"),
        (triage, "MOST_HOSTS", 1, "a sick host has failed the fit"),
        (Run, "_salvage", lambda *_: None, "lacks pushes"),
        (Run, "_write_checkpoint", lambda *_: None, "checkpoint|changed a finished run"),
        (Run, "_cancel_job", lambda *_: None, "workers were left running"),
        (Launcher, "keep", lambda *_: "", "stored nowhere"),
        (Result, "for_checkpoint", lambda _, snapshot: snapshot, "changed a finished run"),
    ],
)
def test_it_finds_a_planted_fault(monkeypatch, owner, name, planted, finding):
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(AssertionError, match=finding):
        list(worlds(range(1000)))
