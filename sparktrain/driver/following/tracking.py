"""Under MLflow's autologging, a run logs what Keras's fit would. No fault of the tracker ends or holds up training.

MLflow does this by patching `keras.Model.fit`, which no run calls. It is never imported unless the user has done so.
"""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sparktrain.driver.finishing import export
from sparktrain.framework.handle import ModelHandle
from sparktrain.settings import Schedule, Training

logger = logging.getLogger(__name__)

FLAVORS = ("keras", "tensorflow")


class Tracker:
    """This one logs nothing."""

    def begin(self, params: Mapping[str, Any]) -> None: ...

    def log_params(self, params: Mapping[str, Any]) -> None: ...

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        """`number` counts from 1."""


@contextlib.contextmanager
def autologged(model: ModelHandle, callbacks: Sequence[Any], *, is_saved: bool) -> Iterator[Tracker]:
    """Unless the model `is_saved` elsewhere, one that the tracker does not take is kept on the local disk."""
    if not (flavor := _enabled_flavor(callbacks)):
        yield Tracker()
        return
    tracker, succeeded = _Mlflow(model, flavor), False
    try:
        yield tracker
        succeeded = True
    finally:
        if not tracker.end(succeeded=succeeded) and succeeded and not is_saved:
            logger.warning("MLflow does not have the model. %s", "".join(export.keep(model)))


def params_of(training: Training, schedule: Schedule) -> dict[str, Any]:
    """By the names of `SparkModel`'s arguments. `optimizer_*` are the model's, so the server's gets another."""
    same = ["frequency", "max_staleness", "scale_learning_rate", "schedule_steps", "jit_compile", "compression"]
    return {
        **dataclasses.asdict(schedule),
        "epochs": schedule.keras_params["epochs"],
        "server_optimizer": training.optimizer,
        "mode": "synchronous" if training.synchronous else "asynchronous",
        **{name: getattr(training, name) for name in [*same, "device", "seed"]},
    }


def _enabled_flavor(callbacks: Sequence[Any]) -> str | None:
    if "mlflow.utils.autologging_utils" not in sys.modules:
        return None
    import mlflow
    from mlflow.utils import autologging_utils as autologging

    flavor = next((one for one in FLAVORS if not autologging.autologging_is_disabled(one)), None)
    logs_by_itself = any(type(one).__module__.startswith("mlflow.") for one in callbacks)
    if not flavor or logs_by_itself:
        return None
    return None if autologging.get_autologging_config(flavor, "exclusive") and mlflow.active_run() else flavor


class _Mlflow(Tracker):
    def __init__(self, model: ModelHandle, flavor: str) -> None:
        import mlflow

        self._mlflow, self._model, self._flavor = mlflow, model, flavor
        self._run_id: str | None = None
        self._owns_run = self._begun = self._warned = False
        self._unsent: list[Any] = []  # Metrics that were refused go again with the next.
        self._last_epoch = 0
        self._sender = ThreadPoolExecutor(1)

    def begin(self, params: Mapping[str, Any]) -> None:
        def start() -> None:
            run = self._mlflow.active_run()
            tags = {**(self._option("extra_tags") or {}), "mlflow.autologging": self._flavor}
            self._run_id, self._owns_run = (run or self._mlflow.start_run(tags=tags)).info.run_id, not run

        self._begun = True
        if not self._tried("start a run", start):
            return
        (options, summary), client = self._model.summary(), self._mlflow.MlflowClient
        self.log_params({**params, **{f"optimizer_{name}": value for name, value in options.items()}})
        self._later("log the summary", lambda: client().log_text(self._run_id, summary, "model_summary.txt"))

    def log_params(self, params: Mapping[str, Any]) -> None:
        if not (run_id := self._run_id):
            return
        entities = [self._mlflow.entities.Param(name, str(value)) for name, value in params.items()]
        client = self._mlflow.MlflowClient
        self._later("log the parameters", lambda: client().log_batch(run_id, params=entities, synchronous=True))

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        if not self._run_id or number <= self._last_epoch:  # After a restore, an epoch may close again.
            return
        self._last_epoch, now = number, int(1000 * time.time())
        # Keras's fit logs these under both names.
        again = {f"validation_{name[4:]}": value for name, value in metrics.items() if name.startswith("val_")}
        named = {**metrics, **again}.items()
        self._unsent += [self._mlflow.entities.Metric(name, value, now, number - 1) for name, value in named]
        self._later("log the metrics", self._send)

    def end(self, *, succeeded: bool) -> bool:
        """Returns whether the model is logged, or is not meant to be."""
        self._sender.shutdown(cancel_futures=self._warned)
        wanted, logged = self._begun and self._option("log_models"), False
        if self._run_id:
            self._warned = False
            self._tried("log the metrics", self._send)
            logged = succeeded and wanted and self._tried("log the model", self._log_model)
            if self._owns_run:
                self._tried("end the run", lambda: self._mlflow.end_run("FINISHED" if succeeded else "FAILED"))
        return logged or not wanted

    def _send(self) -> None:
        if some := self._unsent[:]:
            self._mlflow.MlflowClient().log_batch(self._run_id, metrics=some, synchronous=True)
            del self._unsent[: len(some)]

    def _log_model(self) -> None:
        """MLflow shows the model with the metrics of the step that it is logged at."""
        self._model.log_to_mlflow(self._option, max(0, self._last_epoch - 1))

    def _option(self, name: str) -> Any:
        from mlflow.utils.autologging_utils import get_autologging_config

        return get_autologging_config(self._flavor, name)

    def _later(self, what: str, call: Callable[[], Any]) -> None:
        """MLflow repeats a request for minutes before it gives up, and workers may be waiting for the driver."""
        self._sender.submit(self._tried, what, call)

    def _tried(self, what: str, call: Callable[[], Any]) -> bool:
        try:
            call()
        except Exception as error:
            if not self._warned:
                logger.warning("MLflow could not %s: %s", what, " ".join(str(error).split())[:300] or repr(error))
            self._warned = True
            return False
        return True
