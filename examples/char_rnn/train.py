"""Train a character-level language model: in one process, as a ps and its workers, or on Spark."""

import argparse
import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import command
import flags
import saves
from corpus import Corpus
from saves import Config

import sparktrain

if TYPE_CHECKING:
    import keras

PUSH_BATCHES = 32  # A killed worker loses no more than this.


def main() -> None:
    options = flags.parse()
    corpus = Corpus.open(options.data_dir, len(options.worker_hosts) if options.distributed else 1)
    config = flags.config_for(options, corpus)
    # A ps that was killed after its last epoch has yet to save the model.
    unsaved = options.distributed and not (options.save_dir / "checkpoints" / "finished.json").exists()
    if config.num_epochs <= (config.first_epoch if unsaved else config.epochs_done):
        print(f"{config.epochs_done} epochs are done already. Raise --num_epochs to go on.")
        return
    with ExitStack() as held:
        (as_node if options.distributed else as_driver)(options, corpus, config, held)


def as_driver(options: argparse.Namespace, corpus: Corpus, config: Config, held: ExitStack) -> None:
    x, y = corpus.rows(range(len(corpus.sizes)), config.seq_length, held_out=False)
    model, folder, done = model_for(options, config), options.save_dir, config.epochs_done
    import network

    fit = {"batch_size": options.batch_size, "validation_data": held_out(corpus, config)}
    boards = network.tensorboard(options.log_dir, "spark" if options.spark else "one-process")
    take_over(options, config, held)
    if options.spark:
        spark_model = sparktrain.SparkModel(
            model, num_workers=options.num_workers, frequency=PUSH_BATCHES, seed=options.seed
        )
        callbacks = [network.SaveEpochs(config, folder, done), *boards]
        spark_model.fit(x, y, epochs=config.num_epochs - done, callbacks=callbacks, **fit)
    else:
        callbacks, verbose = [network.SaveOften(config, folder, 0), *boards], 1 if sys.stdout.isatty() else 2
        model.fit(x, y, initial_epoch=done, epochs=config.num_epochs, callbacks=callbacks, verbose=verbose, **fit)
    print(f"Saved the model to {folder / 'model.keras'}")


def as_node(options: argparse.Namespace, corpus: Corpus, config: Config, held: ExitStack) -> None:
    workers, index, parts = len(options.worker_hosts), options.task_index, len(corpus.sizes)
    if parts < workers:
        raise sparktrain.SparkTrainError(
            f"{options.data_dir} has {parts} parts for {workers} workers. Split with --num_parts {workers}."
        )
    if options.job_name == "worker":
        x, y = corpus.rows(range(index, parts, workers), config.seq_length, held_out=False)
        share_cores([host.rpartition(":")[0] or host for host in options.worker_hosts], index)
    import network

    from sparktrain.nodes import Node

    node = Node(
        model_for(options, config),
        ps=options.ps_hosts,
        num_workers=workers,
        save_dir=options.save_dir,
        epochs=config.num_epochs - config.first_epoch,
        batch_size=options.batch_size,
        frequency=PUSH_BATCHES,
        seed=options.seed,
        must_match={name: getattr(config, name) for name in ("vocabulary", *flags.SHAPE)} | {"data": corpus.digests},
    )
    if options.job_name == "worker":
        take_over(options, config, held)
        node.work(index, x, y)
    elif index:  # A further ps only holds a slice of the weights.
        node.serve(index, bind_host=options.bind_host)
    else:
        validation = held_out(corpus, config)
        take_over(options, config, held)
        count = network.CountEpochs(config, options.save_dir, config.first_epoch)
        callbacks = [count, *network.tensorboard(options.log_dir, "distributed")]
        node.serve(validation_data=validation, callbacks=callbacks, bind_host=options.bind_host)


def model_for(options: argparse.Namespace, config: Config) -> "keras.Model":
    import keras
    import network

    if options.seed:
        keras.utils.set_random_seed(options.seed)
    # Where machines share no folder, a node may have no model file. Its weights then come from the ps's checkpoints.
    folder = options.init_from
    by_checkpoint = (
        options.distributed
        and flags.in_place(options)
        and (options.job_name == "worker" or options.task_index or saves.has_checkpoints(folder))
    )
    if not folder or (by_checkpoint and not (folder / "model.keras").exists()):
        return network.build(config, options.learning_rate or flags.LEARNING_RATE)
    model = saves.load_model(options.init_from)
    if options.learning_rate:
        model.optimizer.learning_rate = options.learning_rate
    return model


def held_out(corpus: Corpus, config: Config) -> tuple | None:
    x, y = corpus.rows(corpus.at_hand(), config.seq_length, held_out=True)
    return (x, y) if len(x) else None


def take_over(options: argparse.Namespace, config: Config, held: ExitStack) -> None:
    """Workers do this too, since one that is elected saves in its folder, which need not be the ps's.

    Any other process keeps the folder to itself until `held` closes.
    """
    is_worker = options.job_name == "worker"
    with saves.locked(folder := options.save_dir), ExitStack() as briefly:
        if not saves.claim(folder, briefly if is_worker else held):
            if is_worker:  # Its ps has the folder.
                return
            raise sparktrain.SparkTrainError(
                f"{folder} is in use by a run that is still going. End that run, or give another --save_dir."
            )
        if not (options.distributed and flags.distributed_run(folder)):
            saves.set_aside(
                folder, ["checkpoints", *([] if flags.in_place(options) else ["model.keras", "config.json"])]
            )
        if not (is_worker and (folder / "checkpoints").exists()):  # There, the ps has the say.
            config.write(folder)


def share_cores(hosts: list[str], index: int) -> None:
    """Workers on one machine would each start a thread for every core, and slow each other down."""
    threads = max(1, len(os.sched_getaffinity(0)) // hosts.count(hosts[index]))
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))
    os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(min(threads, 2)))


if __name__ == "__main__":
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Nodes, and sample.py, may share a GPU.
    command.run(main)
