"""`Node`: every process of a run makes the same one, and then serves or works."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from sparktrain import checks, settings
from sparktrain.driver.callbacks import Callbacks
from sparktrain.embeddings import model as tables
from sparktrain.model import adapting, builders, support
from sparktrain.nodes import ps_node, worker_node
from sparktrain.nodes.config import NodeConfig, host_and_port
from sparktrain.nodes.folder import Folder
from sparktrain.nodes.handshake import handshake_of
from sparktrain.optimizers import Optimizer


class Node:
    """One process of a run without Spark. The ps calls `serve` and each worker calls `work`, in any order.

    docs/nodes.md describes each argument. `optimizer` is the server's; the model's own runs on the workers.
    """

    def __init__(
        self,
        model: keras.Model | Callable[[], keras.Model],
        *,
        ps: str,
        num_workers: int,
        save_dir: str | os.PathLike[str],
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        must_match: Mapping[str, Any] | None = None,
        optimizer: str | Optimizer = "adam",
        mode: str = "asynchronous",
        frequency: str | int = "auto",
        max_staleness: int | None = None,
        scale_learning_rate: bool | str = "auto",
        schedule_steps: str = "auto",
        seed: int | None = None,
        handle_invalid: str = "error",
        jit_compile: bool | str = "auto",
        compression: str | None = "auto",
        tls: bool | tuple[str | os.PathLike[str], str | os.PathLike[str]] = False,
        verbose: int | str = "auto",
    ) -> None:
        self.model = model = builders.model_from(model, "Node")
        workers = checks.whole("num_workers", num_workers, 1)
        schedule = settings.schedule(
            epochs=epochs, batch_size=batch_size, shuffle=shuffle, steps_per_epoch=steps_per_epoch
        )
        schedule.require_steps_for(workers)
        training = settings.training(
            optimizer=optimizer,
            mode=mode,
            frequency=frequency,
            max_staleness=max_staleness,
            scale_learning_rate=scale_learning_rate,
            schedule_steps=schedule_steps,
            jit_compile=jit_compile,
            compression=compression,
            seed=seed,
        )
        support.require_trainable(model, training)
        adapting.require_adapted(model)
        self._config = NodeConfig(
            model,
            *host_and_port(ps),
            workers,
            Folder(save_dir),
            training,
            schedule,
            handshake_of(model, workers, training, schedule, must_match),
            skip=checks.one_of("handle_invalid", handle_invalid, settings.HANDLE_INVALID) == "skip",
            keeps_nan=handle_invalid == "keep",
            verbose=settings.verbose(verbose),
            workers_save=not tables.layers_of(model),  # No worker ever holds a whole table.
            tls=settings.tls_option(tls),
        )

    def serve(
        self,
        *,
        validation_data: Sequence[Any] | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = (),
        bind_host: str | None = None,
        table_memory: str | int = "4g",
        validation_freq: int | Collection[int] = 1,
        validation_batch_size: int | None = None,
    ) -> keras.callbacks.History:
        """Be the ps, from the model's weights or from the newest checkpoint in `save_dir`.

        Returns once every worker has pushed every epoch, and the result is in the model and in `save_dir`.
        """
        training = replace(self._config.training, table_memory=settings.size("table_memory", table_memory))
        config, hooks = (
            replace(self._config, training=training),
            Callbacks.checked(callbacks, self.model, training, validation_freq),
        )
        batch_size = settings.optional_count("validation_batch_size", validation_batch_size)
        return ps_node.serve(config, hooks, ps_node.validation(config, validation_data, batch_size), bind_host)

    def work(self, index: int, x: Any, y: Any = None, *, sample_weight: Any = None) -> None:
        """Be worker `index`, from 0, and train on these arrays: its own share of the rows.

        Returns once the whole run has finished, with the final weights in the model. If the run ends in any other
        way, it raises.
        """
        index = checks.whole("index", index, 0, self._config.workers - 1)
        if worker_node.work(self._config, index, [x, y, sample_weight]):
            tables.withhold(self._config.model, "A worker does not get the trained tables. Load the ps's model.keras.")
