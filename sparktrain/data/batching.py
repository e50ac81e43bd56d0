"""What a model's signature asks of its batches: one size, one length, or the rows in their order."""

from sparktrain.advice import Argument, marked
from sparktrain.data.signature import Signature
from sparktrain.errors import SettingError
from sparktrain.settings import Schedule


def needs_one_length(signature: Signature) -> bool:
    """Whether the zeros that fill up a batch's shorter rows change the model's results."""
    return signature.padding in ("changes steps", "changes rows")


def check_schedule(signature: Signature, schedule: Schedule) -> None:
    if signature.batch_size not in (None, schedule.batch_size):
        raise SettingError(
            f"The model takes only batches of {signature.batch_size} rows, and ",
            Argument("batch_size"),
            f" is {schedule.batch_size}. Pass ",
            Argument(f"batch_size={signature.batch_size}"),
            ".",
        )
    if signature.stateful and schedule.shuffle:
        raise SettingError(_needs_order(signature), *marked("\nPass `shuffle=False`."))


def check_partitioning(signature: Signature, schedule: Schedule, *, shuffled: bool, random_split: bool) -> None:
    """`shuffled`: rows go to several workers at random. `random_split`: validation takes its rows at random."""
    if not (signature.batch_size or signature.stateful):
        return
    if signature.stateful:
        need = _needs_order(signature)
    elif signature.batch_size == 1:
        return check_schedule(signature, schedule)
    else:
        need = f"The model takes only batches of {signature.batch_size} rows, so each worker needs whole batches."
    if shuffled:
        unshuffled = marked(" and `shuffle=False`") if signature.stateful and schedule.shuffle else ()
        raise SettingError(
            need,
            *marked("\nPass `repartition=False`"),
            *unshuffled,
            ", so that each worker trains one stretch of the rows.",
        )
    if random_split:
        raise SettingError(
            need, *marked("\n`validation_split` takes rows at random, so pass `validation_data` instead.")
        )
    check_schedule(signature, schedule)


def _needs_order(signature: Signature) -> str:
    return (
        f"The stateful layer {signature.stateful!r} carries its state from batch to batch, so rows must stay in order."
    )
