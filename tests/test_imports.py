import subprocess
import sys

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
