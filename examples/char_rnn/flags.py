"""The flags of train.py, and what they mean beside a run that is already saved."""

import argparse
from dataclasses import replace
from pathlib import Path

import reading
from command import positive
from saves import Config

from sparktrain import SparkTrainError

LEARNING_RATE = 0.005
SHAPE = ("model", "rnn_size", "num_layers", "seq_length")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a character-level language model.", allow_abbrev=False)
    add, usual = parser.add_argument, "(default: %(default)s)"
    add("--data_dir", type=Path, default=reading.DEFAULT_DIR, help=f"holds input.txt, or the splitter's parts {usual}")
    add("--save_dir", type=Path, help="(default: the folder of --init_from, or else save)")
    add("--log_dir", type=Path, default="logs", help=f"for TensorBoard {usual}")
    add("--init_from", type=Path, help="a save folder to go on from")
    add("--model", choices=["lstm", "gru", "rnn"], help=f"(default: {Config.model})")
    add("--rnn_size", type=positive, help=f"units in a layer (default: {Config.rnn_size})")
    add("--num_layers", type=positive, help=f"(default: {Config.num_layers})")
    add("--seq_length", type=positive, help=f"characters in a row (default: {Config.seq_length})")
    add("--num_epochs", type=positive, help=f"in all, with those of --init_from (default: {Config.num_epochs})")
    add("--batch_size", type=positive, default=32, help=f"rows in a step, of each worker {usual}")
    add("--learning_rate", type=float, help=f"(default: {LEARNING_RATE}, or that of --init_from)")
    add("--seed", type=positive, help="(default: random)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--spark", action="store_true", help="train through SparkModel")
    mode.add_argument("--distributed", action="store_true", help="be the ps or a worker, without Spark")
    add("--num_workers", type=positive, default=2, help=f"with --spark {usual}")
    add("--ps_hosts", type=_hosts, metavar="HOST:PORT", help="where the ps listens")
    add("--worker_hosts", type=_hosts, metavar="HOST:PORT,...", help="one entry for each worker")
    add("--job_name", choices=["ps", "worker"])
    add("--task_index", type=int, default=0, help=f"which of --worker_hosts this is {usual}")
    add("--bind_host", help="for a ps that must listen on another address than the one in --ps_hosts")
    options = parser.parse_args(arguments)

    cluster = [options.ps_hosts, options.worker_hosts, options.job_name]
    if not (all(cluster) if options.distributed else not any(cluster)):
        parser.error("--distributed, --ps_hosts, --worker_hosts and --job_name go together")
    if options.distributed:
        if len(options.ps_hosts) > 1:
            parser.error(f"--ps_hosts has {len(options.ps_hosts)} entries, but one ps holds all weights: give one")
        count = 1 if options.job_name == "ps" else len(options.worker_hosts)
        if not 0 <= options.task_index < count:
            parser.error(f"--task_index of a {options.job_name} must be from 0 to {count - 1}")
    if options.learning_rate is not None and not 0 < options.learning_rate < float("inf"):
        parser.error("--learning_rate must be above 0")
    options.save_dir = options.save_dir or options.init_from or Path("save")
    return options


def config_for(options: argparse.Namespace, vocabulary: list[str]) -> Config:
    """Every node comes to the same one, whether or not the ps has started."""
    given = {name: value for name in SHAPE if (value := getattr(options, name))}
    if options.init_from:
        saved = Config.read(options.init_from)
        config = replace(saved, vocabulary=vocabulary, first_epoch=None, **given)
        _require_same(config, saved, options.init_from, "Train it on with the same text and model.")
        if saved.epochs_done >= saved.num_epochs and not options.num_epochs:
            config.num_epochs = saved.epochs_done + Config.num_epochs
    else:
        config = Config(vocabulary, **given)
    config.num_epochs = options.num_epochs or config.num_epochs
    if options.distributed:
        config.first_epoch = config.epochs_done
        if earlier := distributed_run(options.save_dir):  # The same command goes on with it.
            if options.job_name == "ps":  # For a worker, it is the ps that counts.
                _require_same(config, earlier, options.save_dir, "Give another --save_dir to start afresh.")
            config.first_epoch, config.epochs_done = earlier.first_epoch, earlier.epochs_done
    return config


def distributed_run(folder: Path) -> Config | None:
    found = Config.read(folder) if (folder / "config.json").exists() else None
    return found if found and found.first_epoch is not None else None


def _require_same(config: Config, saved: Config, folder: Path, remedy: str) -> None:
    if config.vocabulary != saved.vocabulary:
        odd = "".join(sorted(set(config.vocabulary) ^ set(saved.vocabulary)))[:20]
        raise SparkTrainError(f"The run in {folder} has another vocabulary: only one of the two has {odd!r}. {remedy}")
    for name in SHAPE:
        if (here := getattr(config, name)) != (there := getattr(saved, name)):
            raise SparkTrainError(f"The run in {folder} has --{name} {there}, not {here}. {remedy}")


def _hosts(text: str) -> list[str]:
    return [host.strip() for host in text.split(",") if host.strip()]
