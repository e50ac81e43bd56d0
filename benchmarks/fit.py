"""Cold fits of Fashion-MNIST from Parquet on real Spark, beside Keras, Elephas and TorchDistributor. Medians of seeds.

python -m benchmarks.fit --workers 2 --epochs 20
python -m benchmarks.fit --epochs 10 --contenders torch-distributor sparktrain sparktrain-torch
python -m benchmarks.fit --workers 8 --epochs 10 --contenders keras-xla sparktrain sparktrain-every-16
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks import elephas_env
from examples.fashion_mnist import load_data

WITH_TORCH = str(Path(__file__).parents[1] / ".local/torch/bin/python")  # scripts/test makes it.
CONTENDERS = {
    "keras": {"contender": "keras"},
    "keras-xla": {"contender": "keras", "tuned": True},  # With jit_compile and 32 steps per call.
    "elephas": {"contender": "elephas"},
    "sparktrain": {"contender": "sparktrain", "options": {}},
    "torch-distributor": {"contender": "torch_distributor"},
    "sparktrain-torch": {"contender": "torch_model"},
    "sparktrain-no-xla": {"contender": "sparktrain", "options": {"jit_compile": False}},
    "sparktrain-every-16": {"contender": "sparktrain", "options": {"frequency": 16}},
}


def write_parquet(folder: Path, copies: int = 1, files: int = 4) -> None:
    x, y = load_data()[0]
    for copy in range(copies):
        for number, rows in enumerate(np.array_split(np.arange(len(x)), files)):
            features = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32) * 784, x[rows].reshape(-1))
            table = pa.table({"features": features, "label": y[rows]})
            pyarrow.parquet.write_table(table, folder / f"part-{copy}-{number}.parquet")


def run(name: str, **job) -> dict:
    python = elephas_env.python() if name == "elephas" else WITH_TORCH if "torch" in name else sys.executable
    argument = json.dumps({**CONTENDERS[name], **job, "started": time.time()})
    done = subprocess.run(
        [python, "-m", "benchmarks.contenders", argument], capture_output=True, text=True, timeout=1800
    )
    if "RESULT " not in done.stdout:
        sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.rpartition("RESULT ")[2].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--files", type=int, default=4, help="that the table is written to")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=["keras", "keras-xla", "elephas", "sparktrain"]
    )
    options = parser.parse_args()

    results = {name: [] for name in options.contenders}
    with tempfile.TemporaryDirectory() as folder:
        write_parquet(Path(folder), files=options.files)
        for seed in range(options.seeds):  # Contenders take turns, so that a slow minute hits them alike.
            for name, runs in results.items():
                runs.append(run(name, path=folder, epochs=options.epochs, workers=options.workers, seed=seed))
                print(f"seed {seed} {_line(name, runs[-1])} {runs[-1]['facts'] or ''}", flush=True)

    print(f"\n{options.workers} workers, {options.epochs} epochs, median of {options.seeds}")
    medians = {}
    for name, runs in results.items():
        medians[name] = {key: statistics.median(one[key] for one in runs) for key in ("process", "call", "accuracy")}
        print(_line(name, medians[name]))
    for name, other in itertools.product(medians, repeat=2):
        if name.startswith("sparktrain") and not other.startswith("sparktrain"):
            ours, theirs = medians[name], medians[other]
            points = ours["accuracy"] - theirs["accuracy"]
            print(
                f"{name} against {other}: {theirs['process'] / ours['process']:.2f}x the speed for the process, "
                f"{theirs['call'] / ours['call']:.2f}x for the call; {points:+.2f} points"
            )


def _line(name: str, result: dict) -> str:
    return f"{name:20} process {result['process']:6.1f} s, call {result['call']:6.1f} s, {result['accuracy']:6.2f}%"


if __name__ == "__main__":
    main()
