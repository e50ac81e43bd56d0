"""A save folder: model.keras, and config.json with what it takes to sample from that or to train it on."""

import itertools
import warnings
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from command import read_json, replacing, write_json

from sparktrain import SparkTrainError

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 1


@dataclass
class Config:
    vocabulary: list[str]
    model: str = "lstm"
    rnn_size: int = 128
    num_layers: int = 2
    seq_length: int = 50
    num_epochs: int = 4  # In all.
    epochs_done: int = 0
    first_epoch: int | None = None  # If a ps keeps its checkpoints here: the epochs done before those began.

    @classmethod
    def read(cls, folder: Path) -> "Config":
        if not (folder / "config.json").is_file():
            raise SparkTrainError(f"There is no saved run in {folder}. Give the --save_dir of train.py, or of its ps.")
        return cls(**read_json(folder / "config.json", FORMAT_VERSION, {one.name for one in fields(cls)}))

    def write(self, folder: Path) -> None:
        write_json(folder / "config.json", FORMAT_VERSION, asdict(self))


def load_model(folder: Path) -> "keras.Model":
    if not (path := folder / "model.keras").is_file():
        raise SparkTrainError(f"There is no {path} yet. It appears within a minute of the start of training.")
    import keras

    try:
        with warnings.catch_warnings():  # After distributed training, the file rightly has no optimizer state.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            return keras.saving.load_model(path)
    except Exception as error:
        raise SparkTrainError(f"Keras cannot load {path}: {str(error)[:200]}") from error


def save_model(model: "keras.Model", folder: Path) -> None:
    with replacing(folder / "model.keras") as staged:
        model.save(staged)


def set_aside(folder: Path, names: list[str]) -> None:
    """A new run deletes nothing of an earlier one."""
    if present := [name for name in names if (folder / name).exists()]:
        aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
        aside.mkdir()
        for name in present:
            (folder / name).rename(aside / name)
        print(f"Moved {', '.join(present)} of an earlier run to {aside}", flush=True)
