import collections
import os

import numpy as np
import psutil
import torch
from pyspark import TaskContext
from torch import nn

from sparktrain import SparkModel, TorchModel

ROWS, BATCH, ROUND = 1024, 4, 8


class Logging(nn.Linear):
    """Writes down the rows that it trains. The first copy to get late into its third round kills its executor."""

    def __init__(self, folder):
        super().__init__(1, 1)
        self.folder, self.steps = folder, 0

    def forward(self, x):
        if self.training and TaskContext.get():
            with open(self.folder / f"rows-{os.getpid()}", "a") as log:
                print(*x[:, 0].int().tolist(), file=log)
            self.steps += 1
            if self.steps == 3 * ROUND - 1:
                self._kill_once()
        return super().forward(x[:, 1:])

    def _kill_once(self):
        try:
            (self.folder / "killed").symlink_to(f"rows-{os.getpid()}")
        except FileExistsError:
            return
        own = psutil.Process()
        next(one for one in own.parents() if "CoarseGrainedExecutorBackend" in " ".join(one.cmdline())).kill()
        own.kill()


def test_a_killed_executor_costs_the_round_that_it_had_not_pushed(spark, tmp_path):
    x = np.stack([np.arange(ROWS), np.random.default_rng(0).normal(size=ROWS)], 1)
    model = TorchModel(Logging(tmp_path), loss=nn.MSELoss(), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.05))
    SparkModel(model, num_workers=2, frequency=ROUND).fit(x, 3 * x[:, 1] + 1, batch_size=BATCH, verbose=0)

    counts = collections.Counter(row for log in tmp_path.glob("rows-*") for row in log.read_text().split())
    unpushed = (tmp_path / "killed").read_text().split()[2 * ROUND * BATCH :]
    assert len(unpushed) == (ROUND - 1) * BATCH
    assert counts == collections.Counter([*map(str, range(ROWS)), *unpushed])
    np.testing.assert_allclose([model.module.weight.item(), model.module.bias.item()], [3, 1], atol=0.01)
