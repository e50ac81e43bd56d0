"""`TorchModel`: a module with its loss, optimizer, scheduler and metrics."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from sparktrain import checks
from sparktrain.errors import ModelError
from sparktrain.model.pytorch import metrics as tracking
from sparktrain.model.pytorch import weights
from sparktrain.protocol.layout import Role
from sparktrain.protocol.tensors import Tensors

IGNORED = -100  # The label that PyTorch's losses pass over.
EXTRA_STATE = "_extra_state"  # Ends the name that a state dict gives to the result of get_extra_state.


class TorchModel:
    """A `torch.nn.Module` with its optimizer, loss, scheduler and metrics, which is what `SparkModel` trains.

        model = TorchModel(net, loss=nn.CrossEntropyLoss(), optimizer=lambda m: torch.optim.AdamW(m.parameters()))
        SparkModel(model).fit(df, epochs=3, output="net.safetensors")

    module: the module, which a fit trains in place. It is called with one tensor, or with keyword arguments if
        `features_col` is a dict. It trains in `train()` mode, and is scored in `eval()` mode.
    optimizer: a function from a module to its optimizer. Each worker calls it on its own copy of the module, so it
        must use its argument. Optimizers that need a closure are refused.
    loss: a function `loss(outputs, labels)` that returns a tensor of one number. With none, the module is called
        with `labels=` and must return `.loss`, as in transformers.
    scheduler: a function from the optimizer to a learning-rate scheduler. It steps once for each batch of all
        workers together, so size it as for one process. `ReduceLROnPlateau` is refused.
    metrics: a metric of torchmetrics, or a list or dict of them. In a list, `MulticlassAccuracy` is named
        "accuracy". Their state must add up across workers, so give `AUROC` its `thresholds`.

    A later fit goes on with the optimizer's state and the scheduler's step; a new `TorchModel` starts them afresh.
    A callback may set `stop_training`, and call `get_weights` and `set_weights`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        optimizer: Callable[[Any], torch.optim.Optimizer],
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
        metrics: Any = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise checks.refuse("module", module, "a torch.nn.Module")
        if not callable(optimizer) or isinstance(optimizer, type):
            raise checks.refuse(
                "optimizer", optimizer, "a function such as lambda m: torch.optim.AdamW(m.parameters())"
            )
        if not (scheduler is None or callable(scheduler)):
            raise checks.refuse("scheduler", scheduler, "a function such as lambda optimizer: StepLR(optimizer, 1000)")
        if not (loss is None or callable(loss)) or isinstance(loss, type):
            raise checks.refuse("loss", loss, "a function, or an object such as torch.nn.CrossEntropyLoss()")
        self.module, self.optimizer, self.loss, self.scheduler = module, optimizer, loss, scheduler
        self.metrics = tracking.by_name(metrics)
        self.stop_training = False  # A callback sets it.
        # What fits leave for the next: their steps, the optimizer's state, and the roles that a trial has shown.
        self.steps = 0
        self.optimizer_state: Tensors = {}
        self.roles: dict[str, Role] = {}

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state dict's parameters and buffers, and any other buffers that training changes. Tied ones come once."""
        state = self.module.state_dict(keep_vars=True)
        state |= {name: one for name, one in self.module.named_buffers() if name in self.roles}
        own = ((name, one) for name, one in state.items() if torch.is_tensor(one) and not name.endswith(EXTRA_STATE))
        return dict({id(one): (name, one) for name, one in own}.values())

    def get_weights(self) -> list[np.ndarray]:
        """Copies of the parameters and buffers, as a callback keeps them."""
        return list(map(weights.to_array, self.tensors().values()))

    def set_weights(self, values: Sequence[np.ndarray]) -> None:
        weights.write(self.tensors(), {str(key): value for key, value in enumerate(values)})


def set_seed(seed: int | None) -> None:
    """Seed the weights of the modules that are built from now on."""
    if seed is not None:
        torch.manual_seed(seed % 2**32)


def call(model: TorchModel, x: Any, **more: Any) -> Any:
    if isinstance(x, Mapping):
        return model.module(**{**x, **more})
    return model.module(*(x if isinstance(x, list) else [x]), **more)


def loss_of(model: TorchModel, x: Any, y: Any = None) -> tuple[torch.Tensor, Any]:
    """A batch's loss, and what its metrics take as the predictions."""
    if model.loss is not None:
        outputs = call(model, x)
        if stock_name(model.loss) and torch.is_tensor(logits := predictions(outputs)):
            loss = model.loss(logits.to(torch.promote_types(logits.dtype, torch.float32)), y)
        else:
            loss = model.loss(outputs, y)
    else:
        outputs = call(model, x, **_labels_for(model.module, x, y))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
        if loss is None:
            raise ModelError("The module has returned no `.loss`. Give it labels, or give TorchModel a loss.")
    if not (torch.is_tensor(loss) and loss.numel() == 1):
        found = f"has shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"is a {type(loss).__name__}"
        raise ModelError(f"The loss must be a tensor of one number, and {found}.")
    return loss, predictions(outputs)


def predictions(outputs: Any) -> Any:
    """Of a transformers model's outputs, the logits."""
    return outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs


def is_causal(module: Any) -> bool:
    return getattr(module, "can_generate", bool)() and not module.config.is_encoder_decoder


def stock_name(loss: Any) -> str:
    """The name of a loss of PyTorch's own, which may be in a `functools.partial`. It is empty for any other loss."""
    loss = getattr(loss, "func", loss)
    is_stock = getattr(loss, "__module__", "").startswith("torch.nn.")
    return getattr(loss, "__name__", type(loss).__name__) if is_stock else ""


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(one, one.training) for one in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for one, mode in modes:
            one.training = mode


@contextlib.contextmanager
def left_as_it_was(module: torch.nn.Module) -> Iterator[None]:
    """Restore the attributes and tensors of the module's layers, except a layer that has built itself meanwhile."""

    def build(layer: torch.nn.Module) -> Any:
        return type(layer), [*layer.children()], list(map(is_lazy, layer.parameters(recurse=False)))

    saved = []
    for layer in module.modules():
        dicts = [(one, one.copy()) for one in (vars(layer), *vars(layer).values()) if type(one) in (dict, OrderedDict)]
        held = [one for _, old in dicts for one in old.values() if torch.is_tensor(one) and not is_lazy(one)]
        dense = [(one, one.data, one.data.clone()) for one in held if one.layout == torch.strided and not one.is_meta]
        saved.append((layer, build(layer), dicts, dense))
    try:
        yield
    finally:
        for _, _, dicts, dense in (one for one in saved if build(one[0]) == one[1]):
            for now, old in dicts:
                now.clear()
                now.update(old)
            for tensor, memory, value in dense:
                tensor.data = memory if torch.equal(memory, value) else memory.copy_(value)


def _labels_for(module: Any, x: Any, y: Any) -> dict[str, Any]:
    """A causal language model with no labels learns its own tokens, but for the padding."""
    if y is not None:
        return {"labels": y}
    if not (is_causal(module) and isinstance(x, Mapping) and "input_ids" in x) or "labels" in x:
        return {}
    ids = x["input_ids"]
    return {"labels": ids.masked_fill(x["attention_mask"] == 0, IGNORED) if "attention_mask" in x else ids}
