"""Executors of one slot, each on a host of its own. The product's triage decides what becomes of one that is sick."""

from __future__ import annotations

from benchmarks.faults.world import World
from sparktrain.errors import ModelError
from sparktrain.spark.fitting.triage import Fault, Triage

TRIES = 4  # Spark's default. It sends each to the executor that the task has failed on.


class Hosts:
    def __init__(self, world: World) -> None:
        self._world, self._triage = world, Triage(self, 600, lambda: world.now)
        self.arrivals: dict[str, float] = {}  # When each executor registers.
        self.sick: set[str] = set()
        self._excluded: set[str] = set()
        self.error: ModelError | None = None  # That the triage has ended the job with.

    def usable(self) -> set[str]:
        return {name for name, at in self.arrivals.items() if at <= self._world.now} - self._excluded

    def is_excluded(self, executor: str) -> bool:
        return executor in self._excluded

    def exclude(self, executor: str) -> None:
        assert executor in self.sick, "a healthy executor was given up"
        self._excluded.add(executor)
        self._world.met["host given up"] += 1

    def fail_job_on(self, executor: str) -> None:
        try:
            self._triage.judge(Fault(ModelError("A task has failed."), f"host{executor}", executor))
        except ModelError as error:
            assert len(self.sick) > 2 or self.usable() <= self.sick, "a sick host has failed the fit"
            self.error = error
        else:
            assert executor not in self.usable(), "a sick host still gets tasks"
            assert self.usable() or "worker killed" in self._world.struck, "the last executor was given up"
