"""What a fit tells the user of the choices that it makes: its workers, their learning rate and their rounds."""

import logging
import math

from sparktrain.driver.following.tracking import Tracker
from sparktrain.driver.launcher import Setup
from sparktrain.monitoring.progress import Progress
from sparktrain.monitoring.report import Report
from sparktrain.monitoring.summary import round_lengths
from sparktrain.protocol.status import Status
from sparktrain.settings import Schedule, Training
from sparktrain.state.merging.rate import most_factor
from sparktrain.state.workload import useful_workers

logger = logging.getLogger(__name__)

# A server is the limit above both: a transfer in each direction, and this share of the workers.
CROWDED_TRANSFERS, CROWDED_SHARE = 2.5, 0.3


class Choices:
    def __init__(
        self,
        setup: Setup,
        training: Training,
        schedule: Schedule,
        progress: Progress,
        tracker: Tracker,
        *,
        scales: bool,
    ) -> None:
        """`scales` is whether workers are to raise the learning rate."""
        self._setup, self._training, self._schedule = setup, training, schedule
        self._progress, self._tracker, self._scales = progress, tracker, scales
        self._told = self._warned_of_load = False

    def tell_start(self, where: str) -> None:
        workers = self._setup.workers
        whom = "1 worker" if workers == 1 else f"{'up to ' * self._setup.may_shrink}{workers} workers"
        self._progress.say(f"Training with {whom} through {where}")

    def tell_workers(self, status: Status) -> None:
        """Once the rows are known, and with them how many workers there are, and how many there should be."""
        workers, rows = status.workers_planned, [one.rows for one in status.workers if one.rows is not None]
        if self._told or not any(rows) or (len(rows) < workers and not status.version):
            return
        self._told, slots = True, self._setup.slots
        self._tracker.log_params({"num_workers": workers})
        # Workers that are still to come are taken to have as many rows as the others.
        steps = math.ceil(sum(rows) * workers / len(rows) / self._schedule.batch_size) * self._schedule.epochs
        if slots and workers < slots:
            self._progress.say(
                f"Using {workers} of {slots} task slots: more workers would each take too few of the fit's {steps:,} "
                "steps (num_workers overrides this)"
            )
        elif not slots and workers > (useful := useful_workers(steps)):
            remedy = f"coalesce({useful}) on the data" if self._setup.per_partition else f"num_workers={useful}"
            logger.warning(
                f"{workers} workers are too many for a fit of {steps:,} steps, and may end behind one process. "
                f"Use {remedy}, or more epochs."
            )
        if workers > 1 and self._scales:
            self._progress.say(
                f"Workers raise the model's learning rate up to {most_factor(workers):.1f} times while the loss "
                "allows (scale_learning_rate=False turns this off)"
            )

    def warn_of_load(self, status: Status) -> None:
        """Once, if workers queue at the servers. It names as many as would be half busy if none had to wait."""
        load, workers = max((one.load for one in status.servers), default=0), status.count("running", "waiting")
        if self._warned_of_load or load < max(CROWDED_TRANSFERS, CROWDED_SHARE * workers):
            return
        servers = len(status.servers)
        if (wanted := min(workers, math.ceil(2 * servers * workers / max(workers - load, 1)))) > servers:
            self._warned_of_load = True
            whose = "The weight server is" if servers == 1 else f"The {servers} weight servers are"
            logger.warning(
                f"{whose} the limit: on average, {load:.1f} of {workers} workers are exchanging weights or waiting "
                f"to. {f'List {wanted} hosts in ps' if self._setup.handshake else f'Use num_servers={wanted}'}, "
                "unless it is the workers' own links that are slow."
            )

    def tell_end(self, report: Report) -> None:
        if len(report.workers) < 2:
            return
        if self._training.frequency == "auto" and report.longest_round:
            self._progress.say(f"Workers pushed every {round_lengths(report.shortest_round, report.longest_round)}")
        if report.schedule_steps:
            whose = "all workers' steps together" if report.schedule_steps == "run" else "the steps of one worker"
            self._progress.say(f'The learning-rate schedule counted {whose} (schedule_steps="{report.schedule_steps}")')
