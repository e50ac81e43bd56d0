"""The flags of train.py, and what they mean beside a run that is already saved."""

import argparse
from dataclasses import replace
from pathlib import Path

import reading
import saves
from command import positive
from corpus import Corpus
from saves import Config

from sparktrain import SparkTrainError

LEARNING_RATE = 0.005
SHAPE = ("model", "rnn_size", "num_layers", "seq_length")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a character-level language model.", allow_abbrev=False)
    add, usual = parser.add_argument, "(default: %(default)s)"
    add("--data_dir", type=Path, help=f"holds input.txt, or the splitter's parts (default: {reading.DEFAULT_DIR})")
    add("--save_dir", type=Path, help="(default: the folder of --init_from, or else save)")
    add("--log_dir", type=Path, default="logs", help=f"for TensorBoard {usual}")
    add("--init_from", type=Path, help="a save folder to go on from")
    add("--model", choices=["lstm", "gru", "rnn"], help=f"(default: {Config.model})")
    add("--rnn_size", type=positive, help=f"units in a layer (default: {Config.rnn_size})")
    add("--num_layers", type=positive, help=f"(default: {Config.num_layers})")
    add("--seq_length", type=positive, help=f"characters in a row (default: {Config.seq_length})")
    add("--num_epochs", type=positive, help=f"in all, with those of --init_from (default: {Config.num_epochs})")
    add("--batch_size", type=positive, help=f"rows in a step, of each worker (default: {Config.batch_size})")
    add("--learning_rate", type=float, help=f"(default: {LEARNING_RATE}, or that of --init_from)")
    add("--seed", type=positive, help="(default: random)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--spark", action="store_true", help="train through SparkModel")
    mode.add_argument("--distributed", action="store_true", help="be the ps or a worker, without Spark")
    add("--num_workers", type=positive, default=2, help=f"with --spark {usual}")
    add("--ps_hosts", type=_hosts, metavar="HOST:PORT,...", help="where each ps listens")
    add("--worker_hosts", type=_hosts, metavar="HOST:PORT,...", help="one entry for each worker")
    add("--job_name", choices=["ps", "worker"])
    add("--task_index", type=int, default=0, help=f"which of --ps_hosts or --worker_hosts this is {usual}")
    add("--bind_host", help="for a ps that must listen on another address than the one in --ps_hosts")
    options = parser.parse_args(arguments)

    cluster = [options.ps_hosts, options.worker_hosts, options.job_name]
    if not (all(cluster) if options.distributed else not any(cluster)):
        parser.error("--distributed, --ps_hosts, --worker_hosts and --job_name go together")
    if options.distributed:
        count = len(options.ps_hosts if options.job_name == "ps" else options.worker_hosts)
        if not 0 <= options.task_index < count:
            parser.error(f"--task_index of a {options.job_name} must be from 0 to {count - 1}")
    if options.learning_rate is not None and not 0 < options.learning_rate < float("inf"):
        parser.error("--learning_rate must be above 0")
    options.save_dir = options.save_dir or options.init_from or Path("save")
    saved = Config.read(options.init_from) if options.init_from else Config([])
    options.data_dir = options.data_dir or Path(saved.data_dir or reading.DEFAULT_DIR)
    options.batch_size = options.batch_size or saved.batch_size
    return options


def config_for(options: argparse.Namespace, corpus: Corpus) -> Config:
    """Every node comes to the same one, whether or not the ps has started."""
    given = {name: value for name in SHAPE if (value := getattr(options, name))}
    given |= {"batch_size": options.batch_size, "data_dir": str(options.data_dir.resolve()), "digests": corpus.digests}
    if options.init_from:
        saved, origin = Config.read(options.init_from), str(options.init_from.resolve())
        config = replace(saved, vocabulary=corpus.vocabulary, first_epoch=None, origin=origin, **given)
        _require_same(config, saved, options.init_from, "Train it on with the same text and model.")
        # A node that is started again, after its run has finished, must not plan another by itself.
        late = options.distributed and in_place(options) and saved.first_epoch is not None
        if saved.epochs_done >= saved.num_epochs and not (options.num_epochs or late):
            config.num_epochs = saved.epochs_done + Config.num_epochs
    else:
        config = Config(corpus.vocabulary, **given)
    config.num_epochs = options.num_epochs or config.num_epochs
    if options.distributed:
        config.first_epoch, folder = config.epochs_done, options.save_dir
        used = (folder / "model.keras").exists() or saves.has_checkpoints(folder)
        if used and (earlier := distributed_run(folder)):  # The same command goes on with it.
            _require_same_run(options, config, earlier)
            config.first_epoch, config.epochs_done = earlier.first_epoch, earlier.epochs_done
            config.origin = earlier.origin
    return config


def in_place(options: argparse.Namespace) -> bool:
    return bool(options.init_from) and options.init_from.resolve() == options.save_dir.resolve()


def distributed_run(folder: Path) -> Config | None:
    found = Config.read(folder) if (folder / "config.json").exists() else None
    return found if found and found.first_epoch is not None else None


def _require_same_run(options: argparse.Namespace, config: Config, earlier: Config) -> None:
    folder, remedy = options.save_dir, "Give another --save_dir to start afresh."
    _require_same(config, earlier, folder, remedy)
    if earlier.digests not in (None, config.digests):
        raise SparkTrainError(f"The run in {folder} has another text, or another split of it. {remedy}")
    if options.job_name == "ps" and earlier.origin and not (options.init_from or saves.has_checkpoints(folder)):
        raise SparkTrainError(f"The run in {folder} has no checkpoint yet. Give --init_from {earlier.origin} again.")
    if options.init_from and not in_place(options) and config.origin != earlier.origin:
        raise SparkTrainError(f"The run in {folder} did not start from --init_from {options.init_from}. {remedy}")


def _require_same(config: Config, saved: Config, folder: Path, remedy: str) -> None:
    if config.vocabulary != saved.vocabulary:
        odd = "".join(sorted(set(config.vocabulary) ^ set(saved.vocabulary)))[:20]
        raise SparkTrainError(f"The run in {folder} has another vocabulary: only one of the two has {odd!r}. {remedy}")
    for name in SHAPE:
        if (here := getattr(config, name)) != (there := getattr(saved, name)):
            raise SparkTrainError(f"The run in {folder} has --{name} {there}, not {here}. {remedy}")


def _hosts(text: str) -> list[str]:
    return [host.strip() for host in text.split(",") if host.strip()]
