"""The failures that a user can cause or meet. Each message names the cause and the remedy."""


class SparkTrainError(Exception):
    """The base of every error that sparktrain raises on purpose.

    The message is its `parts`, joined. A part that is an `advice.Argument` can be spelled as a flag or a Param.
    An error about values in the data also has their `column`, as the message names it, and the kind of `fault`.
    """

    def __init__(self, *parts: object, column: str | None = None, fault: str | None = None) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts, self.column, self.fault = parts, column, fault


class SettingError(SparkTrainError, ValueError):
    """An argument has a value that cannot work."""


class ModelError(SparkTrainError):
    """The model cannot be trained, sent to the executors or loaded as it is, or is too large for the driver."""


class DataError(SparkTrainError):
    """The rows are missing, invalid, or do not fit the model."""


class ClusterError(SparkTrainError):
    """The workers cannot run: a missing package, no executor, tasks that keep failing, a node that never comes."""


class DeviceError(ClusterError):
    """A worker cannot use the device that it should train on."""


class ServerError(SparkTrainError):
    """The weight server cannot start, cannot be reached or keeps dying, or its embedding tables are full."""


class DivergenceError(SparkTrainError):
    """Training keeps turning non-finite, and rolling back did not help; or the merge has spoiled the model."""


class StorageError(SparkTrainError):
    """A file cannot be read or written."""


class CheckpointError(StorageError):
    """The checkpoints are damaged, belong to another model or to other rows, or are in use by another run.

    The first of its `parts` says what is wrong. Any others are a remedy in `SparkModel`'s arguments.
    """
