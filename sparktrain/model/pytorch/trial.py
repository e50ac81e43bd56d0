"""Train copies of a module on its example. That shows what training changes with no optimizer, and how to merge it."""

import contextlib
import io
from collections.abc import Container, Sequence
from typing import Any

import torch

from sparktrain.errors import ModelError
from sparktrain.model.pytorch import weights
from sparktrain.model.pytorch.model import EXTRA_STATE, TorchModel, loss_of
from sparktrain.model.pytorch.optimizer import LocalOptimizer
from sparktrain.model.pytorch.trainer import PackedTorchModel
from sparktrain.protocol.layout import Role

# Normalization's statistics may stand still on the example, whose rows are alike.
_OF_NORMS: dict[str, Role] = {"running_mean": "statistic", "running_var": "variance", "num_batches_tracked": "counter"}
# What a counter is also tried from. In half precision, rounding would make any slow average look like one.
_SHIFTS = {torch.float32: 1000, torch.float64: 1000, torch.int16: 2**14, torch.int32: 2**24, torch.int64: 2**24}


def observed_roles(model: TorchModel, packed: PackedTorchModel, example: Sequence[Any]) -> dict[str, Role]:
    """The role of each tensor that training changes with no optimizer. Raises ModelError if one cannot be merged."""
    device = weights.placement(model.module)[0]
    before, trained = _untrained(model), _trained(model, packed.unpack(device), example)
    after, saved = _untrained(trained), trained.tensors()
    norms = [one for one in trained.module.modules() if getattr(one, "track_running_stats", False) and one.training]
    known = {id(getattr(one, name, None)): role for one in norms for name, role in _OF_NORMS.items()}
    roles, changed = dict[str, Role](), []
    for name, new in after.items():
        if (old := before.get(name)) is None or old.shape != new.shape:
            if name in saved:  # Otherwise it is a cache.
                raise ModelError(f"Training makes or resizes {name}. Call the module on a real batch before the fit.")
        elif id(new) in known:
            roles[name] = known[id(new)]
        elif not _same(old, new):
            changed.append(name)
    for averaged in (True, False):  # Floats and integers are shifted in separate trials.
        names = [name for name in changed if _is_averaged(before[name]) == averaged]
        wide = [name for name in names if before[name].dtype in _SHIFTS and after[name].dtype in _SHIFTS]
        counters = _counters(model, packed, example, {name: after[name] - before[name] for name in wide})
        roles |= {name: _role(name, before[name], after[name], counts=name in counters) for name in names}
    _require_true_copy(model.tensors() | before, roles)
    return roles


def _is_averaged(start: torch.Tensor) -> bool:
    return start.is_floating_point() and not start.isinf().any()


def _role(name: str, old: torch.Tensor, new: torch.Tensor, *, counts: bool) -> Role:
    if old.isinf().any() and new.isinf().any():
        raise ModelError(f"Training changes {name} and leaves an infinity in it. Start it at finite values.")
    if counts or _is_averaged(old):
        return "counter" if counts else "statistic"
    # The mean of the workers' positions in a queue is a position, but that of ids is nonsense.
    if new.numel() > 1 and not (new.is_floating_point() or new.dtype == torch.bool):
        raise ModelError(f"Training sets the integers of {name}, and not by adding, so they cannot be merged.")
    return "fixed"


def _counters(model: TorchModel, packed: PackedTorchModel, example: Sequence[Any], moves: weights.Named) -> list[str]:
    """The tensors that make the same move from a far larger value. The changes of all workers to those add up."""
    if not moves:
        return []
    with contextlib.suppress(Exception):  # As with an index that is now out of range.
        shifted = _untrained(copy := packed.unpack(weights.placement(model.module)[0]))
        starts = {name: shifted[name].add_(_SHIFTS[shifted[name].dtype]).clone() for name in moves}
        ends = _untrained(_trained(model, copy, example))
        far = {name: ends[name] - starts[name] for name in moves}
        return [name for name, move in moves.items() if far[name].any() and _same(far[name], move, 2e-4)]
    singles = [{name: move} for name, move in moves.items()] if len(moves) > 1 else []
    return [name for one in singles for name in _counters(model, packed, example, one)]


def _trained(model: TorchModel, copy: TorchModel, example: Sequence[Any]) -> TorchModel:
    """The copy after a step and the next forward, in which an average of the weights first moves."""
    copy.module.train()
    own = {name: one for name, one in model.tensors().items() if one.requires_grad}
    copied, optimizer, extra = copy.tensors(), LocalOptimizer(copy, {}), _extra_state(copy)

    def forward() -> tuple[torch.Tensor, set[str]]:
        """The loss, and the parameters that are no longer the model's."""
        return loss_of(copy, *example)[0], {name for name, one in own.items() if not _same(one, copied[name])}

    with torch.random.fork_rng():
        loss, assigned = forward()
        if assigned:  # Embedding's max_norm does so each time.
            for name in assigned:
                copied[name].data.copy_(own[name].data)
            loss, again = forward()
            if once := assigned - again:
                raise ModelError(
                    f"The module sets {min(once)} from its first batch, and each worker has another.\n"
                    "Call it on a real batch before the fit."
                )
        gradients = torch.autograd.grad(loss, [*own.values()], retain_graph=True, allow_unused=True)
        if any(one is not None for one in gradients):
            raise ModelError(
                "The loss, or a hook, uses the module through a variable, and each worker trains its own copy.\n"
                "Work that term out in the module's forward, or give the optimizer a weight_decay."
            )
        loss.backward()
        optimizer.step(1, 1.0)
        loss_of(copy, *example)
    for name, value in _extra_state(copy).items():
        if value != extra.get(name):
            raise ModelError(f"Training changes {name}, which cannot be merged. Keep that state in a buffer.")
    return copy


def _require_true_copy(tensors: weights.Named, changing: Container[str]) -> None:
    """Each tensor of a copy has its own memory, and no hooks."""
    spans = {}
    for name, one in tensors.items():
        if one._backward_hooks or one._post_accumulate_grad_hooks:
            raise ModelError(
                f"{name} has a hook, which the workers' copies would lack.\n"
                "Change its gradient in the optimizer's register_step_pre_hook."
            )
        if one.numel():
            last = sum((length - 1) * stride for length, stride in zip(one.shape, one.stride(), strict=True))
            spans[id(one)] = one.data_ptr(), one.data_ptr() + (last + 1) * one.element_size(), name
    reached, first = 0, ""
    for start, end, name in sorted(spans.values()):
        if start < reached and any(tensors[one].requires_grad or one in changing for one in (first, name)):
            raise ModelError(
                f"{first} and {name} share memory, and the workers' copies would not.\n"
                "To tie them, use one Parameter in both places. Otherwise, clone one."
            )
        reached, first = max((reached, first), (end, name))


def _untrained(model: TorchModel) -> dict[str, torch.Tensor]:
    """Frozen parameters and buffers, also those that are not saved."""
    own = model.tensors()
    ids = set(map(id, own.values()))
    own |= {name: one for name, one in model.module.named_buffers() if id(one) not in ids}
    return {name: one for name, one in own.items() if one.layout == torch.strided and not one.requires_grad}


def _extra_state(model: TorchModel) -> dict[str, bytes]:
    found = {}
    for name, value in model.module.state_dict().items():
        if name.endswith(EXTRA_STATE):
            torch.save(value, file := io.BytesIO())
            found[name] = file.getvalue()
    return found


def _same(one: torch.Tensor, other: torch.Tensor, within: float = 0.0) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other.to(one.dtype), 0, within, equal_nan=True)
