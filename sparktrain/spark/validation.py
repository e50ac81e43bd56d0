"""What a fit validates on."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from sparktrain import checks, settings
from sparktrain.driver.epoch_hooks import Validate, validator
from sparktrain.errors import SettingError
from sparktrain.model import inputs, tasks
from sparktrain.spark import evaluate
from sparktrain.spark.bundle import ModelBundle, is_distributed
from sparktrain.spark.sources import Source


@dataclass(frozen=True)
class Validation:
    data: Source | None
    share: float
    batch_size: int | None  # None is that of training.

    @classmethod
    def checked(cls, bundle: ModelBundle, data: Any, split: Any, batch_size: Any = None) -> Validation:
        """As in Keras, `data` wins over `split`."""
        share = checks.fraction("validation_split", split)
        batch_size = settings.optional_count("validation_batch_size", batch_size)
        if data is None:
            return cls(None, share, batch_size)
        if is_distributed(data):
            return cls(bundle.source(data), 0.0, batch_size)
        if isinstance(data, tuple | list) and 1 <= len(data) <= 3:
            return cls(bundle.source(*data), 0.0, batch_size)
        raise SettingError(
            "validation_data must be a DataFrame, an RDD of (x, y), or a tuple (x, y) or (x, y, sample_weight), "
            f"not a {type(data).__name__}."
        )

    def prepare(
        self, bundle: ModelBundle, source: Source, seed: int, batch_size: int, undo: ExitStack
    ) -> tuple[Source, Source | None, Validate | None]:
        """The rows that are left to train on, those that a split took from them, and what scores the model."""
        held = self.data
        if self.share:
            source, held = source.split(self.share, seed % 2**31, undo)
        if held is None:
            return source, None, None
        signature = inputs.signature_of(bundle.model, held.samples, bundle.transform)
        rows = evaluate.validation_rows(held, signature, seed, skip=bundle.skip)
        batch_size = signature.batch_size or self.batch_size or batch_size
        validate = validator(
            bundle.model, tasks.feeder_for(bundle.model, signature, bundle.transform), batch_size, rows
        )
        return source, held if self.share else None, validate
