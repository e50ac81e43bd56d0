"""The driver's side of a `TorchModel`. `framework.handle` describes each method."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparktrain import settings
from sparktrain.advice import Argument
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, SettingError, StorageError
from sparktrain.framework.callbacks import CallbackRunner, Callbacks
from sparktrain.framework.handle import Plain
from sparktrain.model.pytorch import trial, weights
from sparktrain.model.pytorch.callbacks import History, TorchCallbackRunner, TorchCallbacks
from sparktrain.model.pytorch.inference import TorchInference
from sparktrain.model.pytorch.metrics import Meter
from sparktrain.model.pytorch.model import TorchModel
from sparktrain.model.pytorch.signature import Tokenizing, tried
from sparktrain.model.pytorch.trainer import PackedTorchModel
from sparktrain.protocol.layout import Layout, Weight
from sparktrain.protocol.tensors import Tensors
from sparktrain.settings import Schedule, Training
from sparktrain.state.history import Logs
from sparktrain.state.workload import Workload
from sparktrain.storage import Location


class TorchHandle(TorchInference, Plain):
    backend, suffix = "torch", ".safetensors"

    def __init__(self, model: TorchModel, transform: Any, *, keeps_nan: bool) -> None:
        super().__init__(model, transform, keeps_nan=keeps_nan)
        self._module: Any = model.module
        self.name = type(self._module).__name__

    # Weights and optimizer

    def layout(self) -> Layout:
        return weights.layout_of(self._module, self.model.tensors(), self.model.roles)

    def starting_point(self) -> tuple[Layout, Tensors]:
        self._require_finite()
        return (layout := self.layout()), self.read(layout.weights)

    def read(self, some: Iterable[Weight], /) -> Tensors:
        return weights.read(self.model.tensors(), some)

    def write(self, tensors: Tensors, *, merged: bool = False) -> None:
        weights.write(self.model.tensors(), tensors)

    def optimizer_steps(self) -> list[int]:
        return [self.model.steps]

    def read_optimizers(self) -> Tensors:
        return dict(self.model.optimizer_state)

    def write_optimizers(self, state: Tensors, steps: Sequence[float]) -> None:
        own = {name: np.array(value) for name, value in state.items() if name.startswith("0/")}
        self.model.steps, self.model.optimizer_state = round(steps[0]), own or self.model.optimizer_state

    def workload(self, training: Training, batch_size: int) -> Workload:
        counted = training.schedule_steps if self.model.scheduler else None
        return Workload(batch_size, training.frequency, counted, self.model.steps)

    # Checks

    def require_trainable(self, training: Training | None = None) -> None:
        if not any(one.requires_grad for one in self._module.parameters()):
            raise ModelError(f"The {self.name} has no parameter with requires_grad, so nothing would be trained.")
        if training and (training.gradients or training.jit_compile is True):
            option = type(training.optimizer).__name__ if training.gradients else Argument("jit_compile=True")
            raise SettingError(option, " is only for Keras models.")

    def try_training(self, signature: Signature, *, saves: bool) -> None:
        with tried("A training step fails on the first row"):
            found = trial.observed_roles(self.model, self.pack(), self.example)
        # What an earlier trial has shown stays among the weights, so that its checkpoints still fit.
        self.model.roles = {name: found.get(name, "fixed") for name in self.model.roles | found}

    def pack(self) -> PackedTorchModel:
        with tried(f"The {self.name} cannot be copied for the workers"):
            return PackedTorchModel.of(self.model, self.transform)

    def check_callbacks(self, callbacks: Any, training: Training, validation_freq: Any = 1) -> Callbacks:
        items = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []
        return TorchCallbacks(self.model, items, settings.validation_freq(validation_freq))

    # Files

    def check_target(self, target: Location) -> None:
        if not (is_folder := self._is_folder(target)):
            self._savable()
        (target.child("config.json") if is_folder else target).check_writable()

    def write_file(self, path: Path) -> None:
        """The state dict. Tied weights are there under each name, so that `load_state_dict` finds them all."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        tensors, seen = {}, set()
        for name, one in self._savable().items():
            storage = one.untyped_storage().data_ptr()
            tensors[name] = one.to("cpu", copy=storage in seen).contiguous()
            seen.add(storage)
        try:
            save_file(tensors, path, {"format": "pt"})
        except SafetensorError as error:
            raise StorageError(f"Cannot write the model to {path.parent}: {error}.") from None

    def publish(self, target: Location) -> None:
        self._require_finite()
        is_folder = self._is_folder(target)
        try:
            with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
                if not is_folder:
                    self.write_file(path := Path(folder, target.name))
                    return target.publish(path)
                self._module.save_pretrained(folder)
                if isinstance(self.transform, Tokenizing):
                    self.transform.tokenizer.save_pretrained(folder)
                # The config comes last, so a new folder does not open before it is whole.
                for path in sorted(filter(Path.is_file, Path(folder).rglob("*")), key=lambda one: "config" in one.name):
                    functools.reduce(Location.child, path.relative_to(folder).parts, target).publish(path)
        except OSError as error:
            raise StorageError(f"Cannot stage the model in {tempfile.gettempdir()}: {error.strerror}.") from None

    def _savable(self) -> dict[str, torch.Tensor]:
        for name, one in (state := self._module.state_dict()).items():
            if not torch.is_tensor(one):
                raise ModelError(f"A {self.suffix} file cannot hold {name}. Have get_extra_state return a tensor.")
        return state

    def _is_folder(self, target: Location) -> bool:
        if not (target.name.endswith(self.suffix) or hasattr(self._module, "save_pretrained")):
            raise SettingError(f"{target} must end in {self.suffix}, since a {self.name} has no save_pretrained.")
        return not target.name.endswith(self.suffix)

    def _require_finite(self) -> None:
        tensors = list(self.model.tensors().values())
        for weight in self.layout().merged:
            if not tensors[int(weight.key)].isfinite().all():
                raise ModelError(f"The model's {weight} holds NaN or infinity. Build it again, or load a sound one.")

    # The rest

    def packages(self) -> list[str]:
        kinds = [*map(type, self._module.modules()), *map(type, self.model.metrics.values())]
        used = {kind.__module__.partition(".")[0] for kind in kinds}
        return ["torch", *sorted(used & {"peft", "timm", "torchmetrics", "torchvision", "transformers"})]

    def recipe(self) -> dict[str, str]:
        loss, optimizer = self.model.loss, self.model.optimizer(self._module)
        found = {"loss": getattr(loss, "__name__", type(loss).__name__), "optimizer": type(optimizer).__name__}
        for number, group in enumerate(optimizer.param_groups):
            for name in group.keys() & {"lr", "betas", "momentum", "weight_decay"}:
                found[f"optimizer group {number} {'learning_rate' if name == 'lr' else name}"] = repr(group[name])
        return found

    def summary(self) -> tuple[dict[str, Any], str]:
        return self.recipe(), repr(self._module)

    def log_to_mlflow(self, option: Callable[[str], Any], step: int) -> None:
        raise ModelError("Autologging keeps only Keras models. Call mlflow.pytorch.log_model on the module.")

    def metric_results(self) -> Callable[[Tensors], Tensors]:
        return Meter(self.model.metrics).from_pushes

    def callback_runner(self, callbacks: Callbacks, schedule: Schedule) -> CallbackRunner:
        return TorchCallbackRunner(self.model, callbacks, schedule)

    def history(self, schedule: Schedule, epochs: Mapping[int, Logs]) -> History:
        found = History(schedule.keras_params, [schedule.initial_epoch + epoch - 1 for epoch in sorted(epochs)])
        for _, logs in sorted(epochs.items()):
            for name, value in logs.items():
                found.history.setdefault(name, []).append(value)
        return found
