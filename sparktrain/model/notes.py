"""What fits have found out about a model, and how it is fed. It stays with the model, and part goes into its file."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import keras

from sparktrain.data.signature import Padding
from sparktrain.model.keras_private import attributes_of
from sparktrain.protocol.layout import Role

FORMAT_VERSION = 1
COLUMN_ARGUMENTS = ("features_col", "label_col", "sample_weight_col")
_ATTRIBUTE = "_sparktrain_notes"


@dataclass
class Notes:
    columns: dict[str, Any] = field(default_factory=dict)  # Some of COLUMN_ARGUMENTS, as `SparkModel` takes them.
    transform: bool = False  # Whether its rows pass through one.
    lengths: list[int] = field(default_factory=list)  # For each input, the length that its rows are filled up to.
    # The file has none of these:
    roles: dict[int, Role] = field(default_factory=dict)  # By position: weights that training was seen to change.
    padding: Padding | None = None  # What the zeros that fill up its rows were seen to do.
    file_fault: str | None = None  # How a model that is loaded from its file would differ.
    # During a fit under `use_ema=True`: each weight, with its moving average.
    averages: list[tuple[keras.Variable, keras.Variable]] = field(default_factory=list)
    predictions: int = 0  # Calls so far. Each draws other random numbers.

    def to_json(self) -> str:
        stored = {"columns": self.columns, "transform": self.transform, "lengths": self.lengths}
        return json.dumps({"format_version": FORMAT_VERSION, **stored})

    @classmethod
    def from_json(cls, text: bytes) -> Notes:
        """Raises ValueError, LookupError or TypeError for a text that it cannot take."""
        stored = json.loads(text)
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format version {stored['format_version']}, so upgrade sparktrain")
        columns = {name: stored["columns"][name] for name in COLUMN_ARGUMENTS if name in stored["columns"]}
        return cls(columns, bool(stored["transform"]), list(map(int, stored["lengths"])))


def of(model: keras.Model) -> Notes:
    return attributes_of(model).setdefault(_ATTRIBUTE, Notes())


def give(model: keras.Model, notes: Notes) -> None:
    attributes_of(model)[_ATTRIBUTE] = notes
