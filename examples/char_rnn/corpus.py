"""A text as character ids, in consecutive parts; and the rows that a model trains on."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import reading
from command import read_json, replacing, write_json

from sparktrain import SparkTrainError

FORMAT_VERSION = 1
HELD_OUT = 20  # One row in this many is never trained on.
LEAST_CHARACTERS = 100  # In a part.


@dataclass(frozen=True)
class Corpus:
    folder: Path
    vocabulary: list[str]
    sizes: list[int]
    digests: list[str]
    parts: list[np.ndarray] = field(default_factory=list)  # Empty if they are files, of which a machine needs few.

    @classmethod
    def open(cls, folder: Path, count: int) -> "Corpus":
        """What the splitter wrote; or else the folder's input.txt, in `count` parts."""
        if (folder / "vocab.json").exists() and not (folder / "input.txt").exists():
            return cls(folder, **read_json(folder / "vocab.json", FORMAT_VERSION, {"vocabulary", "sizes", "digests"}))
        return cls.split(folder, count)

    @classmethod
    def split(cls, folder: Path, count: int) -> "Corpus":
        text = reading.read(folder)
        if len(text) < count * LEAST_CHARACTERS or len(set(text)) < 2:
            raise SparkTrainError(
                f"{folder / 'input.txt'} is too short: it has {len(text)} characters, of {len(set(text))} kinds, "
                f"and each of {count} parts needs {LEAST_CHARACTERS}, of 2 kinds or more."
            )
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        alphabet = np.unique(points)
        ids = np.searchsorted(alphabet, points).astype(np.min_scalar_type(len(alphabet)))
        parts = np.array_split(ids, count)
        return cls(folder, list(map(chr, alphabet)), list(map(len, parts)), list(map(_digest, parts)), parts)

    def write(self, folder: Path) -> None:
        for number, part in enumerate(self.parts):
            with replacing(folder / f"data-{number}.npy") as staged:
                np.save(staged, part)
        fields = {"vocabulary": self.vocabulary, "sizes": self.sizes, "digests": self.digests}
        write_json(folder / "vocab.json", FORMAT_VERSION, fields)
        for number in itertools.count(len(self.parts)):  # Of an earlier split into more parts.
            if not (stale := folder / f"data-{number}.npy").exists():
                break
            stale.unlink()

    def at_hand(self) -> list[int]:
        return [n for n in range(len(self.sizes)) if self.parts or (self.folder / f"data-{n}.npy").exists()]

    def part(self, number: int) -> np.ndarray:
        if self.parts:
            return self.parts[number]
        path = self.folder / f"data-{number}.npy"
        try:
            ids = np.load(path)
        except (OSError, ValueError, EOFError) as error:
            raise SparkTrainError(f"Cannot read {path} ({error}). Copy it here, or split the text again.") from None
        if _digest(ids) != self.digests[number]:
            raise SparkTrainError(f"{path} does not belong to the vocab.json beside it. Split the text again.")
        return ids

    def rows(self, numbers: Iterable[int], length: int, *, held_out: bool) -> tuple[np.ndarray, np.ndarray]:
        """Of these parts: `length` characters a row, and for each character the next.

        Rows are counted from the start of the whole text, so the same ones are held out however it is split.
        """
        found = [np.zeros((0, length + 1), np.int32)]
        for number in numbers:
            ids, offset = self.part(number), sum(self.sizes[:number])
            starts = np.arange(-offset % length, len(ids) - length, length)
            starts = starts[((offset + starts) // length % HELD_OUT == HELD_OUT // 2) == held_out]
            found.append(ids[starts[:, None] + np.arange(length + 1)].astype(np.int32))
        rows = np.concatenate(found)
        if not (held_out or len(rows)):
            raise SparkTrainError(
                f"The text in {self.folder} is too short for --seq_length {length}: a part has {min(self.sizes)} "
                "characters. Give more text, fewer parts or a lower --seq_length."
            )
        return rows[:, :-1], rows[:, 1:]


def _digest(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.astype("<u4").tobytes()).hexdigest()[:16]
