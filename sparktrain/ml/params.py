"""The Params that the estimator and its model share, each checked as it is set."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasValidationIndicatorCol,
    HasWeightCol,
)

from sparktrain import checks, settings
from sparktrain.errors import SettingError

Converter = Callable[[str, Any], Any]
P = TypeVar("P", bound="KerasParams")


def param(name: str, doc: str, convert: Converter) -> Param:
    return Param(Params._dummy(), name, doc, typeConverter=functools.partial(convert, name))


def optional(convert: Converter) -> Converter:
    return lambda name, value: None if value is None else convert(name, value)


def _whole(least: int, most: int | None = None) -> Converter:
    return lambda name, value: checks.whole(name, checks.as_int(value), least, most)


def _choice(*choices: Any) -> Converter:
    return lambda name, value: checks.one_of(name, value, choices)


def _frequency(name: str, value: Any) -> str | int:
    return (_choice(*settings.FREQUENCIES) if isinstance(value, str) else _whole(1))(name, value)


def _table_memory(name: str, value: Any) -> str | int:
    settings.size(name, value)
    return value


def _host(name: str, value: Any) -> str | None:
    return settings.listen(host=value).host


def _tls(name: str, value: Any) -> bool | list[str]:
    return option if isinstance(option := settings.tls_option(value), bool) else list(map(str, option))


def _port(name: str, value: Any) -> str | int:
    # No range objects: a Param's value is stored as JSON, by CrossValidator too.
    if not isinstance(value, str | int):
        raise checks.refuse(name, value, 'a number, or a range such as "8000-8009"')
    settings.listen(port=value)
    return value


class KerasParams(
    HasFeaturesCol,
    HasLabelCol,
    HasWeightCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasValidationIndicatorCol,
):
    """As with Spark's own models, a fitted model can be asked how it was trained, and sets only how it predicts."""

    handleInvalid = param(
        "handleInvalid",
        "what to do with null, NaN, infinite or misshapen rows: 'error', 'skip' (drop them), or 'keep' (fit drops "
        "them, and transform gives them null outputs)",
        _choice("error", "skip", "keep"),
    )
    outputType = param(
        "outputType",
        "what the Keras model puts out: 'probabilities' or 'logits' of classes, 'values' to be passed on as they "
        "are, or 'auto' to tell from its loss and last activation",
        _choice("auto", "probabilities", "logits", "values"),
    )
    device = param("device", "'auto', 'gpu' (required) or 'cpu'", _choice("auto", "gpu", "cpu"))
    epochs = param("epochs", "passes over all rows (>= 1)", _whole(1))
    batchSize = param("batchSize", "rows in a training batch, on each worker (>= 1)", _whole(1))
    stepsPerEpoch = param(
        "stepsPerEpoch", "batches of all workers in an epoch (>= 1), or None for one pass", optional(_whole(1))
    )
    earlyStoppingPatience = param(
        "earlyStoppingPatience",
        "stop after this many epochs with no better val_loss (>= 0), and restore the best weights; or None",
        optional(_whole(0)),
    )
    numWorkers = param("numWorkers", "training tasks (>= 1), or None for as many as are useful", optional(_whole(1)))
    optimizer = param(
        "optimizer",
        f"the server's optimizer: {', '.join(map(repr, settings.OPTIMIZERS))}. The model's own runs on the workers",
        _choice(*settings.OPTIMIZERS),
    )
    mode = param("mode", "'asynchronous' or 'synchronous'", _choice("asynchronous", "synchronous"))
    frequency = param("frequency", "when a worker pushes: 'auto', 'epoch', 'batch', or a number of batches", _frequency)
    scaleLearningRate = param(
        "scaleLearningRate",
        "whether to raise the workers' learning rate with their number: 'auto', True or False",
        _choice("auto", True, False),
    )
    scheduleSteps = param(
        "scheduleSteps",
        "whose steps a learning-rate schedule counts: those of the whole 'run', those of one 'worker', or 'auto' to "
        "tell from where the schedule ends",
        _choice(*settings.SCHEDULE_STEPS),
    )
    compression = param(
        "compression",
        "how pushes and pulls travel: 'int8', None for float32, or 'auto' for whichever is faster",
        _choice(*settings.COMPRESSIONS),
    )
    tableMemory = param("tableMemory", "the server's cap for ServerEmbedding tables, such as '16g'", _table_memory)
    host = param("host", "where workers reach the weight server, or None for Spark's driver host", optional(_host))
    port = param("port", "the weight server's port, a range such as '8000-8009', or None for any", optional(_port))
    tls = param("tls", "True to encrypt the weight server's traffic, or [certfile, keyfile] to use one's own", _tls)
    seed = param("seed", "fixes the shuffles and dropout; None is random", optional(_whole(0, 2**63 - 1)))
    verbose = param("verbose", "whether fit shows its progress", _choice(True, False))

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            handleInvalid="error",
            outputType="auto",
            device="auto",
            epochs=1,
            batchSize=32,
            stepsPerEpoch=None,
            earlyStoppingPatience=None,
            numWorkers=None,
            optimizer="adam",
            mode="asynchronous",
            frequency="auto",
            scaleLearningRate="auto",
            scheduleSteps="auto",
            compression="auto",
            tableMemory="4g",
            host=None,
            port=None,
            tls=False,
            seed=None,
            verbose=False,
        )

    def _assign(self: P, values: Mapping[str, Any]) -> P:
        """Like `_set`, but None means the default, and a name that is no Param is an error of ours."""
        for name, value in values.items():
            if not self.hasParam(name):
                names = [known.name for known in self.params]
                raise SettingError(f"{type(self).__name__} has no Param {name!r}.{checks.nearest(name, names)}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def setFeaturesCol(self: P, value: str) -> P:
        return self._assign({"featuresCol": value})

    def setPredictionCol(self: P, value: str) -> P:
        return self._assign({"predictionCol": value})

    def setProbabilityCol(self: P, value: str) -> P:
        return self._assign({"probabilityCol": value})

    def setRawPredictionCol(self: P, value: str) -> P:
        return self._assign({"rawPredictionCol": value})

    def setHandleInvalid(self: P, value: str) -> P:
        return self._assign({"handleInvalid": value})

    def setOutputType(self: P, value: str) -> P:
        return self._assign({"outputType": value})

    def setDevice(self: P, value: str) -> P:
        return self._assign({"device": value})

    def getHandleInvalid(self) -> str:
        return self.getOrDefault(self.handleInvalid)

    def getOutputType(self) -> str:
        return self.getOrDefault(self.outputType)

    def getDevice(self) -> str:
        return self.getOrDefault(self.device)

    def getEpochs(self) -> int:
        return self.getOrDefault(self.epochs)

    def getBatchSize(self) -> int:
        return self.getOrDefault(self.batchSize)

    def getStepsPerEpoch(self) -> int | None:
        return self.getOrDefault(self.stepsPerEpoch)

    def getEarlyStoppingPatience(self) -> int | None:
        return self.getOrDefault(self.earlyStoppingPatience)

    def getNumWorkers(self) -> int | None:
        return self.getOrDefault(self.numWorkers)

    def getOptimizer(self) -> str:
        return self.getOrDefault(self.optimizer)

    def getMode(self) -> str:
        return self.getOrDefault(self.mode)

    def getFrequency(self) -> str | int:
        return self.getOrDefault(self.frequency)

    def getScaleLearningRate(self) -> bool | str:
        return self.getOrDefault(self.scaleLearningRate)

    def getScheduleSteps(self) -> str:
        return self.getOrDefault(self.scheduleSteps)

    def getCompression(self) -> str | None:
        return self.getOrDefault(self.compression)

    def getTableMemory(self) -> str | int:
        return self.getOrDefault(self.tableMemory)

    def getHost(self) -> str | None:
        return self.getOrDefault(self.host)

    def getPort(self) -> int | str | None:
        return self.getOrDefault(self.port)

    def getTls(self) -> bool | list[str]:
        return self.getOrDefault(self.tls)

    def getSeed(self) -> int | None:
        return self.getOrDefault(self.seed)

    def getVerbose(self) -> bool:
        return self.getOrDefault(self.verbose)
