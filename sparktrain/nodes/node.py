"""`Node`: every process of a run makes the same one, and then serves or works."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparktrain import checks, settings
from sparktrain.model.frameworks import handle_of, keras_model_from
from sparktrain.nodes import follower_node, ps_node, worker_node
from sparktrain.nodes.config import NodeConfig, addresses
from sparktrain.nodes.folder import Folder
from sparktrain.nodes.handshake import handshake_of
from sparktrain.settings import NODE, SERVE, Uri

if TYPE_CHECKING:
    import keras


class Node:
    """One process of a run without Spark. The ps calls `serve` and each worker calls `work`, in any order."""

    @settings.shows(settings.taken_by(NODE))
    def __init__(
        self,
        model: keras.Model | Callable[[], keras.Model],
        *,
        ps: str | Sequence[str],
        num_workers: int,
        save_dir: Uri,
        must_match: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Every process of the run passes the same arguments.

        Args:
            model: a built and compiled Keras model, or a function that returns one
            ps: HOST:PORT of the parameter server, as workers reach it; or a list of several, to slice the weights
            num_workers: how many workers the run has
            save_dir: a local or mounted folder for this run alone. Machines need not share it.
            must_match: anything else that all nodes, and a resumed run, must agree on, such as a vocabulary
        """
        self.model = keras_model_from(model, "Node")
        workers, options = checks.whole("num_workers", num_workers, 1), settings.checked(options, NODE)
        self._servers = addresses(ps)
        schedule, training = settings.schedule(**options), settings.training(**options, num_servers=len(self._servers))
        schedule.require_steps_for(workers)
        handle = handle_of(self.model, keeps_nan=options["handle_invalid"] == "keep")
        handle.require_trainable(training)
        self._config = NodeConfig(
            handle,
            *self._servers[0],
            workers,
            Folder(save_dir),
            training,
            schedule,
            handshake_of(handle, workers, training, schedule, must_match),
            skip=options["handle_invalid"] == "skip",
            verbose=options["verbose"],
            workers_save=not handle.layout().tables,  # No worker ever holds a whole table.
            tls=options["tls"],
        )

    @settings.shows(settings.taken_by(SERVE))
    def serve(
        self, index: int = 0, *, callbacks: Sequence[keras.callbacks.Callback] | None = (), **options: Any
    ) -> keras.callbacks.History | None:
        """Be the ps, from the model's weights or from the newest checkpoint in `save_dir`.

        Returns once every worker has pushed every epoch, and the result is in the model and in `save_dir`.
        With several servers, `index` says which this is. Any but the first only holds a slice, and returns None.
        """
        options = settings.checked(options, SERVE)
        if index := checks.whole("index", index, 0, len(self._servers) - 1):
            follower_node.serve(self._config, index, *self._servers[index], options["bind_host"])
            return None
        config = replace(self._config, training=replace(self._config.training, table_memory=options["table_memory"]))
        hooks = config.model.check_callbacks(callbacks, config.training, options["validation_freq"])
        validation = ps_node.validation(config, options["validation_data"], options["validation_batch_size"])
        return ps_node.serve(config, hooks, validation, options["bind_host"])

    def work(self, index: int, x: Any, y: Any = None, *, sample_weight: Any = None) -> None:
        """Be worker `index`, from 0, and train on these arrays: its own share of the rows.

        Returns once the whole run has finished, with the final weights in the model. If the run ends in any other
        way, it raises.
        """
        index = checks.whole("index", index, 0, self._config.workers - 1)
        if worker_node.work(self._config, index, [x, y, sample_weight]):
            self._config.model.withhold_tables("A worker does not get the trained tables. Load the ps's model.keras.")
