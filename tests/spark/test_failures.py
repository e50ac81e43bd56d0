"""What is left of a failed job's error by the time that the user reads it."""

import pickle
import traceback

import pytest
from py4j.protocol import Py4JError

from sparktrain import advice
from sparktrain.data import records
from sparktrain.errors import ClusterError, DataError, DeviceError, StorageError
from sparktrain.spark import failures

FRAMES = "\tat org.apache.spark.rdd.RDD.iterator(RDD.scala:338)\n" * 80


def aborted(reason):
    return Py4JError(
        "An error occurred while calling o42.collectToPython.\n"
        f": org.apache.spark.SparkException: Job aborted due to stage failure: Lost task 0.3: {reason}\n{FRAMES}"
    )


def through_spark(error):
    try:
        with failures.reported():
            raise error
    except failures.TaskFailure:
        return failures.translate(aborted(f"org.apache.spark.api.python.PythonException: {traceback.format_exc()}"))


def test_our_own_error_keeps_its_type_and_words():
    message = 'No "GPU" {here}.\nSet ünicode.'
    error = through_spark(DeviceError(message))
    assert (type(error), str(error)) == (DeviceError, message)
    assert "in through_spark" in str(error.__cause__)
    assert "org.apache" not in str(error.__cause__)


def test_an_errors_fields_reach_the_driver():
    sent = DataError("Column 'x' holds NaN. Pass ", records.SKIP, ".", column="Column 'x'", fault=records.NAN)
    for error in (through_spark(sent), pickle.loads(pickle.dumps(sent))):
        assert (str(error), error.column, error.fault) == (str(sent), "Column 'x'", records.NAN)
        assert advice.arguments_in(error) == [records.SKIP]


def test_a_long_foreign_error_is_cut_to_its_start_and_end():
    error = through_spark(ValueError("\x1b[1mfirst\x1b[0m\n" + "filler\n" * 500 + "last"))
    assert isinstance(error, ClusterError)
    assert str(error).endswith("failed with ValueError: first filler ... filler last")


def test_a_missing_module_says_how_to_ship_it():
    error = through_spark(ModuleNotFoundError("No module named 'shop'", name="shop"))
    assert all(words in str(error) for words in ("has no shop", "--archives", "--py-files"))


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Traceback:\nModuleNotFoundError: No module named 'pyarrow.lib'", "has no pyarrow.\nInstall it"),
        ("[PACKAGE_NOT_INSTALLED] Pandas >= 2.2.0 must be installed", "has no pandas"),
        ("[PYTHON_VERSION_MISMATCH] Python in worker has different version", "different versions of Python"),
        ("Python worker exited unexpectedly (crashed)", "spark.executor.memoryOverhead"),
        ("ExecutorLostFailure (executor 1 exited)", "spark.executor.memoryOverhead"),
        ("java.lang.OutOfMemoryError: Java heap space", "spark.driver.memory"),
        ('Traceback (most recent call last):\n  File "job.py"\nKeyError: 3', "The Spark job failed: KeyError: 3"),
        ("java.io.FileNotFoundException: part-0.parquet", "FileNotFoundException: part-0.parquet"),
    ],
)
def test_sparks_own_failures_become_a_few_lines(reason, words):
    with pytest.raises(ClusterError) as caught, failures.translated():
        raise aborted(reason)
    assert words in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3
    assert "RDD.scala" not in "".join(traceback.format_exception(caught.value))


def test_a_full_disk_is_named_with_the_host_of_its_task():
    error = failures.translate(aborted("(TID 7) (10.0.0.2 executor 1): java.io.IOException: No space left on device"))
    assert (type(error), error.__cause__.host) == (StorageError, "10.0.0.2")
    assert "No space left on device.\nGive spark.local.dir more room" in str(error)


def test_an_error_whose_text_went_with_the_jvm_is_still_reported():
    class TextlessError(Py4JError):
        def __str__(self):
            raise ConnectionRefusedError

    assert str(failures.translate(TextlessError())) == "The Spark job failed: TextlessError"
