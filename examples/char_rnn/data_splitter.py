"""Split a text into parts, one for each worker, with one vocabulary for all of them."""

import argparse
from pathlib import Path

import command
import reading
from corpus import Corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=reading.DEFAULT_DIR, help="the folder that holds input.txt")
    parser.add_argument("--num_parts", type=command.positive, default=2, help="one for each worker")
    parser.add_argument("--out_dir", type=Path, default="sharded_data", help="for data-N.npy and vocab.json")
    options = parser.parse_args()

    corpus = Corpus.split(options.data_dir, options.num_parts)
    corpus.write(options.out_dir)
    size, kinds = sum(corpus.sizes), len(corpus.vocabulary)
    print(f"Wrote {size:,} characters, of {kinds} kinds, to {options.out_dir} in {options.num_parts} parts")


if __name__ == "__main__":
    command.run(main)
