"""What the driver tells its server about the embedding tables."""

from __future__ import annotations

import logging

import keras

from sparktrain import optimizers
from sparktrain.embeddings import model as tables
from sparktrain.embeddings.server.store import row_bytes
from sparktrain.embeddings.server.tables import TablePlan, gradient_slots, size_text
from sparktrain.errors import SettingError
from sparktrain.model.serialized import unwrapped
from sparktrain.settings import Training
from sparktrain.state.snapshot import Snapshot

logger = logging.getLogger(__name__)


def plan_for(model: keras.Model, training: Training, start: Snapshot) -> TablePlan:
    """Raises if the model's optimizer cannot train rows, or if those that it starts with are over the cap."""
    tables.require_retraceable(model)
    slots: dict[str, float] = {}
    if isinstance(training.optimizer, optimizers.GradientOptimizer):
        slots = gradient_slots(training.optimizer)
    elif start.layout.trains_tables and (optimizer := getattr(model, "optimizer", None)):
        slots = tables.slots_of(unwrapped(optimizer))
    if any(one.slots and one.slots.keys() != slots.keys() for one in start.tables.values()):
        logger.warning("The checkpoint's tables have the state of another optimizer, so theirs starts afresh.")
    size = sum(len(start.tables[table.key].ids) * row_bytes(table, slots) for table in start.layout.tables)
    if size > training.table_memory:
        raise SettingError(
            f"The tables' rows and their optimizer state already take {size_text(size)}, and table_memory is "
            f"{size_text(training.table_memory)}. Raise it."
        )
    return TablePlan(training.table_memory, slots)
