"""A save folder: model.keras, and config.json with what it takes to sample from that or to train it on."""

import contextlib
import fcntl
import itertools
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from command import read_json, replacing, write_json

from sparktrain import SparkTrainError

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 2
SINCE_2 = {"batch_size", "data_dir", "digests", "origin"}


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
    batch_size: int = 32
    data_dir: str | None = None
    digests: list[str] | None = None  # Of the text's parts.
    origin: str | None = None  # The folder that it was started from.

    @classmethod
    def read(cls, folder: Path) -> "Config":
        if not (folder / "config.json").is_file():
            raise SparkTrainError(f"There is no saved run in {folder}. Give the --save_dir of train.py, or of its ps.")
        names = {one.name for one in fields(cls)} - SINCE_2
        return cls(**read_json(folder / "config.json", FORMAT_VERSION, names, SINCE_2))

    def write(self, folder: Path) -> None:
        write_json(folder / "config.json", FORMAT_VERSION, asdict(self))


def load_model(folder: Path) -> "keras.Model":
    if not (path := folder / "model.keras").is_file():
        raise SparkTrainError(
            f"There is no {path}. Training writes it within a minute of its start: with --distributed, in the "
            "--save_dir of the elected worker, and at the end in that of the ps."
        )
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


def has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/checkpoint-*"))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Nodes that share the folder start at the same moment."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network disks cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def claim(folder: Path, held: contextlib.ExitStack) -> bool:
    """Whether no other process is running a run in the folder. If so, it is this one's until `held` closes.

    The claim is a lock on a file, so it ends with a process that crashes.
    """
    file = held.enter_context((folder / ".lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network disks have no locks.
    return True


def set_aside(folder: Path, names: list[str]) -> None:
    """A new run deletes nothing of an earlier one."""
    if present := [name for name in names if (folder / name).exists()]:
        aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
        aside.mkdir()
        for name in present:
            (folder / name).rename(aside / name)
        print(f"Moved {', '.join(present)} of an earlier run to {aside}", flush=True)
