import subprocess
import sys

import pytest

from tests.support.server import TOKEN, serving
from tests.support.tables import with_tables

HEAVY = {"keras", "tensorflow", "jax", "torch", "pyspark", "py4j", "pyarrow", "pandas"}


def loaded_by(modules):
    script = f"import sys, {modules}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_package_loads_nothing_heavy():
    assert loaded_by("sparktrain") & {*HEAVY, "numpy", "flask", "sparktrain"} == {"sparktrain"}


def test_the_server_its_client_and_the_command_line_load_no_keras_or_spark():
    modules = "sparktrain.server.__main__, sparktrain.server.app, sparktrain.protocol.client, sparktrain.cli"
    assert loaded_by(modules) & {*HEAVY, "ml_dtypes", "flask"} == {"flask"}


@pytest.mark.slow
def test_what_a_spark_task_imports_needs_only_the_packages_that_executors_have():
    absent = ["msgspec", "flask", "werkzeug", "gevent", "gunicorn", "prometheus_client", "hdfs"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))  # An import of any of them now fails.
import sparktrain.cli.reading, sparktrain.layers, sparktrain.ml.model
from sparktrain.protocol.client import Address, Client
from sparktrain.protocol.messages import Beat, Failure, Join, Push, RowPush
from sparktrain.spark.scoring import evaluate
from sparktrain.spark.scoring import inference
from sparktrain.spark.scoring import predict
from sparktrain.spark.fitting import tasks

client = Client(Address("127.0.0.1", int(sys.argv[1]), {TOKEN!r}), 30)
caller = dict(worker="0", generation=client.join(Join(worker="0")).generation)
client.beat(Beat(**caller, steps=3))
client.push(Push(**caller, seq=1, base=0, rows=1), client.weights().tensors, {{}})
client.push_rows(RowPush(**caller, seq=1, rows=1), client.prefetch({{}}, slots=False))
client.fail(Failure(**caller, base=1, epoch=1, reason="nan"))
print(client.worker("0").steps)
"""
    with serving(with_tables()) as http:
        done = subprocess.run([sys.executable, "-c", script, str(http.port)], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
