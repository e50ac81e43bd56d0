"""Write text with a saved model. It may still be in training."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import command
import numpy as np
import reading
import saves

from sparktrain import SparkTrainError

if TYPE_CHECKING:
    import keras


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--save_dir", type=Path, default="save", help="as given to train.py")
    parser.add_argument("-n", type=command.positive, default=500, help="how many characters to add")
    parser.add_argument("--prime", default="", help="the text to go on from")
    parser.add_argument("--temperature", type=float, default=0.8, help="higher is bolder; 0 takes the likeliest")
    parser.add_argument("--seed", type=command.positive, help="for the same text again")
    options = parser.parse_args()
    if not 0 <= options.temperature < math.inf:
        parser.error("--temperature must be 0 or more")

    vocabulary, prime = saves.Config.read(options.save_dir).vocabulary, reading.normalized(options.prime)
    if unknown := "".join(sorted(set(prime) - set(vocabulary))):
        raise SparkTrainError(f"--prime has characters that the training text did not: {unknown!r}.")
    model = saves.load_model(options.save_dir)
    start = [vocabulary.index(one) for one in prime or ("\n" if "\n" in vocabulary else vocabulary[0])]
    ids = continuation(model, start, options.temperature, np.random.default_rng(options.seed))
    sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack the text's script.
    print(prime + "".join(vocabulary[next(ids)] for _ in range(options.n)))


def continuation(model: "keras.Model", start: list[int], temperature: float, rng: np.random.Generator) -> Iterator[int]:
    ids, length = list(start), model.input_shape[1]
    while True:
        ids = ids[-length:]
        # What fills up the row comes later in it, and so cannot change the logits that are used.
        logits = model.predict_on_batch(np.array([ids + [0] * (length - len(ids))], np.int32))[0, len(ids) - 1]
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        ids.append(int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)))))
        yield ids[-1]


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Training may have the GPU's memory.
    command.run(main)
