"""A `TorchModel`, beside a plain loop."""

import torch
from torch import nn

from benchmarks.worker.cases import CLASSES, SHAPES, rows
from sparktrain import TorchModel
from sparktrain.data.samples import samples_of
from sparktrain.model.frameworks import handle_of
from sparktrain.state.snapshot import Snapshot


class Network(nn.Module):
    def __init__(self, kind: str, mixed: bool) -> None:
        super().__init__()
        self.mixed, self.computed_in = mixed, ""
        if kind == "mlp":
            body, width = [nn.Linear(*SHAPES[kind], 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128)], 128
        else:
            body, width = [], SHAPES[kind][-1]
            for filters in (64, 128, 256):
                body += [nn.Conv2d(width, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()]
                body, width = [*body, nn.Conv2d(filters, filters, 3, 2, 1), nn.ReLU()], filters
            body += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.body = nn.Sequential(*body, nn.ReLU(), nn.Linear(width, CLASSES))

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, self.mixed):
            outputs = self.body(x.movedim(-1, 1))
        self.computed_in = str(outputs.dtype).removeprefix("torch.")
        return outputs.float()


class TorchCase:
    def __init__(self, model, mixed):
        torch.manual_seed(0)
        self._model = TorchModel(
            Network(model, mixed),
            loss=nn.CrossEntropyLoss(),
            optimizer=lambda module: torch.optim.SGD(module.parameters(), 0.01, momentum=0.9),
        )
        self._handle = handle_of(self._model, {}, None)
        self._signature(*rows(model, 2))

    def _signature(self, x, y):
        signature = self._handle.signature(
            [*samples_of("features", "x", {None: x}), *samples_of("label", "y", {None: y})]
        )
        self._handle.try_training(signature, saves=False)
        return signature

    def start(self):
        return Snapshot(*self._handle.starting_point())

    def pack(self, x, y):
        signature = self._signature(x, y)
        return self._handle.pack(), signature

    def fit(self, x, y, batch_size, epochs, shuffle, after_epoch):
        device, x, y = "cuda" if torch.cuda.is_available() else "cpu", torch.from_numpy(x), torch.from_numpy(y).long()
        module = self._model.module.to(device).train()
        optimizer = self._model.optimizer(module)
        for _ in range(epochs):
            for chosen in (torch.randperm if shuffle else torch.arange)(len(x)).split(batch_size):
                optimizer.zero_grad()
                (loss := self._model.loss(module(x[chosen].to(device)), y[chosen].to(device))).backward()
                optimizer.step()
            loss.item()  # It waits for the device.
            after_epoch()
        return self._handle.starting_point()[1]

    def placement(self, trainer):
        module = trainer.model.module
        return all(one.is_cuda for one in module.parameters()), module.computed_in
