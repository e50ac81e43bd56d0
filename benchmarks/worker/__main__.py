"""Check the worker on this machine's GPU: its device, its result, mixed precision, two workers, and throughput.

    python -m benchmarks.worker

It needs Keras and one back end, and no Spark, Java or network. Without a GPU it runs on the CPU, and says so.
"""

import argparse
import importlib.util
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from benchmarks.worker import cases, servers
from benchmarks.worker.checks import LEAST_THROUGHPUT, Checks
from benchmarks.worker.workers import Job
from sparktrain.errors import SparkTrainError

CHECKS = ("right_device", "same_result", "mixed_precision", "two_workers", "throughput")


def parse() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("it must be at least 1")
        return int(text)

    installed = [name for name, (framework, _) in cases.CASES.items() if importlib.util.find_spec(framework)]
    preferred = [name for name in installed if cases.CASES[name][0] == os.environ.get("KERAS_BACKEND")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--case", choices=installed, help="by default KERAS_BACKEND's, or else the first that is installed")
    add("--device", choices=["auto", "gpu", "cpu"], default="auto")
    add("--model", choices=list(cases.SHAPES), help="by default cnn on a GPU, and mlp on a CPU")
    add("--rows", type=count, default=60_000, help="of a timed epoch")
    add("--batch-size", type=count, default=64)
    add("--epochs", type=count, default=5, help="timed ones, after one that compiles")
    add("--only", choices=CHECKS, nargs="+", default=CHECKS)
    options = parser.parse_args()
    if not installed:
        parser.error("none of JAX, PyTorch and TensorFlow is installed")
    options.case = options.case or (preferred or installed)[0]
    return options


def run(options: argparse.Namespace, processes: list[ProcessPoolExecutor]) -> bool:
    job = Job(options.case, options.model or "", options.rows, options.batch_size, options.epochs)
    checks, failed = Checks(processes, job, options.device), []
    # From here on, this process must take no GPU if it imports a framework.
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu", KERAS_BACKEND=cases.CASES[options.case][0])
    print(f"{options.case}, {checks.job.model}, on {checks.device}")
    if missing := servers.missing():
        print(f"Without {', '.join(missing)}, the server's state is reached through a Unix socket, and not by HTTP.")
    for name in options.only:
        try:
            passed, seen = getattr(checks, name)()
        except Exception as error:  # The other checks may still tell something.
            traceback.print_exc()
            passed, seen = False, f"{type(error).__name__}: {error}".partition("\n")[0]
        failed += [name] if passed is False else []
        print(f"{'-' if passed is None else 'ok' if passed else 'FAILED':7}{name:17}{seen}", flush=True)
    if checks.device == "cpu":
        print(f"This ran on the CPU, and says nothing of a GPU. There, throughput must reach {LEAST_THROUGHPUT:.0%}.")
    return not failed


def main() -> None:
    options, spawning = parse(), multiprocessing.get_context("spawn")
    try:
        sys.exit(0 if run(options, [ProcessPoolExecutor(1, spawning) for _ in range(2)]) else 1)
    except SparkTrainError as error:
        sys.exit(str(error))
    finally:
        for process in multiprocessing.active_children():  # One may be waiting for another that has failed.
            process.kill()


if __name__ == "__main__":
    main()
